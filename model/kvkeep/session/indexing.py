"""Keeps a session's recall index up to date between its turns, so that no text is indexed or embedded twice."""

from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.session.state import State
from kvkeep.session.toolkit import Toolkit


def corpus_of(state: State) -> Corpus:
    return Corpus(state.log.tokens, state.transcript.messages, state.transcript.places)


def fitted(toolkit: Toolkit, state: State, index: Index) -> Index:
    """Return the index without any text that the state lacks. Nothing is embedded, and an empty index stays empty."""
    return index.following(toolkit.vocabulary, corpus_of(state)) if index.segments else index


def ready_for_forks(toolkit: Toolkit, state: State, index: Index) -> Index:
    """Return the index for a session and its new fork to share.

    If the next question in either would search the text, that is indexed and embedded now, once for all forks.
    """
    if state.cache and state.cache.policy.recall_tokens and state.has_lost_text:
        return toolkit.recaller.updated(index, corpus_of(state))
    return fitted(toolkit, state, index)
