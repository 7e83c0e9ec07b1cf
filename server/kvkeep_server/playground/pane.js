// One side of the page: a chat, its policy picker, its figures and its transcript.

import { HeadsMap } from "./heads.js";
import { contentRange, withRecalled } from "./messages.js";
import { Picker } from "./picker.js";
import { Progress } from "./progress.js";
import { limit, pinAt, shade } from "./shading.js";
import { Transcript } from "./transcript.js";

const count = (number) => number.toLocaleString("en");
const milliseconds = (seconds) => `${(1000 * seconds).toFixed(seconds < 0.1 ? 1 : 0)} ms`;
const size = (bytes) => (bytes < 2 ** 20 ? `${(bytes / 2 ** 10).toFixed(0)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);

export class Pane {
  element = document.querySelector("#pane").content.firstElementChild.cloneNode(true);
  transcript = new Transcript(this.find(".transcript"));
  headsMap = new HeadsMap(this.find(".heads"));
  progress = new Progress(this.find(".progress"));
  #frame = null;

  constructor(chat, policies, spec, showsHeads) {
    this.picker = new Picker(this.find(".picker"), policies, spec);
    this.find(".heads").open = showsHeads;
    this.show(chat);
  }

  toJSON() {
    return { chat: this.chat, spec: this.picker.spec, showsHeads: this.find(".heads").open };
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
    setText(this.find(".error"), message);
  }

  /** On a small screen, the other side may be the one in view. */
  reveal() {
    this.element.scrollIntoView({ block: "nearest", inline: "center" });
  }

  draw() {
    this.#frame = null;
    const { snapshot, draft, lastTurn, position } = this.chat;
    const runs = position ? shade(snapshot, lastTurn.recalled, position + (draft?.parts.length ?? 0)) : [];
    const rows = position ? withRecalled(snapshot.messages, lastTurn.recalled) : [];
    const pinOf = (message) => {
      const range = message !== draft && message.role !== "recall" && contentRange(message);
      return range ? Boolean(pinAt(snapshot, range[0])) : undefined;
    };
    this.transcript.draw(draft ? [...rows, draft] : rows, runs, pinOf);
    const totals = { pinned: 0, kept: 0, partial: 0, evicted: 0, recalled: 0 };
    for (const { start, end, state } of runs) totals[state] += end - start;
    this.#drawFigures(totals.evicted);
    this.#drawOverview(runs, totals);
    setText(this.find(".warnings"), lastTurn.warnings.join("\n"));
    const absence = position ? "Could not be loaded. The next turn tries again." : "Nothing is held yet.";
    this.headsMap.show(snapshot.heads, absence);
  }

  /** `evicted` counts the chat's tokens, as the legend does. The server's count has recalled copies in it too. */
  #drawFigures(evicted) {
    const { snapshot, draft, lastTurn, position } = this.chat;
    for (const figure of this.element.querySelectorAll("[data-figure]")) figure.textContent = "–";
    if (!position) return;
    const set = (name, text) => (this.find(`[data-figure=${name}]`).textContent = text);
    const { cache } = snapshot;
    const { entries } = draft ?? cache;
    const most = limit(cache.policy);
    set("entries", most ? `${count(entries)} / ${count(most)}` : count(entries));
    set("evicted", count(evicted));
    set("bytes", size((cache.bytes / (cache.entries || 1)) * entries));
    for (const name of ["firstToken", "perToken"]) {
      if (lastTurn[name] !== undefined) set(name, milliseconds(lastTurn[name]));
    }
  }

  #drawOverview(runs, totals) {
    const map = this.find(".map");
    map.replaceChildren();
    for (const { start, end, state } of runs) {
      const bar = map.appendChild(document.createElement("span"));
      bar.className = state;
      bar.style.flexGrow = end - start;
    }
    for (const [state, total] of Object.entries(totals)) this.find(`.legend .${state} b`).textContent = count(total);
    this.find(".legend .partial").hidden = !totals.partial;
  }
}

/** Hides the element if there is no text. A screen reader would announce the same text each time that it is set. */
function setText(element, text) {
  if (element.textContent !== text) Object.assign(element, { textContent: text, hidden: !text });
}
