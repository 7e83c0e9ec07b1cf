// Lays a chat's messages out as the transcript's rows. A row is {role, parts, message}.
// Beside the messages' own roles there are "thought", "recall" and "lost". Only a row with a `message` can be pinned.

/** A copy of each recalled range stands where the model read it: before the last question, or within its reply. */
export function toRows(messages, { recalled, recalledInReply }) {
  const copies = (ranges) => ranges.map((range) => copyOf(messages, range));
  const copiesBefore = new Map(recalledInReply.map(({ at, spans }) => [at, copies(spans)]));
  const asked = messages.findLastIndex(({ role }) => role === "user");
  return messages.flatMap((message, index) => [
    ...(index === asked ? copies(recalled) : []),
    ...split(message, index > asked ? copiesBefore : new Map()),
  ]);
}

/** The row for text that was streamed to the page, and that the server does not have. */
export const lostRow = (text) => ({ role: "lost", parts: [{ text, template: false, state: "lost" }] });

/**
 * A reply gets a row for each thought, and one for each stretch of its answer.
 * `copiesBefore` maps positions to the rows that go before them. It is emptied as they are used.
 */
function split(message, copiesBefore) {
  const rows = [{ parts: [] }];
  for (const part of message.parts) {
    if (!part.template) {
      const [role, current] = [part.thought ? "thought" : message.role, rows.at(-1).role];
      const due = [...copiesBefore.keys()].filter((at) => at <= part.position);
      for (const at of due) {
        rows.push(...copiesBefore.get(at));
        copiesBefore.delete(at);
      }
      if (due.length || (current && (current !== role || part.followsBreak))) rows.push({ parts: [] });
      rows.at(-1).role = role;
    }
    rows.at(-1).parts.push(part);
  }
  rows.push(...[...copiesBefore.values()].flat());
  copiesBefore.clear();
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
