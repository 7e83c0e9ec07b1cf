"""Finds the part of a chat turn that recall uses as its search query."""

from kvkeep.conversation.draft import Draft
from kvkeep.text.vocabulary import Vocabulary


def find_question(vocabulary: Vocabulary, draft: Draft, longest: int) -> range:
    """Return the range of the prompt that has the question's content. It is empty if there is no question.

    Recalled text is read just before the question, and must still be in the window when the reply begins. So if more
    than `longest` tokens would follow it, only the message's last line is used: a pasted document tends to be followed
    by the question about it.
    """
    if draft.question is None:
        return range(0)
    content = draft.places[draft.question].shifted(-draft.kept_tokens).content
    if content.start >= len(draft.prompt) - longest:
        return content
    breaks = (at for at in reversed(content[:-1]) if "\n" in vocabulary[draft.prompt[at]])
    return range(next(breaks, content.start - 1) + 1, content.stop)
