// Each virtual user holds sessions of 8 turns. Run: k6 run -e URL=http://127.0.0.1:8000 docker/k6.js
import { check, sleep } from "k6";
import http from "k6/http";
import { Counter, Trend } from "k6/metrics";

export const options = { vus: 8, duration: "30s", thresholds: { checks: ["rate>0.99"] } };

const server = __ENV.URL || "http://127.0.0.1:8000";
const key = __ENV.KVKEEP_API_KEY ? { Authorization: `Bearer ${__ENV.KVKEEP_API_KEY}` } : {};
const policies = ["sink:window=256", "h2o:budget=256"];

// k6 does not read streams, so these two times are the server's own.
const firstToken = new Trend("first_token", true);
const perToken = new Trend("per_token", true);
const tokens = new Counter("generated_tokens");

export default function () {
  const session = `k6-${crypto.randomUUID()}`;
  const policy = policies[(__VU + __ITER) % policies.length];
  const headers = { ...key, "Content-Type": "application/json", "X-Session-ID": session };
  for (let turn = 1; turn <= 8; turn++) {
    const body = { prompt: `\n\nOn day ${turn} of the voyage,`, policy, max_tokens: 48, ignore_eos: true };
    const response = http.post(`${server}/generate`, JSON.stringify(body), { headers });
    if (!check(response, { finished: (reply) => reply.status === 200 })) {
      sleep(1);
      break;
    }
    const { timing, usage } = response.json();
    firstToken.add(1000 * timing.first_token_seconds, { policy });
    perToken.add(1000 * timing.per_token_seconds, { policy });
    tokens.add(usage.completion_tokens, { policy });
  }
  http.del(`${server}/sessions/${session}`, null, { headers, tags: { name: "delete" } });
}
