// One side of the page: a chat, its policy picker, its figures and its transcript.

import { EvictedBanner } from "./banner.js";
import { HeadsMap } from "./heads.js";
import { contentRange } from "./messages.js";
import { Picker } from "./picker.js";
import { Progress } from "./progress.js";
import { lostRow, toRows } from "./rows.js";
import { limit, pinAt, shade } from "./shading.js";
import { Transcript } from "./transcript.js";

const count = (number) => number.toLocaleString("en");
const milliseconds = (seconds) => `${(1000 * seconds).toFixed(seconds < 0.1 ? 1 : 0)} ms`;
const size = (bytes) => (bytes < 2 ** 20 ? `${(bytes / 2 ** 10).toFixed(0)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);

export class Pane {
  element = document.querySelector("#pane").content.firstElementChild.cloneNode(true);
  transcript = new Transcript(this.find(".transcript"));
  banner = new EvictedBanner(this.find(".above"), this.find(".transcript"));
  headsMap = new HeadsMap(this.find(".heads"));
  progress = new Progress(this.find(".progress"));
  /** Whether the last request broke off, and the page has caught up with the server since. */
  hasReconnected = false;
  #frame = null;

  /** `catalog` is the reply of /policies. */
  constructor(chat, catalog, spec, showsHeads) {
    this.picker = new Picker(this.find(".picker"), catalog, spec);
    const usual = `${catalog.default.name}, keeps up to ${count(limit(catalog.default) ?? 0)} tokens`;
    if (limit(catalog.default)) this.find(".usual").textContent = `The server's own policy, ${usual}.`;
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
    this.hasReconnected = false;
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
    const recalled = [...lastTurn.recalled, ...lastTurn.recalledInReply.flatMap(({ spans }) => spans)];
    const runs = position ? shade(snapshot, recalled, position + (draft?.tokens ?? 0)) : [];
    const rows = position ? toRows([...snapshot.messages, ...(draft ? [draft] : [])], lastTurn) : [];
    const isLost = Boolean(position && !draft && lastTurn.unfinished?.text && position <= lastTurn.replyStart);
    if (isLost) rows.push(lostRow(lastTurn.unfinished.text));
    const pinOf = (message) => {
      const range = message !== draft && contentRange(message);
      return range ? Boolean(pinAt(snapshot, range[0])) : undefined;
    };
    this.#drawNotice(isLost);
    this.transcript.draw(rows, runs, pinOf);
    const totals = { pinned: 0, kept: 0, partial: 0, evicted: 0, recalled: 0 };
    for (const { start, end, state } of runs) totals[state] += end - start;
    this.#drawFigures(totals.evicted);
    setText(this.find(".partly"), totals.partial ? `+${count(totals.partial)} partly` : "");
    this.#drawOverview(runs, totals);
    this.banner.show(`↑ ${count(totals.evicted)} evicted`);
    setText(this.find(".fixed"), snapshot.heads?.fixed_state ? aboutFixedState(snapshot.heads) : "");
    setText(this.find(".warnings"), lastTurn.warnings.join("\n"));
    const absence = position ? "Could not be loaded. The next turn tries again." : "Nothing is held yet.";
    this.headsMap.show(snapshot.heads, absence);
  }

  /** Unlike an error, the notice stays when the server is back, until the user goes on. */
  #drawNotice(isLost) {
    const { lastTurn, position, draft } = this.chat;
    const { unfinished, endedInThought, replyStart } = position ? lastTurn : {};
    let text = this.hasReconnected ? "The last request broke off. This is the chat as the server now has it." : "";
    if (endedInThought) text = "The model ran out of tokens while it was thinking. Allow it more under Settings.";
    if (unfinished) text = draft || position > replyStart ? "The reply broke off." : "This message got no reply.";
    if (isLost) text = "The reply broke off, and the server did not keep it.";
    this.find(".notice").hidden = !text;
    setText(this.find(".notice .what"), text);
    setText(this.find(".notice .why"), unfinished?.reason ?? "");
    this.find(".again").hidden = !unfinished && !endedInThought;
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
    const fixed = snapshot.heads?.fixed_state?.bytes ?? 0;
    set("bytes", size(fixed + ((cache.bytes - fixed) / (cache.entries || 1)) * entries));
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

function aboutFixedState({ layers, fixed_state: fixed }) {
  const shown = `The shades and Heads show ${layers} of ${layers + fixed.layers} layers.`;
  const trace = fixed.reaches_any_age ? " Evicted text leaves a trace in it." : "";
  return `${shown} The others keep ${size(fixed.bytes)} of fixed state, which no policy evicts.${trace}`;
}

/** Hides the element if there is no text. A screen reader would announce the same text each time that it is set. */
function setText(element, text) {
  if (element.textContent !== text) Object.assign(element, { textContent: text, hidden: !text });
}
