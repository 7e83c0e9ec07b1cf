// Cuts a turn's tokens into messages, without knowing the chat template.
// A message is {role, parts}, and a part is {position, text, template}: a token, or a share of one.

/** `said` is [{role, content}]. What lies around their contents is the template's. */
export function toMessages(pieces, start, said) {
  const whole = pieces.join("");
  const offsets = [0];
  for (const piece of pieces) offsets.push(offsets.at(-1) + piece.length);
  const parts = (from, to, template) =>
    pieces.flatMap((piece, index) => {
      const text = piece.slice(Math.max(0, from - offsets[index]), Math.max(0, to - offsets[index]));
      return text ? [{ position: start + index, text, template }] : [];
    });

  const edges = new Set(offsets);
  const messages = [];
  let done = 0;
  for (const { role, content } of said) {
    // A turn that was stopped, or a tokenizer that changes text, leaves nothing to find: then all is shown.
    const found = content === undefined ? -1 : locate(whole, content, done, edges);
    const [from, to] = found < 0 ? [done, whole.length] : [found, found + content.length];
    messages.push({ role, parts: [...parts(done, from, true), ...parts(from, to, false)] });
    done = to;
  }
  messages.at(-1).parts.push(...parts(done, whole.length, true));
  return messages.filter(({ parts }) => parts.length);
}

/** Prefers whole tokens, so that the message "a" is not found inside the template's "assistant". */
function locate(whole, content, from, edges) {
  const first = whole.indexOf(content, from);
  for (let at = first; at >= 0; at = whole.indexOf(content, at + 1)) {
    if (edges.has(at) && edges.has(at + content.length)) return at;
  }
  return first;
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
