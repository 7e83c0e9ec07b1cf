// Lays a chat's messages out as the transcript's rows. A row is {role, parts, message, number}.
// Beside the messages' own roles there are "thought", "recall" and "lost". Only a row with a `message` can be pinned.

/**
 * What was recalled for the last question stands before it, where the model read it. What was recalled in mid-reply
 * stands before the reply, so that this stays in one piece. Each such recall has a `number`, which marks its place.
 */
export function toRows(messages, { recalled, recalledInReply }) {
  const copies = (ranges, number) => ranges.map((range) => ({ ...copyOf(messages, range), number }));
  const asked = messages.findLastIndex(({ role }) => role === "user");
  return messages.flatMap((message, index) => {
    if (index === asked) return [...copies(recalled), ...split(message)];
    if (index !== asked + 1) return split(message);
    const inReply = recalledInReply.flatMap(({ spans }, count) => copies(spans, count + 1));
    return [...inReply, ...split(message, withNumbers(message.parts, recalledInReply))];
  });
}

/** The row for text that was streamed to the page, and that the server does not have. */
export const lostRow = (text) => ({ role: "lost", parts: [{ text, template: false, state: "lost" }] });

/** Adds an empty part with a `number` at the place of each recall. */
function withNumbers(parts, recalls) {
  const numbers = recalls.map(({ at }, count) => ({ position: at, text: "", number: count + 1 }));
  return [...numbers, ...parts].sort((one, other) => one.position - other.position);
}

/** A reply gets a row for each thought, and one for each stretch of its answer. */
function split(message, parts = message.parts) {
  const rows = [{ parts: [] }];
  for (const part of parts) {
    if (!part.template && part.text) {
      const [role, current] = [part.thought ? "thought" : message.role, rows.at(-1).role];
      if (current && (current !== role || part.followsBreak)) rows.push({ parts: [] });
      rows.at(-1).role = role;
    }
    rows.at(-1).parts.push(part);
  }
  for (const row of rows) row.role ??= message.role;
  (rows.find(({ role }) => role === message.role) ?? rows[0]).message = message;
  return rows;
}

function copyOf(messages, [start, end]) {
  const parts = messages.flatMap(({ parts }, index) => {
    const found = parts.filter(({ position }) => start <= position && position < end);
    const goesOn = found.length && messages[index + 1]?.parts[0].position < end;
    return goesOn ? [...found, { position: found.at(-1).position, text: " ", template: false }] : found;
  });
  return { role: "recall", parts };
}
