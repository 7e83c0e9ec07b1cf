// One session on the server, and what the page does to it.
//
// Sending a message takes two requests: `read`, and then `reply`. They give the same tokens as a single request, and
// between the two the page learns where the prompt ends and what was recalled, so it can shade while it streams.
// The message counts as sent only after `confirm`. Until then, `refresh` removes it from the session again.

import * as api from "./api.js";
import { explain, wasStopped } from "./errors.js";
import { contentRange } from "./messages.js";
import { pinAt } from "./shading.js";
import { describeWhenFree, EMPTY, endOfMessages, fetchSnapshot } from "./snapshot.js";

// Not randomUUID, which a page served over plain HTTP to a phone does not have.
const newId = () => `playground-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
const NO_TURN = { recalled: [], recalledInReply: [], warnings: [] };

export class Chat {
  snapshot = EMPTY;
  /** Whether the server may hold something else than `snapshot`, as after a stopped or failed request. */
  isStale = false;
  /** The reply as it is streamed: a message, with the cache's `entries`. The next snapshot replaces it. */
  draft = null;
  onChange = () => {};
  /** The snapshot and the last turn from before the unconfirmed message. */
  #before = null;

  /** `saved` is what `toJSON` gave. The messages are not in it, and `refresh` fetches them. */
  constructor(saved = {}) {
    this.id = saved.id ?? newId();
    this.hasSent = saved.hasSent ?? false;
    /** Null while the model has a chat template. Otherwise the page has to note where each message lies. */
    this.plainPlaces = saved.plainPlaces ?? null;
    /** The checksum of the API key under which the session was last seen. */
    this.owner = saved.owner;
    /**
     * What only the page knows of the last turn: {questionEnd, replyStart, spec, recalled, recalledInReply, warnings,
     * firstToken, perToken, endedInThought, unfinished}. `recalled` has only what was recalled for the question.
     * `unfinished` is {text, reason}, until the reply ends or is stopped.
     */
    this.lastTurn = { ...NO_TURN, ...saved.lastTurn };
    /** {rewindTo, latestStart}: where the earlier messages end, and where this message's latest request began. */
    this.unconfirmed = saved.unconfirmed ?? null;
    this.isStale = this.mayExist;
  }

  toJSON() {
    const { id, owner, hasSent, plainPlaces, lastTurn, unconfirmed } = this;
    return { id, owner, hasSent, plainPlaces, lastTurn, unconfirmed };
  }

  get position() {
    return this.snapshot.cache.position;
  }

  get hasTemplate() {
    return !this.plainPlaces;
  }

  get mayExist() {
    return this.hasSent || Boolean(this.unconfirmed);
  }

  /** Removes an unconfirmed message from the session, and fetches the session again if it has changed. */
  async refresh(signal) {
    if (!this.mayExist) return;
    const wasStale = this.isStale;
    this.isStale = true;
    let session = await describeWhenFree(this.id, signal).catch((error) => {
      // A first message that was refused, or stopped early, leaves no session.
      if (error.code === "unknown_session" && !this.hasSent) return { cache: EMPTY.cache };
      throw error;
    });
    if (this.#endsInUnconfirmed(session)) session = await api.rewind(this.id, this.unconfirmed.rewindTo, signal);
    // The stopped request may still be on its way to the server, so the next refresh looks for it again.
    if (this.unconfirmed) this.unconfirmed.latestStart = this.unconfirmed.rewindTo;
    if (wasStale || session.cache.position !== this.position) await this.#show(session, EMPTY, signal);
    this.isStale = false;
  }

  /** Adds the message to the session, without a reply. Call `refresh` first. */
  async read(text, policy, settings, signal) {
    const began = performance.now();
    this.#before = { snapshot: this.snapshot, lastTurn: this.lastTurn };
    this.unconfirmed = { rewindTo: endOfMessages(this.snapshot), latestStart: this.position };
    this.isStale = true;
    const { cache } = await this.#readAsMessageOrPrompt(text, policy, settings, signal);
    const reading = (performance.now() - began) / 1000;
    this.#notePlain("user", text, cache.position);
    await this.#showOwnChange(signal);
    const { recalled, warnings = [] } = cache;
    const awaited = { replyStart: this.position, unfinished: { text: "" } };
    this.lastTurn = { ...this.lastTurn, ...awaited, spec: policy, recalled, warnings, reading };
  }

  /** Streams the reply to the message just read, and returns its answer. `fields` go into the request. */
  async reply(fields, onFirstToken, signal) {
    const { position, lastTurn } = this;
    const began = performance.now();
    const parts = [];
    let [first, tokens, answer] = [null, 0, ""];
    // A model that thinks has its marks in `text`, and `content` and `reasoning_content` without them.
    const onToken = ({ text, content = text, reasoning_content, entries }) => {
      first ??= performance.now();
      const at = position + tokens++;
      if (reasoning_content) parts.push({ position: at, text: reasoning_content, template: false, thought: true });
      if (content) parts.push({ position: at, text: content, template: false });
      answer += content;
      this.draft = { role: "assistant", parts, tokens, entries };
      lastTurn.unfinished = { text: answer };
      lastTurn.firstToken = lastTurn.reading + (first - began) / 1000;
      if (tokens > 1) lastTurn.perToken = (performance.now() - first) / 1000 / (tokens - 1);
      else onFirstToken();
      this.onChange();
    };
    if (this.unconfirmed) this.unconfirmed.latestStart = position;
    this.isStale = true;
    const body = { ...fields, expect_position: position };
    const { cache, finish_reason } = await api.generate(this.id, body, signal, onToken).catch((error) => {
      if (!wasStopped(error)) lastTurn.unfinished.reason = explain(error);
      else if (tokens) lastTurn.unfinished = null;
      throw error;
    });
    lastTurn.unfinished = null;
    lastTurn.recalledInReply = cache.recalled_in_reply ?? [];
    lastTurn.endedInThought = finish_reason === "length" && !answer && parts.length > 0;
    lastTurn.warnings = [...new Set([...lastTurn.warnings, ...(cache.warnings ?? [])])];
    this.#notePlain("assistant", answer, cache.position);
    await this.#showOwnChange(signal);
    return answer;
  }

  /** Removes what the session has of the last reply, and streams another under `policy`. */
  async replyAgain(policy, fields, onFirstToken, signal) {
    await this.refresh(signal);
    const { replyStart, unfinished, endedInThought } = this.lastTurn;
    if (!unfinished && !endedInThought) return ""; // the server had finished it, or another tab has gone on
    this.isStale = true;
    if (this.position > replyStart) await this.#show(await api.rewind(this.id, replyStart, signal), EMPTY, signal);
    // `spec` is unknown from here on, since a reply that fails leaves the session under its old policy.
    Object.assign(this.lastTurn, { endedInThought: false, recalledInReply: [], spec: null, reading: 0 });
    this.lastTurn.unfinished ??= { text: "" };
    return this.reply({ ...fields, policy }, onFirstToken, signal);
  }

  /** The message stays in the session, whatever becomes of its reply. */
  confirm() {
    this.unconfirmed = this.#before = null;
    this.hasSent = true;
  }

  /** Shows the chat as it was before the unconfirmed message, even if the server cannot be reached. */
  withdraw() {
    if (!this.#before) return;
    Object.assign(this, this.#before, { isStale: true });
    this.#before = null;
    this.onChange();
  }

  async rebuild(policy, signal) {
    await this.refresh(signal);
    this.isStale = true;
    const { cache } = await api.generate(this.id, { policy, rebuild: true, max_tokens: 0 }, signal);
    this.lastTurn = { ...this.lastTurn, ...NO_TURN, spec: policy, warnings: cache.warnings ?? [] };
    await this.#showOwnChange(signal);
  }

  /** Pins the message under `policy`, whose size decides whether there is room. Or lets its pin go. */
  async togglePin(message, policy, signal) {
    await this.refresh(signal);
    const [start, end] = contentRange(message);
    const pin = pinAt(this.snapshot, start);
    this.isStale = true;
    if (!pin && JSON.stringify(policy) !== JSON.stringify(this.lastTurn.spec)) {
      const { cache } = await api.generate(this.id, { policy, max_tokens: 0 }, signal);
      this.lastTurn = { ...this.lastTurn, spec: policy, warnings: cache.warnings ?? [] };
    }
    if (pin) await api.unpin(this.id, pin[0], signal);
    // Without a template the server knows no messages, and so needs the end too.
    else await api.pin(this.id, this.hasTemplate ? { start } : { start, end }, signal);
    this.lastTurn = { ...this.lastTurn, recalled: [], recalledInReply: [] };
    await this.#showOwnChange(signal);
  }

  /** If this fails, the server may have made the copy all the same. So `onFailure` is called with it. */
  async fork(onFailure, signal) {
    await this.refresh(signal);
    const { owner, plainPlaces, lastTurn } = this;
    const copy = new Chat(structuredClone({ owner, plainPlaces, lastTurn }));
    try {
      if (this.position) await api.fork(this.id, copy.id, signal);
    } catch (error) {
      this.isStale = true;
      onFailure(copy);
      throw error;
    }
    return Object.assign(copy, { snapshot: this.snapshot, hasSent: this.position > 0 });
  }

  /** A duplicate of this tab shares the session. A turn that began after this tab's latest request is that tab's. */
  #endsInUnconfirmed({ cache, last_turn }) {
    if (!this.unconfirmed || !last_turn) return false;
    return cache.position > this.unconfirmed.rewindTo && last_turn.start <= this.unconfirmed.latestStart;
  }

  async #readAsMessageOrPrompt(text, policy, { system, fields }, signal) {
    const body = { policy, max_tokens: 0, expect_position: this.position };
    if (this.hasTemplate) {
      const messages = [{ role: "user", content: text }];
      if (system && !this.position) messages.unshift({ role: "system", content: system });
      try {
        const { chat_template_kwargs } = fields;
        return await api.generate(this.id, { ...body, messages, chat_template_kwargs }, signal);
      } catch (error) {
        // Other faults of `messages`, such as a system message past the budget, are the user's to see.
        if (error.param !== "messages" || !error.message.includes("no chat template")) throw error;
        this.plainPlaces = [];
      }
    }
    return api.generate(this.id, { ...body, prompt: text }, signal);
  }

  #notePlain(role, content, end) {
    this.plainPlaces?.push({ role, content, start: this.position, end });
  }

  /** After a request that succeeded, the earlier messages are known to be unchanged. */
  async #showOwnChange(signal) {
    await this.#show(await describeWhenFree(this.id, signal), this.snapshot, signal);
    this.isStale = false;
  }

  async #show(session, known, signal) {
    this.snapshot = await fetchSnapshot(session, known, this.plainPlaces, signal);
    const { places } = this.snapshot;
    if (this.plainPlaces) this.plainPlaces = [...places];
    const questionEnd = places.findLast(({ role }) => role === "user")?.end;
    if (questionEnd !== this.lastTurn.questionEnd) this.lastTurn = { ...NO_TURN, questionEnd };
    // The server may have finished a reply whose end never reached the page.
    const turn = session.last_turn;
    if (turn?.completion_tokens && !turn.aborted && turn.start >= this.lastTurn.replyStart) {
      this.lastTurn.unfinished = null;
    }
    if (this.position) this.owner = api.keyChecksum();
    this.draft = null;
    this.onChange();
  }
}
