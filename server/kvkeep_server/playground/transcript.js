// Draws messages as shaded text. Their text only ever enters the page as text nodes.

const SPEAKERS = {
  system: "System",
  user: "You",
  assistant: "Model",
  thought: "Thought",
  recall: "Recall",
  lost: "Lost",
};
const TITLES = { partial: "held by some heads", lost: "streamed to this page, but not kept by the server" };

export class Transcript {
  #element;
  #rows = [];
  #follows = true;
  #top = 0;
  /** Called with the message whose pin button was pressed. */
  onPin = () => {};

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

  /** `rows` are from rows.js. `pinOf` tells whether a message is pinned: true, false, or undefined if it cannot be. */
  draw(rows, runs, pinOf) {
    for (const row of this.#rows.splice(rows.length)) row.element.remove();
    rows.forEach(({ role, parts, message, number }, index) => {
      const row = (this.#rows[index] ??= this.#addRow());
      const isPinned = message && pinOf(message);
      row.message = message;
      Object.assign(row.pin, { hidden: isPinned === undefined, ariaPressed: Boolean(isPinned) });
      const spans = toSpans(parts, runs);
      const drawn = JSON.stringify([role, number, spans]);
      // Rows that stand keep the reader's selection.
      if (row.drawn !== drawn) fill(row, role, number, spans);
      row.drawn = drawn;
    });
    this.#keepUp();
  }

  /** A row keeps its button for good, so that the button keeps the keyboard's focus. */
  #addRow() {
    const [element, speaker, body, pin] = ["div", "h3", "p", "button"].map((tag) => document.createElement(tag));
    const row = { element, speaker, body, pin };
    body.dir = "auto";
    Object.assign(pin, { className: "pin", ariaLabel: "Pin", title: "Pin this message, so that it is never evicted" });
    pin.addEventListener("click", () => this.onPin(row.message));
    element.append(speaker, body, pin);
    this.#element.append(element);
    return row;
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
  for (const { position, text, template, state: ownState, number } of parts) {
    if (number) {
      spans.push({ number });
      continue;
    }
    while (!ownState && runs[run].end <= position) run++;
    const state = ownState ?? runs[run].state;
    const last = spans.at(-1);
    if (last?.state === state && last.template === template) last.text += text;
    else spans.push({ state, template, text });
  }
  return spans;
}

function fill({ element, speaker, body }, role, number, spans) {
  element.className = `message ${role}`;
  speaker.textContent = number ? `${SPEAKERS[role]} ${number}` : SPEAKERS[role];
  body.replaceChildren();
  for (const { state, template, text, number } of spans) {
    if (number) {
      // The style sheet shows the number, so that it is not copied with the reply.
      const mark = body.appendChild(document.createElement("sup"));
      mark.dataset.number = number;
      mark.title = `The model read Recall ${number} here`;
      continue;
    }
    const span = body.appendChild(document.createElement("span"));
    span.className = template ? `${state} template` : state;
    span.title = TITLES[state] ?? state;
    span.textContent = text;
  }
}
