// Draws messages as shaded text. Their text only ever enters the page as text nodes.

const SPEAKERS = { system: "System", user: "You", assistant: "Model", recall: "Recall" };

export class Transcript {
  #element;
  #rows = [];
  #follows = true;
  #top = 0;

  /** It stays at the newest text, also when its size changes, unless the reader has scrolled up. */
  constructor(element) {
    this.#element = element;
    element.addEventListener("scroll", () => {
      const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 8;
      if (atEnd || element.scrollTop < this.#top) this.#follows = atEnd;
      this.#top = element.scrollTop;
    });
    new ResizeObserver(() => this.#keepUp()).observe(element);
  }

  follow() {
    this.#follows = true;
  }

  draw(messages, runs) {
    const element = this.#element;
    for (const row of this.#rows.splice(messages.length)) row.element.remove();
    messages.forEach((message, index) => {
      const row = (this.#rows[index] ??= { element: element.appendChild(document.createElement("div")) });
      const spans = toSpans(message.parts, runs);
      const drawn = JSON.stringify([message.role, spans]);
      // Rows that stand keep the reader's selection.
      if (row.drawn !== drawn) fill(row.element, message.role, spans);
      row.drawn = drawn;
    });
    this.#keepUp();
  }

  #keepUp() {
    if (!this.#follows || !this.#rows.length) return;
    this.#element.scrollTop = this.#element.scrollHeight;
    this.#top = this.#element.scrollTop;
  }
}

function toSpans(parts, runs) {
  const spans = [];
  let run = 0;
  for (const { position, text, template } of parts) {
    while (runs[run].end <= position) run++;
    const { state } = runs[run];
    const last = spans.at(-1);
    if (last?.state === state && last.template === template) last.text += text;
    else spans.push({ state, template, text });
  }
  return spans;
}

function fill(row, role, spans) {
  const speaker = document.createElement("h3");
  speaker.textContent = SPEAKERS[role];
  const body = document.createElement("p");
  body.dir = "auto";
  for (const { state, template, text } of spans) {
    const span = body.appendChild(document.createElement("span"));
    span.className = template ? `${state} template` : state;
    span.title = state === "partial" ? "held by some heads" : state;
    span.textContent = text;
  }
  row.className = `message ${role}`;
  row.replaceChildren(speaker, body);
}
