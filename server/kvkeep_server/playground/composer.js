// The message box. It keeps a copy of the text that is being sent, until that has either arrived or come back.

export class Composer {
  #box;
  #outgoing = "";

  constructor(form, text) {
    this.#box = form.querySelector("textarea");
    this.#box.value = text;
    this.#box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    });
    // Typing goes to the box from anywhere but a field. Otherwise its first space would press the last button again.
    addEventListener("keydown", ({ key, ctrlKey, metaKey, target }) => {
      const isText = /^(\S|Dead|Process)$/u.test(key) && !ctrlKey && !metaKey;
      if (isText && !target.closest("input, select, textarea, dialog")) this.#box.focus();
    });
  }

  /** All text that has not been sent: the outgoing message, and whatever has been typed since. */
  get unsent() {
    return [this.#outgoing, this.#box.value].filter(Boolean).join("\n");
  }

  /** Empties the box, and returns its text. Call `markSent` or `giveBack` later. */
  take() {
    [this.#outgoing, this.#box.value] = [this.#box.value, ""];
    return this.#outgoing;
  }

  markSent() {
    this.#outgoing = "";
  }

  giveBack() {
    if (this.#outgoing) this.#box.value = this.unsent;
    this.#outgoing = "";
  }
}
