"""Renders a long history that differs a little from a known one, by copying the tokens of the messages in both."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvkeep.backends.base import Integers
from kvkeep.chat.messages import Message
from kvkeep.chat.rendering.renderer import EARLIER_MESSAGES, Rendered
from kvkeep.chat.transcript import Place, Transcript
from kvkeep.spans import common_start

# The newest text, which the model will read, is always rendered. It then has the tokens that a new session would
# give it, where a copied reply has those that were sampled.
NEWEST_CHARACTERS = 16_384
LONGEST_RUN = 4096  # messages compared at a time, so that many short runs cost no more than one long one

# As `Renderer.render`: the messages, the token and the messages before them, and whether the last is a started reply.
Render = Callable[[Sequence[Message], int | None, Sequence[Message], bool], Rendered]


class Run(NamedTuple):
    """Consecutive messages that are in both the new history and the known transcript.

    `own` and `known` are the run's first index in each. In both, the run follows a reply and ends with a reply.
    """

    own: int
    known: int
    length: int


def find_runs(messages: Sequence[Message], hashes: Integers, known: Transcript, follows_reply: bool) -> Iterator[Run]:
    """Find long runs of messages that `known` has too. `follows_reply` says that a reply precedes the first message."""
    stop, characters = len(messages), 0
    while stop and characters < NEWEST_CHARACTERS:
        stop -= 1
        characters += len(messages[stop].content) + 1
    if not stop or not known:
        return
    own, theirs = hashes[:stop].tolist(), known.fingerprints.tolist()
    # A pair of messages finds its place more surely than one, which may be as common as "Go on".
    by_pair = dict(zip(zip(theirs[-2::-1], theirs[:0:-1], strict=True), range(len(theirs) - 2, -1, -1), strict=True))
    index, following, tokens_left = 0, 0, known.end
    while index < stop - 1:
        pair = own[index], own[index + 1]
        at = following if tuple(theirs[following : following + 2]) == pair else by_pair.get(pair, 0)
        length = 0
        if (
            at
            and (messages[index - 1].role == "assistant" if index else follows_reply)
            and known.messages[at - 1].role == "assistant"
        ):
            length = common_start(known.fingerprints[at:], hashes[index : min(stop, index + LONGEST_RUN)])
            length = known.through_last_reply(at + length, at) - at
        if length:
            tokens_left -= known.places[at + length - 1].end - known.places[at].start
            if tokens_left < 0:
                return
            yield Run(index, at, length)
            following = at + length
        index += length or 1


def assemble(
    render: Render,
    messages: Sequence[Message],
    runs: Sequence[Run],
    known: Transcript,
    known_tokens: "array[int]",
    after: int | None,
    earlier: Sequence[Message],
    is_started: bool,
) -> Rendered:
    """Render `messages` by copying each run's tokens from the known stream, and rendering only the rest."""
    tokens, places, done, parts = array("I"), list[Place](), 0, list[Rendered]()

    def add(start: int, stop: int | None, ends_in_reply: bool) -> Rendered:
        before = messages[max(0, start - EARLIER_MESSAGES) : start] or earlier
        part = render(messages[start:stop], tokens[-1] if tokens else after, before, ends_in_reply).shifted(len(tokens))
        if tokens and part.closer is not None:
            tokens[-1] = part.closer
        parts.append(part)
        tokens.extend(part.tokens)
        places.extend([*part.places, part.reply])
        return part

    for run in runs:
        if done < run.own:
            add(done, run.own, ends_in_reply=True)
        # Of this part, only what closes the reply before the run stays.
        del tokens[add(run.own, run.own, ends_in_reply=False).reply.start :], places[-1]
        copied = known.places[run.known : run.known + run.length]
        shift = len(tokens) - copied[0].start
        tokens.extend(known_tokens[copied[0].start : copied[-1].end])
        places += [
            Place(start + shift, content + shift, end + shift, is_clean) for start, content, end, is_clean in copied
        ]
        done = run.own + run.length
    add(done, None, is_started)
    return Rendered(tokens, places[:-1], places[-1], parts[0].first, parts[0].closer)
