"""Follows names from one passage to others, for a question that needs more than one step.

"Where was the parrot's owner born?" matches "The parrot belongs to Ottoline", and that name leads to the answer.
"""

import re
from collections.abc import Container, Sequence

from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.recall.keys import stem_key
from kvkeep.recall.terms import terms
from kvkeep.text.tokenizer import Tokenizer

# A word with a capital, a digit or an underscore. The first group matches if it stands in the middle of a sentence.
NAME = re.compile(r"(?<=[\w,] )(\w*[A-Z\u00c0-\u00de\d_]\w*)|\b(\w*[A-Z\u00c0-\u00de\d_]\w*)")
MOST_PASSAGES = 4  # a name that more passages have leads nowhere in particular
MOST_LINKED = 8


def names_in(text: str, tokenizer: Tokenizer) -> list[str]:
    """Return the terms of the text's names and identifiers.

    Any word has a capital at the start of a sentence, so there it counts only if it is not one of the model's tokens.
    """
    found = []
    for within, opening in NAME.findall(text):
        name = "".join(terms(within or opening)[:1])
        if len(name) > (3 if name.isdigit() else 1) and (within or len(tokenizer.encode(f" {name}")) > 1):
            found.append(name)
    return list(dict.fromkeys(found))


def passages_naming(index: Index, name: str) -> list[int]:
    """Return the passages that have this name, or none if there are too many."""
    passages = index.hits([stem_key(name)])[0].tolist() if index.segments else []
    return passages if len(passages) <= MOST_PASSAGES else []


def linked_passages(
    tokenizer: Tokenizer, corpus: Corpus, index: Index, query: str, firsts: Sequence[int], barred: Container[int]
) -> list[int]:
    """Return the passages that names lead to from the passages `firsts`, in any number of steps, nearest first."""
    reached, followed = list(firsts), set(terms(query))
    for passage in reached:  # it grows meanwhile
        for name in names_in(tokenizer.decode(corpus.tokens[slice(*index.span(passage))]), tokenizer):
            if name not in followed and len(reached) < len(firsts) + MOST_LINKED:
                followed.add(name)
                reached += [each for each in passages_naming(index, name) if each not in reached and each not in barred]
    return reached[len(firsts) :]
