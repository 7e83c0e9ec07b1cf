"""What is known of an unnamed chat: which messages its stream holds, and where."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvkeep.conversation.rendering.renderer import Message, Rendered
from kvkeep.engine.log import Span

DIGEST = 16


def digests(messages: Sequence[Message], before: bytes = b"") -> bytes:
    """`before`, and for each message a digest of it and of all that came earlier."""
    parts = [before]
    for role, content in messages:
        # Clients often trim a reply before they send it back.
        text = f"{role}\n{content.strip() if role == 'assistant' else content}".encode(errors="surrogatepass")
        parts.append(hashlib.sha256(parts[-1][-DIGEST:] + text).digest()[:DIGEST])
    return b"".join(parts)


@dataclass(frozen=True)
class History:
    digests: bytes = b""
    starts: "array[int]" = field(default_factory=lambda: array("I"))  # of each message
    # For a reply, the position after it, from which the stream can be continued. For other messages, 0.
    ends: "array[int]" = field(default_factory=lambda: array("I"))

    def __len__(self) -> int:
        return len(self.starts)

    def shared(self, other: bytes) -> int:
        """How many messages it begins with that are also the first of those with these digests."""

        def differs(index: int) -> bool:
            at = slice(index * DIGEST, (index + 1) * DIGEST)
            return self.digests[at] != other[at]

        return 0 if differs(0) else bisect_left(range(len(self)), True, key=differs)

    def up_to_last_reply(self, count: int) -> "History":
        """Its first `count` messages, less those after the last reply among them."""
        while count and not self.ends[count - 1]:
            count -= 1
        return History(self.digests[: count * DIGEST], self.starts[:count], self.ends[:count])

    @property
    def end(self) -> int:
        return self.ends[-1] if self.ends else 0

    def extended(self, messages: Sequence[Message], rendered: Rendered, reply: str, end: int) -> "History":
        """With a turn's new messages, rendered from its end on, and the reply, which ends at `end`."""
        starts = [self.end + start for start in (*(place.start for place in rendered.places), rendered.reply_start)]
        ends = [
            self.end + place.content.stop if message.role == "assistant" and place.clean else 0
            for message, place in zip(messages, rendered.places, strict=True)
        ]
        return History(
            digests([*messages, Message("assistant", reply)], self.digests),
            self.starts + array("I", starts),
            self.ends + array("I", [*ends, end]),
        )

    def within(self, kept: Sequence[Span]) -> list[int]:
        """The messages that lie wholly in these spans. The last token needs no entry: the next turn reads it."""
        found = []
        for start, stop in kept:
            for index in range(bisect_left(self.starts, start), bisect_left(self.starts, stop)):
                if (self.starts[index + 1] if index + 1 < len(self) else self.end - 1) <= stop:
                    found.append(index)
        return found
