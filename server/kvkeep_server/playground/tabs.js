// Deletes the chats that closed tabs have left on the server, which keeps named sessions until they are deleted.
//
// Each load of the page keeps a note in localStorage: its chats, and the time until which it claims them. Asking the
// other tabs would not do, since one that the browser has put to sleep cannot answer.

import * as api from "./api.js";

const HOUR_MS = 3_600_000;
const CLOSED_MS = 24 * HOUR_MS; // a closed tab can be reopened, and then has its chat again
const OPEN_MS = 30 * 24 * HOUR_MS;
const PREFIX = "kvkeep-playground-tab-";
const ownName = PREFIX + crypto.getRandomValues(new Uint32Array(2)).join("-");
let ownChats = [];
let isClosed = false;

/** Notes that this tab holds these chats, of which each has an `id` and an `owner`. */
export function claim(chats = ownChats) {
  ownChats = chats.map(({ id, owner }) => ({ id, owner: owner ?? api.keyChecksum() }));
  write(ownName, { chats: ownChats, until: Date.now() + (isClosed ? CLOSED_MS : OPEN_MS) });
}

/** Deletes the chats that no tab claims any more. One that cannot be deleted now stays noted for the next visit. */
export async function deleteUnclaimed() {
  const notes = readNotes();
  const holds = ({ until }) => until > Date.now();
  const claimed = new Set(notes.filter(holds).flatMap(({ chats }) => chats.map(({ id }) => id)));
  for (const { name, chats, until } of notes.filter((note) => !holds(note))) {
    const left = [];
    for (const chat of chats) if (!claimed.has(chat.id) && !(await tryToDelete(chat))) left.push(chat);
    write(name, { chats: left, until });
  }
}

/** Returns whether the chat is gone. */
async function tryToDelete({ id, owner }) {
  if (owner !== api.keyChecksum()) return false; // each key sees only its own sessions
  try {
    await api.forget(id);
    return true;
  } catch (error) {
    return error.code === "unknown_session";
  }
}

function readNotes() {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(PREFIX));
    return names.map((name) => ({ name, chats: [], ...JSON.parse(localStorage.getItem(name)) }));
  } catch {
    return [];
  }
}

function write(name, note) {
  try {
    if (note.chats.length) localStorage.setItem(name, JSON.stringify(note));
    else localStorage.removeItem(name);
  } catch {
    // The browser's storage is full or turned off. The chat works all the same.
  }
}

for (const type of ["pagehide", "pageshow"]) {
  addEventListener(type, () => {
    isClosed = type === "pagehide";
    claim();
  });
}
setInterval(() => claim(), HOUR_MS);
