// One session on the server, and what the page knows of it.

import * as api from "./api.js";
import { contentRange, toMessages } from "./messages.js";
import { heldByAny, pinAt } from "./shading.js";

const SETTLE_TRIES = 100;
// Not randomUUID, which a page served over plain HTTP to a phone does not have.
const newId = () => `playground-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;

export class Chat {
  id = newId();
  messages = [];
  /** The reply as it is streamed. The server's log then replaces it: a stopped turn has more, a failed one nothing. */
  draft = null;
  /** The session as the server last gave it: {cache, kept, held}. All heads hold `kept`, and at least one `held`. */
  session = null;
  /** What each head held at that time, or null if the server did not say. */
  heads = null;
  /** The server's warnings about the last turn. */
  warnings = [];
  /** Its figures as of the newest token: {position, entries, evicted, bytes, firstToken, perToken}. */
  now = { position: 0 };
  hasTemplate = true;
  onChange = () => {};
  /** The request for `heads`, while it is in flight. It holds the session, so whatever else needs the session waits. */
  #listing = null;

  /** The tokens that `messages` hold. */
  get position() {
    return this.session?.cache.position ?? 0;
  }

  /**
   * A turn is two requests, one to read and one to generate. That gives the same tokens as a single request, and
   * between the two the page learns where the prompt ends and what was recalled, so it can shade while it streams.
   */
  async say(text, policy, { system, ...sampling }, signal) {
    const said = [{ role: "user", content: text }];
    if (system && !this.position && this.hasTemplate) said.unshift({ role: "system", content: system });
    await this.#listing;
    // After a lost connection, the server may hold more or less of the last reply than was shown.
    if (this.draft) await this.#catchUp([{ role: "assistant" }]);
    const began = performance.now();
    let read;
    try {
      read = await this.#read(said, policy, signal);
    } catch (error) {
      if (signal.aborted) await this.#catchUp(this.hasTemplate ? said : said.slice(-1));
      throw error;
    }
    const reading = performance.now() - began;
    this.warnings = read.cache.warnings ?? [];
    await this.#catchUp(this.hasTemplate ? said : said.slice(-1), read.cache.recalled);
    return this.#reply(sampling, signal, reading);
  }

  async rebuild(policy, signal) {
    await this.#listing;
    try {
      const { cache } = await api.generate(this.id, { policy, rebuild: true, max_tokens: 0 }, signal);
      this.warnings = cache.warnings ?? [];
    } finally {
      await this.#catchUp([{ role: "assistant" }]);
    }
  }

  /** Pins the message, or lets its pin go. */
  async togglePin(message, signal) {
    await this.#listing;
    const [start, end] = contentRange(message);
    const pin = pinAt(this.session, start);
    try {
      if (pin) await api.unpin(this.id, pin[0], signal);
      // Without a template the server knows no messages, and so needs the end too.
      else await api.pin(this.id, this.hasTemplate ? { start } : { start, end }, signal);
    } finally {
      await this.#catchUp([{ role: "assistant" }]);
    }
  }

  async fork() {
    await this.#listing;
    const copy = new Chat();
    const { messages, draft, session, heads, warnings, now, hasTemplate } = this;
    if (this.position) await api.fork(this.id, copy.id);
    // The listing of heads can be megabytes and is never changed, so the two chats share it.
    return Object.assign(copy, structuredClone({ messages, draft, session, warnings, now, hasTemplate }), { heads });
  }

  /** If this fails, the session expires on the server in time. */
  forget() {
    if (this.#listing) this.#listing.then(() => this.forget());
    else if (this.position) api.forget(this.id).catch(() => {});
  }

  async #read(said, policy, signal) {
    const body = { policy, max_tokens: 0, expect_position: this.position };
    if (this.hasTemplate) {
      try {
        return await api.generate(this.id, { ...body, messages: said }, signal);
      } catch (error) {
        // Other faults of `messages`, such as a system message past the budget, are the user's to see.
        if (error.param !== "messages" || !error.message.includes("no chat template")) throw error;
        this.hasTemplate = false;
      }
    }
    return api.generate(this.id, { ...body, prompt: said.at(-1).content }, signal);
  }

  async #reply(sampling, signal, reading) {
    const before = this.now;
    const reply = { role: "assistant", parts: [] };
    const unread = before.position - ((this.session.held ?? this.session.kept).at(-1)?.[1] ?? 0);
    const began = performance.now();
    let first;
    this.draft = reply;
    const onToken = ({ text, entries }) => {
      const count = reply.parts.push({ position: this.now.position, text, template: false });
      first ??= performance.now();
      this.now = {
        position: before.position + count,
        entries,
        evicted: before.evicted + before.entries + unread + count - 1 - entries,
        bytes: (before.bytes / before.entries) * entries,
        firstToken: (reading + first - began) / 1000,
        perToken: count > 1 ? (performance.now() - first) / 1000 / (count - 1) : undefined,
      };
      this.onChange();
    };
    const text = () => reply.parts.map((part) => part.text).join("");
    let ended;
    try {
      ended = await api.stream(this.id, { ...sampling, expect_position: before.position }, signal, onToken);
      this.warnings = [...new Set([...this.warnings, ...(ended.cache.warnings ?? [])])];
      return text();
    } finally {
      await this.#catchUp([{ role: "assistant", content: ended ? text() : undefined }], this.session.cache.recalled);
    }
  }

  /** Adds the tokens that the session has gained, as the messages `said`. */
  async #catchUp(said, recalled = []) {
    const session = await this.#settled();
    if (!session) return;
    const { position, entries, evicted, bytes } = session.cache;
    const pieces = await api.pieces(this.id, this.position, position);
    this.heads = await this.#listHeads();
    this.messages.push(...toMessages(pieces, this.position, said));
    this.draft = null;
    this.session = { kept: session.kept, held: this.heads && heldByAny(this.heads), cache: { ...session.cache, recalled } };
    this.now = { ...this.now, position, entries, evicted, bytes };
    this.onChange();
  }

  /** Gives null on a failure, since the chat can go on without its map. */
  async #listHeads() {
    this.#listing = api.heads(this.id).catch(() => null);
    const heads = await this.#listing;
    this.#listing = null;
    return heads;
  }

  /** The server needs a moment to notice that a turn was stopped. Stopped early, a first turn leaves no session. */
  async #settled() {
    for (let tries = 0; tries < SETTLE_TRIES; tries++) {
      try {
        const session = await api.describe(this.id);
        if (!session.busy) return session;
      } catch (error) {
        if (error.status === 404 && !this.position) return null;
        throw error;
      }
      await new Promise((resolve) => setTimeout(resolve, 100));
    }
    throw new api.ApiError("The server is still busy with this chat. Start a new one.");
  }
}
