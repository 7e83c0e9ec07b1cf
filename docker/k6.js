// Each virtual user holds sessions of 8 turns. Run: k6 run -e URL=http://127.0.0.1:8000 docker/k6.js
import { check, sleep } from "k6";
import http from "k6/http";
import { Counter, Trend } from "k6/metrics";

export const options = { vus: 8, duration: "30s", thresholds: { checks: ["rate>0.99"] } };

const server = __ENV.URL || "http://127.0.0.1:8000";
const key = __ENV.KVKEEP_API_KEY ? { Authorization: `Bearer ${__ENV.KVKEEP_API_KEY}` } : {};
// The default keeps all of such a session, and the other two evict. Several specs go between spaces.
const policies = (__ENV.POLICIES || "auto auto:budget=256 sink:window=256").split(" ");

// k6 does not read streams, so these two times are the server's own.
const firstToken = new Trend("first_token", true);
const perToken = new Trend("per_token", true);
const tokens = new Counter("generated_tokens");
const reasoningTokens = new Counter("reasoning_tokens");
const turnsPastBudget = new Counter("turns_past_budget");
const recalledTokens = new Counter("recalled_tokens");
const replyRecalls = new Counter("reply_recalls");
// With any fixed state.
const cacheBytes = new Trend("cache_bytes");

export default function () {
  const session = `k6-${crypto.randomUUID()}`;
  const policy = policies[(__VU + __ITER) % policies.length];
  const headers = { ...key, "Content-Type": "application/json", "X-Session-ID": session };
  for (let turn = 1; turn <= 8; turn++) {
    // A model thinks only in a chat.
    const input = __ENV.CHAT
      ? { messages: [{ role: "user", content: `What happened on day ${turn} of the voyage?` }] }
      : { prompt: `\n\nOn day ${turn} of the voyage,` };
    const body = { ...input, policy, max_tokens: 48, ignore_eos: true };
    const response = http.post(`${server}/generate`, JSON.stringify(body), { headers });
    if (!check(response, { finished: (reply) => reply.status === 200 })) {
      sleep(1);
      break;
    }
    const { cache, timing, usage } = response.json();
    firstToken.add(1000 * timing.first_token_seconds, { policy });
    perToken.add(1000 * timing.per_token_seconds, { policy });
    tokens.add(usage.completion_tokens, { policy });
    reasoningTokens.add(usage.completion_tokens_details?.reasoning_tokens ?? 0, { policy });
    turnsPastBudget.add(cache.evicted ? 1 : 0, { policy });
    recalledTokens.add(cache.recalled.reduce((sum, [start, end]) => sum + end - start, 0), { policy });
    replyRecalls.add(cache.recalled_in_reply?.length ?? 0, { policy });
    cacheBytes.add(cache.bytes, { policy });
  }
  http.del(`${server}/sessions/${session}`, null, { headers, tags: { name: "delete" } });
}
