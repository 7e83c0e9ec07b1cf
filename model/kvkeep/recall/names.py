"""Follows names from one passage to others, for a question that needs more than one step.

"Where was the parrot's owner born?" matches "The parrot belongs to Ottoline", and that name leads to the answer.
"""

import re

from kvkeep.recall.index import Index
from kvkeep.recall.keys import stem_key
from kvkeep.recall.ranking import is_rare
from kvkeep.recall.terms import terms
from kvkeep.text.tokenizer import Tokenizer

NAME = re.compile(r"\b\w*[A-Z\u00c0-\u00de\d_]\w*")  # a word with a capital, a digit or an underscore
MOST_PASSAGES = 4  # a name that more passages have leads nowhere in particular


def names_in(text: str, tokenizer: Tokenizer) -> list[str]:
    """Return the terms of the text's names and identifiers. Everyday words do not count, even with a capital."""
    found = (term for word in NAME.findall(text) for term in terms(word)[:1])
    return [term for term in dict.fromkeys(found) if len(term) > 1 and is_rare(term, tokenizer) is not False]


def passages_naming(index: Index, name: str) -> list[int]:
    """Return the passages that have this name, or none if there are too many."""
    passages = index.hits([stem_key(name)])[0].tolist() if index.segments else []
    return passages if len(passages) <= MOST_PASSAGES else []
