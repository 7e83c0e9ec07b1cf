// Runs the user's requests, one at a time. After a fault it brings each pane back in line with the server.

import { explain, wasStopped } from "./errors.js";

export const RETRY_MS = 1000;

export class Work {
  /** Stops the step in progress. It is null while there is no work. */
  #step = null;
  /** For each pane that is waiting for the server to come back, what stops it from trying. */
  #retries = new WeakMap();
  #onChange;

  /** `onChange` is called whenever a step has begun, and whenever the panes have come to rest. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  get isRunning() {
    return this.#step !== null;
  }

  stop() {
    this.#step?.abort();
  }

  /** Runs `task`, which calls `step` once or more. Then it refreshes the chats that the task has left stale. */
  async run(panes, task = () => {}) {
    for (const pane of panes) {
      this.stopRetrying(pane);
      pane.complain("");
      pane.hasReconnected = false;
    }
    await task();
    const stale = panes.filter(({ chat }) => chat.isStale);
    await this.step(stale, "Loading the chat…", async (pane, signal) => {
      const hasFailed = !pane.find(".error").hidden;
      const shouldRetry = await this.#refresh(pane, signal);
      if (shouldRetry) this.#keepRetrying(pane, hasFailed);
    });
    this.#step = null;
    for (const pane of panes) pane.draw();
    this.#onChange();
  }

  /**
   * Runs `action` for all the panes at once, and returns whether it succeeded for all. A fault shows in its pane.
   * With `allOrNone`, a fault also stops the other pane.
   */
  async step(panes, label, action, { allOrNone = false } = {}) {
    const step = (this.#step = new AbortController());
    const attempts = panes.map(async (pane) => {
      pane.progress.start(label);
      try {
        await action(pane, step.signal);
        return true;
      } catch (error) {
        if (wasStopped(error)) return false;
        pane.complain(explain(error));
        pane.reveal();
        if (allOrNone) step.abort();
        return false;
      } finally {
        pane.progress.stop();
      }
    });
    this.#onChange();
    return (await Promise.all(attempts)).every(Boolean);
  }

  stopRetrying(pane) {
    this.#retries.get(pane)?.abort();
  }

  /**
   * This does not count as work, so the controls stay usable while the server is away.
   * If the user's own request `hasFailed`, a notice takes the error's place in the end.
   */
  async #keepRetrying(pane, hasFailed) {
    const retries = new AbortController();
    this.#retries.set(pane, retries);
    do {
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    } while ((await this.#refresh(pane, retries.signal)) && !retries.signal.aborted);
    if (!retries.signal.aborted && !pane.chat.isStale) {
      pane.complain("");
      pane.hasReconnected = hasFailed;
      pane.draw();
    }
    this.#onChange();
  }

  /** Returns whether the refresh failed in a way that another try could mend. */
  async #refresh(pane, signal) {
    try {
      signal.throwIfAborted();
      await pane.chat.refresh(signal);
      return false;
    } catch (error) {
      if (wasStopped(error)) return true;
      pane.complain(error.isTemporary ? `${explain(error)} Trying again…` : explain(error));
      return Boolean(error.isTemporary);
    }
  }
}
