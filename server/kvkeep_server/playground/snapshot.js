// Fetches a snapshot: all that the page shows of a session between two turns. A snapshot is never changed.

import * as api from "./api.js";
import { toMessages } from "./messages.js";
import { heldByAny } from "./shading.js";

const BUSY_TRIES = 20;
const BUSY_PAUSE_MS = 100;

export const EMPTY = {
  /** As /sessions/{id} gives it. */
  cache: { position: 0 },
  /** The ranges that all heads hold, and those that at least one holds. `held` is null without `heads`. */
  kept: [],
  held: null,
  /** As /sessions/{id}/heads gives it, or null if that request failed. */
  heads: null,
  /** The text of each token. */
  pieces: [],
  /** Each message's {role, content, start, end}, as /sessions/{id}/messages gives them. */
  places: [],
  /** The same messages, cut into tokens. See messages.js. */
  messages: [],
};

/** Describes the session once no turn runs on it. The server needs a moment to notice that a turn was stopped. */
export async function describeWhenFree(id, signal) {
  for (let tries = 0; tries < BUSY_TRIES; tries++) {
    const session = await api.describe(id, signal);
    if (!session.busy) return session;
    await new Promise((resolve) => setTimeout(resolve, BUSY_PAUSE_MS));
  }
  throw new api.ApiError({ status: 409, code: "session_busy" });
}

/**
 * `session` is from `describeWhenFree`. The messages of the snapshot `known` are not fetched again.
 * The server lists no messages for a model without a chat template, so then the caller gives `plainPlaces`.
 */
export async function fetchSnapshot(session, known, plainPlaces, signal) {
  const { session_id: id, cache, kept } = session;
  if (!cache.position) return EMPTY;
  // The next turn can replace the template's tokens after the last message, and a reply's end token too.
  const settled = Math.max(0, endOfMessages(known) - 1);
  const pieces = known.pieces.slice(0, settled).concat(await api.pieces(id, settled, cache.position, signal));
  const places = plainPlaces
    ? withUnlistedReply(plainPlaces, cache.position)
    : known.places.concat(await api.messages(id, known.places.length, signal));
  // The chat can go on without its map of heads.
  const heads = await api.heads(id, signal).catch(() => null);
  signal.throwIfAborted();
  return { cache, kept, held: heads && heldByAny(heads), heads, pieces, places, messages: toMessages(pieces, places) };
}

export const endOfMessages = ({ places }) => places.at(-1)?.end ?? 0;

/** Tokens after the last known message are those of a reply that was cut short. */
function withUnlistedReply(plainPlaces, position) {
  const places = plainPlaces.filter(({ end }) => end <= position);
  const start = endOfMessages({ places });
  return start < position ? [...places, { role: "assistant", start, end: position }] : places;
}
