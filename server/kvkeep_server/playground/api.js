// The server's routes. Paths are relative, so that the page works below a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status, param) {
    super(message);
    this.status = status;
    this.param = param;
  }
}

export const access = { key: "", onRefused() {} };

async function request(method, path, { session, body, ...options } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (access.key) headers.Authorization = `Bearer ${access.key}`;
  // Balancers route by this header.
  if (session) headers["X-Session-ID"] = session;
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), ...options }).catch(lost);
  if (response.ok) return response;
  if (response.status === 401) access.onRefused();
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(error?.message ?? `The server answered ${response.status}.`, response.status, error?.param);
}

function lost(error) {
  throw error.name === "AbortError" ? error : new ApiError("The server cannot be reached. Is it still running?");
}

const json = async (...parts) => (await request(...parts)).json().catch(lost);

export const health = () => json("GET", "health");
export const policies = async () => (await json("GET", "policies")).policies;
export const describe = (session) => json("GET", `sessions/${session}`, { session });
export const heads = (session) => json("GET", `sessions/${session}/heads`, { session });
export const generate = (session, body, signal) => json("POST", "generate", { session, body, signal });
export const pin = (session, body, signal) => json("POST", `sessions/${session}/pins`, { session, body, signal });
export const unpin = (session, start, signal) => json("DELETE", `sessions/${session}/pins/${start}`, { session, signal });
export const forget = (session) => request("DELETE", `sessions/${session}`, { session, keepalive: true });
export const fork = (session, copy) => json("POST", `sessions/${session}/fork`, { session, body: { session_id: copy } });

/** The text of each token in [start, end). */
export async function pieces(session, start, end) {
  let found = [];
  for (let from = start; from < end; from += 8192) {
    const path = `sessions/${session}/tokens?start=${from}&end=${Math.min(end, from + 8192)}`;
    found = found.concat((await json("GET", path, { session })).pieces);
  }
  return found;
}

/** Calls `onToken` with each token's event, and gives the last event. */
export async function stream(session, body, signal, onToken) {
  const response = await request("POST", "generate", { session, body: { ...body, stream: true }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  let last;
  for (let chunk; !(chunk = await reader.read().catch(lost)).done; ) {
    const lines = (pending + chunk.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message);
      if (event.done) last = event;
      else onToken(event);
    }
  }
  if (!last) throw new ApiError("The reply was cut off.");
  return last;
}
