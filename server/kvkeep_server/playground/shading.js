// What has become of each position of a session. Ranges are [start, end).

const within = (ranges, position) => ranges.some(([start, end]) => start <= position && position < end);

function pins({ first, start, size }) {
  return first === undefined ? [start ?? 0, (start ?? 0) + (size ?? 0)] : [0, first];
}

/** The most entries that a resolved policy holds, or undefined if it never evicts. */
export function limit(policy) {
  const [start, end] = pins(policy);
  return policy.budget ?? (policy.window && policy.window + end - start);
}

/**
 * [{start, end, state}] that cover the first `length` positions, from the server's last word on the session.
 * What has been sampled since counts as kept. It moves a positional policy's window on, which needs no word from the
 * server; what a scored policy has evicted meanwhile shows when the turn ends.
 */
export function shade({ cache: { policy, recalled }, kept }, length) {
  const pinned = pins(policy);
  const unread = kept.at(-1)?.[1] ?? 0;
  const horizon = policy.budget === undefined && policy.window ? length - 1 - policy.window : 0;
  const state = (position) => {
    if (within(recalled, position)) return "recalled";
    if (position < unread && !within(kept, position)) return "evicted";
    if (within([pinned], position)) return "pinned";
    return position < horizon ? "evicted" : "kept";
  };
  const edges = [0, horizon, ...pinned, ...kept.flat(), ...recalled.flat()].filter((at) => at >= 0 && at < length);
  const runs = [];
  for (const start of edges.sort((a, b) => a - b)) {
    if (runs.at(-1)?.state === state(start)) continue;
    if (runs.length) runs.at(-1).end = start;
    runs.push({ start, end: length, state: state(start) });
  }
  return runs;
}
