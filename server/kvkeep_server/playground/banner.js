// The banner at the top of a transcript. It shows the oldest evicted words while they are scrolled out of view.

const EXCERPT_CHARACTERS = 200;
const MARGIN_PIXELS = 8;

export class EvictedBanner {
  #element;
  #transcript;

  constructor(element, transcript) {
    [this.#element, this.#transcript] = [element, transcript];
    transcript.addEventListener("scroll", () => this.#update());
    new ResizeObserver(() => this.#update()).observe(transcript);
    element.addEventListener("click", () => {
      transcript.scrollBy(0, this.#offsetOf(this.#evictedSpans()[0]) - MARGIN_PIXELS);
      transcript.focus(); // the banner is about to hide
    });
  }

  /** Call it after the transcript has been drawn. `label` says how much is evicted. */
  show(label) {
    this.#element.querySelector("b").textContent = label;
    this.#update();
  }

  /** How far below the transcript's top edge the span begins. */
  #offsetOf(span) {
    return span.getBoundingClientRect().top - this.#transcript.getBoundingClientRect().top;
  }

  #evictedSpans() {
    const spans = this.#transcript.querySelectorAll(".message .evicted:not(.template)");
    return [...spans].filter(({ textContent }) => textContent.trim());
  }

  #update() {
    const spans = this.#evictedSpans();
    this.#element.hidden = !spans.length || this.#offsetOf(spans[0]) >= 0;
    const excerpt = spans.slice(0, EXCERPT_CHARACTERS).map(({ textContent }) => textContent);
    this.#element.querySelector(".evicted").textContent = excerpt.join(" ").slice(0, EXCERPT_CHARACTERS);
  }
}
