// The words for an error. Most of the server's messages will do, but some are meant for a programmer.

import { access } from "./api.js";

const BY_CODE = {
  unknown_session: "The server no longer has this chat, or has it under another API key. Start a new chat.",
  wrong_position: "This chat has gone on in another tab. Try again.",
  session_busy: "The server is still busy with this chat.",
  shutting_down: "The server is shutting down.",
};

export const wasStopped = (error) => error.name === "AbortError";
export const keyProblem = () => (access.key ? "The server refused this API key." : "This server needs an API key.");

export function explain({ status, code, message }) {
  return status === 401 ? `${keyProblem()} Enter one under Settings.` : (BY_CODE[code] ?? message);
}
