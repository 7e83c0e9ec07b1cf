// The line that says what a pane is waiting for, and for how long it has waited.

// Shorter waits do not show, since the line would only flicker.
const TICK_MS = 400;

export class Progress {
  #element;
  #timer;

  constructor(element) {
    this.#element = element;
  }

  start(label) {
    const began = performance.now();
    const status = this.#element.querySelector("[role=status]");
    this.#timer = setInterval(() => {
      this.#element.hidden = false;
      // A screen reader announces the label, once, and not the seconds.
      if (status.textContent !== label) status.textContent = label;
      this.#element.querySelector("time").textContent = `${Math.floor((performance.now() - began) / 1000)} s`;
    }, TICK_MS);
  }

  stop() {
    clearInterval(this.#timer);
    this.#element.hidden = true;
  }
}
