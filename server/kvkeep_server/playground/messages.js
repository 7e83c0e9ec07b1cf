// Cuts a session's tokens into messages, without knowing the chat template.
// A message is {role, parts}, and a part is {position, text, template}: a token, or a share of one.

/** `places` is [{role, content, start, end}]. What lies around their contents is the template's. */
export function toMessages(pieces, places) {
  const messages = places.map(({ role, content, start, end }, index) => {
    const first = index ? start : 0;
    const [from, to] = locate(content, pieces.slice(first, end));
    const parts = [];
    let offset = 0;
    pieces.slice(first, places[index + 1]?.start).forEach((piece, count) => {
      const [own, after] = [Math.max(0, from - offset), Math.max(0, to - offset)];
      const add = (text, template) => text && parts.push({ position: first + count, text, template });
      add(piece.slice(0, own), true);
      add(piece.slice(own, after), false);
      add(piece.slice(after), true);
      offset += piece.length;
    });
    return { role, parts };
  });
  return messages.filter(({ parts }) => parts.length);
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
  // A reply's content lacks any special tokens in its middle, and a tokenizer may change text. Then look for its start.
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

/** With a copy of each recalled range before the last user message: there the model read it, and there it is in view. */
export function withRecalled(messages, ranges) {
  const copies = ranges.map(([start, end]) => ({
    role: "recall",
    parts: messages.flatMap(({ parts }, index) => {
      const found = parts.filter(({ position }) => start <= position && position < end);
      const goesOn = found.length && messages[index + 1]?.parts[0].position < end;
      return goesOn ? [...found, { position: found.at(-1).position, text: " ", template: false }] : found;
    }),
  }));
  const asked = messages.findLastIndex(({ role }) => role === "user");
  return messages.toSpliced(asked, 0, ...copies);
}
