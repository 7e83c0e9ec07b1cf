// Deletes chats from the server. One that cannot be deleted now waits, also over a reload, and the page says so.

import * as api from "./api.js";
import { explain } from "./errors.js";
import { RETRY_MS } from "./work.js";

const OTHER_KEY = "It was made under another API key. Enter that one under Settings.";

export class Deletions {
  /** Each chat's {id, owner}, where `owner` is the checksum of the key that it was last seen under. */
  #waiting;
  #element;
  #onChange;
  #timer;

  /** `saved` is what `toJSON` gave. */
  constructor(element, saved, onChange) {
    [this.#element, this.#waiting, this.#onChange] = [element, new Set(saved), onChange];
    element.querySelector("button").addEventListener("click", () => {
      this.#waiting.clear();
      this.tryAll();
    });
  }

  toJSON() {
    return [...this.#waiting];
  }

  add({ id, owner }) {
    this.#waiting.add({ id, owner });
    this.tryAll();
  }

  async tryAll() {
    const failures = await Promise.all([...this.#waiting].map((chat) => this.#delete(chat)));
    const failure = this.#waiting.size ? failures.find(Boolean) : undefined;
    const willRetry = failures.some((each) => each?.isTemporary);
    clearTimeout(this.#timer);
    if (willRetry) this.#timer = setTimeout(() => this.tryAll(), RETRY_MS);
    this.#element.hidden = !failure;
    if (failure) this.#say(failure, willRetry);
    this.#onChange();
  }

  /** Returns the error, if the chat may still be on the server. */
  async #delete(chat) {
    const owner = api.keyChecksum();
    try {
      await api.forget(chat.id);
    } catch (error) {
      if (error.code !== "unknown_session") return error;
      // Each key sees only its own sessions.
      if ((chat.owner ?? owner) !== owner) return { message: OTHER_KEY };
    }
    this.#waiting.delete(chat);
  }

  #say(failure, willRetry) {
    const { size } = this.#waiting;
    const chats = size === 1 ? "A chat that you closed is" : `${size} chats that you closed are`;
    const next = willRetry ? " The page keeps trying while this tab is open." : "";
    const text = `${chats} not deleted yet. ${explain(failure)}${next}`;
    const status = this.#element.querySelector("[role=status]");
    // A screen reader would announce the same text each time that it is set.
    if (status.textContent !== text) status.textContent = text;
  }
}
