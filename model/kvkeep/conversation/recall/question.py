"""Finds the part of a chat turn that recall uses as its search query."""

from collections.abc import Sequence

from kvkeep.conversation.messages import Message
from kvkeep.conversation.rendering.renderer import Rendered
from kvkeep.policies.base import Policy
from kvkeep.text.vocabulary import Vocabulary


def find_question(vocabulary: Vocabulary, messages: Sequence[Message], rendered: Rendered, policy: Policy) -> range:
    """Return the range of tokens in the last message's content, or an empty range if it is not the user's.

    Recalled text is read just before the question, and must still be in the window when the reply begins. So for a very
    long message only the last line is used: a pasted document tends to be followed by the question about it.
    """
    if not messages or messages[-1].role != "user":
        return range(0)
    content = rendered.places[-1].content
    earliest = len(rendered.tokens) + policy.recall_tokens - policy.recall_window
    if content.start >= earliest or not policy.recall_tokens:
        return content
    breaks = (at for at in reversed(content[:-1]) if "\n" in vocabulary[rendered.tokens[at]])
    return range(next(breaks, content.start - 1) + 1, content.stop)
