// Cuts a session's tokens into messages, without knowing the chat template.
// A message is {role, parts}, and a part is {position, text, template, thought, followsBreak}: a token, or a share of
// one. `followsBreak` marks where a reply goes on after marks that stand for a line break.

/** `places` is [{role, content, reasoning_content, start, end}]. What lies around their texts is the template's. */
export function toMessages(pieces, places) {
  const messages = places.map((place, index) => {
    const first = index ? place.start : 0;
    const ranges = ownRanges(place, pieces.slice(first, place.end));
    const parts = [];
    let offset = 0;
    pieces.slice(first, places[index + 1]?.start).forEach((piece, count) => {
      let done = 0;
      const addUpTo = (end, kind) => {
        const text = piece.slice(done, Math.max(done, end - offset));
        if (text) parts.push({ position: first + count, text, ...kind });
        done += text.length;
      };
      for (const { from, to, thought, followsBreak } of ranges) {
        addUpTo(from, { template: true });
        addUpTo(to, { template: false, thought, followsBreak: followsBreak && offset + done === from });
      }
      addUpTo(Infinity, { template: true });
      offset += piece.length;
    });
    return { role: place.role, parts };
  });
  return messages.filter(({ parts }) => parts.length);
}

/** The sorted [{from, to, thought, followsBreak}] characters of the joined pieces that are the message's own text. */
function ownRanges({ role, content, reasoning_content: reasoning = "" }, pieces) {
  const whole = pieces.join("");
  const [from, to] = locate(content, pieces);
  const isUnbroken = whole.slice(from, to) === content;
  const canBeBroken = role === "assistant" && content !== undefined;
  const answer = (!isUnbroken && canBeBroken && locateStretches(content, whole)) || [{ from, to }];
  const blank = (text, range) => text.slice(0, range.from).padEnd(range.to, "\0") + text.slice(range.to);
  const thoughts = locateStretches(reasoning, answer.reduce(blank, whole));
  // Text that cannot be placed is shown with its marks, and never hidden.
  if (!thoughts) return [{ from: 0, to: whole.length }];
  return [...answer, ...thoughts.map((range) => ({ ...range, thought: true }))].sort((a, b) => a.from - b.from);
}

/**
 * Finds a text that stands in `whole` in stretches, with marks between them, as a reply in several channels does.
 * It works from the end, since headers come before the text. Returns null if some of the text is not there.
 */
function locateStretches(text, whole) {
  const ranges = [];
  while (text) {
    // A binary search for the longest end of the text that is there.
    let [found, missing] = [0, text.length + 1];
    while (missing - found > 1) {
      const length = (found + missing) >> 1;
      if (whole.includes(text.slice(-length))) found = length;
      else missing = length;
    }
    if (!found) return null;
    const from = whole.lastIndexOf(text.slice(-found));
    const before = text.slice(0, -found);
    [text, whole] = [before.trimEnd(), whole.slice(0, from)];
    ranges.unshift({ from, to: from + found, followsBreak: Boolean(text) && text !== before });
  }
  return ranges;
}

/** The [from, to) characters of the joined pieces that are the message's content. All of them, if it is unknown. */
function locate(content, pieces) {
  const whole = pieces.join("");
  if (content === undefined) return [0, whole.length];
  const edges = [0];
  for (const piece of pieces) edges.push(edges.at(-1) + piece.length);
  // The content comes after the header, which may have the same word: "user". Whole tokens are preferred, so that the
  // reply "end" is not found inside the token "<|im_end|>".
  const atEdge = edges.findLast((edge) => whole.startsWith(content, edge) && edges.includes(edge + content.length));
  const at = atEdge ?? whole.lastIndexOf(content);
  if (at >= 0) return [at, at + content.length];
  // A tokenizer may change text. Then look for its start.
  for (let length = content.length >> 1; length; length >>= 1) {
    const start = whole.indexOf(content.slice(0, length));
    if (start >= 0) return [start, whole.length];
  }
  return [0, whole.length];
}

/** The [start, end) positions of a message's own text, or undefined if it has only the template's tokens. */
export function contentRange({ parts }) {
  const own = parts.filter(({ template }) => !template);
  return own.length ? [own[0].position, own.at(-1).position + 1] : undefined;
}
