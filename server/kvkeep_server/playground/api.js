// The server's routes. Paths are relative, so that the page works below a proxy's prefix.

// A network cut often gives no error, only silence. While it reads a prompt, the server sends a line every 2 seconds.
const LONGEST_SILENCE_MS = 20_000;
const TOKENS_A_PAGE = 8192;

export class ApiError extends Error {
  /** `status` is undefined if the server gave no answer. `code` and `param` are the server's. */
  constructor({ message, status, code, param }) {
    super(message);
    Object.assign(this, { status, code, param });
  }

  /** Whether the same request may succeed later. */
  get isTemporary() {
    return !this.status || this.status === 429 || this.status >= 500 || this.code === "session_busy";
  }
}

const connectionFailed = () => new ApiError({ message: "The connection to the server failed." });

export const access = { key: "", onRefused() {} };

/** A number that tells whether the key has changed, without keeping a key that the user has removed. */
export const keyChecksum = () => [...access.key].reduce((sum, letter) => (31 * sum + letter.charCodeAt()) | 0, 0);

/** Yields the response's body as it arrives. With `mayBeSilent`, the server may take any time to answer. */
async function* request(method, path, details = {}) {
  const { session, body, signal, mayBeSilent, keepalive } = details;
  const { key } = access;
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  // Balancers route by this header.
  if (session) headers["X-Session-ID"] = session;

  const silence = new AbortController();
  const waitFor = async (promise) => {
    const timer = mayBeSilent ? undefined : setTimeout(() => silence.abort(), LONGEST_SILENCE_MS);
    try {
      return await promise;
    } catch {
      signal?.throwIfAborted();
      throw connectionFailed();
    } finally {
      clearTimeout(timer);
    }
  };

  const either = AbortSignal.any([silence.signal, signal].filter(Boolean));
  const options = { method, headers, body: JSON.stringify(body), signal: either, keepalive };
  const response = await waitFor(fetch(path, options));
  if (!response.ok) {
    const { status } = response;
    const { error } = await waitFor(response.json()).catch(() => ({}));
    // The user has entered another key meanwhile, which this refusal says nothing about.
    if (status === 401 && key !== access.key) return yield* request(method, path, details);
    if (status === 401) access.onRefused();
    throw new ApiError({ message: `The server answered ${status}.`, ...error, status });
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let chunk; !(chunk = await waitFor(reader.read())).done; ) yield chunk.value;
}

async function json(method, path, options) {
  let text = "";
  for await (const chunk of request(method, path, options)) text += chunk;
  return JSON.parse(text);
}

const look = (session, path, signal) => json("GET", `sessions/${session}${path}`, { session, signal });
// These may have to read the whole session again, and they send nothing meanwhile.
const change = (method, session, path, body, signal) =>
  json(method, `sessions/${session}${path}`, { session, body, signal, mayBeSilent: true });

export const health = () => json("GET", "health");
export const policies = () => json("GET", "policies");
export const describe = (session, signal) => look(session, "", signal);
export const heads = (session, signal) => look(session, "/heads", signal);
export const pin = (session, range, signal) => change("POST", session, "/pins", range, signal);
export const unpin = (session, start, signal) => change("DELETE", session, `/pins/${start}`, undefined, signal);
export const rewind = (session, position, signal) => change("POST", session, "/rewind", { position }, signal);
export const fork = (session, copy, signal) => change("POST", session, "/fork", { session_id: copy }, signal);
export const forget = (session) => json("DELETE", `sessions/${session}`, { session, keepalive: true });

/** The text of each token in [start, end). */
export async function pieces(session, start, end, signal) {
  let found = [];
  for (let from = start; from < end; from += TOKENS_A_PAGE) {
    const page = await look(session, `/tokens?start=${from}&end=${Math.min(end, from + TOKENS_A_PAGE)}`, signal);
    found = found.concat(page.pieces);
  }
  return found;
}

/** The session's messages, without the first `skip` of them. */
export async function messages(session, skip, signal) {
  const page = await look(session, `/messages?after=${skip}&limit=1000`, signal);
  return page.next === null ? page.messages : page.messages.concat(await messages(session, page.next, signal));
}

/** Runs a turn as a stream. Calls `onToken` with each token's event, and returns the last event. */
export async function generate(session, body, signal, onToken = () => {}) {
  let pending = "";
  let last;
  for await (const chunk of request("POST", "generate", { session, body: { ...body, stream: true }, signal })) {
    const lines = (pending + chunk).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error);
      if (event.done) last = event;
      else onToken(event);
    }
  }
  if (!last) throw connectionFailed();
  return last;
}
