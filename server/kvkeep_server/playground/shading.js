// What has become of each position of a session. Ranges are [start, end).

const within = (ranges, position) => ranges.some(([start, end]) => start <= position && position < end);

/** The same test by binary search, for the many ranges of a scored policy. They must be sorted and disjoint. */
function withinSorted(ranges, position) {
  let [low, high] = [0, ranges.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (ranges[middle][1] <= position) low = middle + 1;
    else high = middle;
  }
  return low < ranges.length && ranges[low][0] <= position;
}

/** The sorted, disjoint ranges that at least one head holds. */
export function heldByAny({ heads }) {
  const merged = [];
  for (const [start, end] of heads.flatMap(({ kept }) => kept).sort(([a], [b]) => a - b)) {
    const last = merged.at(-1);
    if (last && start <= last[1]) last[1] = Math.max(last[1], end);
    else merged.push([start, end]);
  }
  return merged;
}

/** The range that a request has pinned around this position, if there is one. */
export const pinAt = ({ cache }, position) => cache.pins?.find((range) => within([range], position));

function policyPins({ first, start, size }) {
  return first === undefined ? [start ?? 0, (start ?? 0) + (size ?? 0)] : [0, first];
}

/** The most entries that a resolved policy holds, or undefined if it never evicts. */
export function limit(policy) {
  const [start, end] = policyPins(policy);
  const size = policy.budget ?? (policy.window && policy.window + end - start);
  return size && size + (policy.system ?? 0);
}

/**
 * [{start, end, state}] that cover the first `length` positions, from the session's last snapshot.
 * What has been sampled since counts as kept. It moves a positional policy's window on, which needs no word from the
 * server; what a scored policy has evicted meanwhile shows when the turn ends.
 */
export function shade({ cache: { policy, pins = [], question = [] }, kept, held }, recalled, length) {
  const own = policyPins(policy);
  const pinned = [own, [0, policy.system ?? 0], ...pins];
  const asked = question.filter(([start]) => !within(pins, start));
  const scored = policy.budget !== undefined;
  const unread = (held ?? kept).at(-1)?.[1] ?? 0;
  // Without the listing of heads, nothing is known to have left every head of a scored policy.
  const inSomeHead = held ?? (scored ? [[0, unread]] : kept);
  let horizon = !scored && policy.window ? length - 1 - policy.window : 0;
  // Pins from before the window take their room from it.
  for (const [start, end] of [...pins, ...asked].sort(([one], [other]) => one - other)) {
    const shared = Math.max(0, Math.min(end, own[1]) - Math.max(start, own[0]));
    if (start < horizon) horizon += end - start - shared;
  }
  const state = (position) => {
    if (within(recalled, position)) return "recalled";
    if (position < unread && !withinSorted(inSomeHead, position)) return "evicted";
    if (position < unread && !withinSorted(kept, position)) return "partial";
    if (within(pinned, position)) return "pinned";
    return position < horizon && !within(asked, position) ? "evicted" : "kept";
  };
  const edges = [0, horizon, pinned, asked, kept, inSomeHead, recalled].flat(2).filter((at) => at >= 0 && at < length);
  const runs = [];
  for (const start of edges.sort((a, b) => a - b)) {
    if (runs.at(-1)?.state === state(start)) continue;
    if (runs.length) runs.at(-1).end = start;
    runs.push({ start, end: length, state: state(start) });
  }
  return runs;
}
