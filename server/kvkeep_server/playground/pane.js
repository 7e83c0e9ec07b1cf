// One side of the page: a chat, its policy picker, its figures and its transcript.

import { HeadsMap } from "./heads.js";
import { contentRange, withRecalled } from "./messages.js";
import { Picker } from "./picker.js";
import { limit, pinAt, shade } from "./shading.js";
import { Transcript } from "./transcript.js";

const count = (number) => number.toLocaleString("en");
const milliseconds = (seconds) => `${(1000 * seconds).toFixed(seconds < 0.1 ? 1 : 0)} ms`;
const size = (bytes) => (bytes < 2 ** 20 ? `${(bytes / 2 ** 10).toFixed(0)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);

export class Pane {
  element = document.querySelector("#pane").content.firstElementChild.cloneNode(true);
  transcript = new Transcript(this.find(".transcript"));
  headsMap = new HeadsMap(this.find(".heads"));
  #frame = null;

  constructor(chat, policies, spec) {
    this.picker = new Picker(this.find(".picker"), policies, spec);
    this.show(chat);
  }

  find(selector) {
    return this.element.querySelector(selector);
  }

  show(chat) {
    this.chat = chat;
    // Tokens may come faster than frames.
    chat.onChange = () => (this.#frame ??= requestAnimationFrame(() => this.draw()));
    chat.onChange();
    this.complain("");
  }

  complain(message) {
    Object.assign(this.find(".error"), { textContent: message, hidden: !message });
  }

  draw() {
    this.#frame = null;
    const { messages, draft, session, heads, warnings, now } = this.chat;
    const runs = session ? shade(session, now.position) : [];
    const rows = withRecalled(messages, session?.cache.recalled ?? []);
    const pinOf = (message) => {
      const range = message !== draft && message.role !== "recall" && contentRange(message);
      return range ? Boolean(pinAt(session, range[0])) : undefined;
    };
    this.transcript.draw(draft?.parts.length ? [...rows, draft] : rows, runs, pinOf);
    this.#drawOverview(runs);
    this.#drawWarnings(warnings);
    this.headsMap.show(heads, session ? "Could not be loaded. The next turn tries again." : "Nothing is held yet.");
    const most = session && limit(session.cache.policy);
    const entries = (number) => (most ? `${count(number)} / ${count(most)}` : count(number));
    const formats = { entries, evicted: count, bytes: size, firstToken: milliseconds, perToken: milliseconds };
    for (const [name, format] of Object.entries(formats)) {
      this.find(`[data-figure=${name}]`).textContent = now[name] === undefined ? "–" : format(now[name]);
    }
  }

  #drawWarnings(warnings) {
    const element = this.find(".warnings");
    const text = warnings.join("\n");
    // A screen reader would announce the same text again each time that it is set.
    if (element.textContent !== text) Object.assign(element, { textContent: text, hidden: !text });
  }

  #drawOverview(runs) {
    const totals = { pinned: 0, kept: 0, partial: 0, evicted: 0, recalled: 0 };
    const map = this.find(".map");
    map.replaceChildren();
    for (const { start, end, state } of runs) {
      totals[state] += end - start;
      const bar = map.appendChild(document.createElement("span"));
      bar.className = state;
      bar.style.flexGrow = end - start;
    }
    for (const [state, total] of Object.entries(totals)) this.find(`.legend .${state} b`).textContent = count(total);
    this.find(".legend .partial").hidden = !totals.partial;
  }
}
