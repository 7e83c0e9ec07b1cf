"""Shows what recall would consider for a query."""

from pydantic import BaseModel, Field

from kvkeep.chat.transcript import MessageState, Place, state_of
from kvkeep.recall.ranking import Verdict
from kvkeep.recall.selection import is_near_best, speaker_of
from kvkeep.session.indexing import corpus_of
from kvkeep.session.live import LiveSession
from kvkeep.session.results import unless_absent
from kvkeep.session.toolkit import Toolkit


class FoundPassage(BaseModel):
    start: int
    end: int
    text: str
    speaker: str | None = Field(description="A name or a role. null for plain text.")
    score: float = Field(description="What it is ranked by. It has credit from its neighbours and its speaker.")
    words: float = Field(description="Its match by words alone, where the best has 1.")
    meaning: float | None = Field(description="Its cosine with the query, if recall is by meaning.")
    state: MessageState = Field(description="A passage that is kept is not read again.")
    eligible: bool = Field(description="A turn would recall it, if it is not kept and there is room.")


class SearchReply(BaseModel):
    verdict: Verdict = Field(description="Unless it is good_match, nothing would be recalled.")
    passages: list[FoundPassage] = Field(description="Best first.")
    warnings: list[str] | None = unless_absent("If some passages were compared only by their words.")


def search(toolkit: Toolkit, session: LiveSession, query: str) -> SearchReply:
    """List the passages that recall would consider for a query. Only the session's index changes."""
    tokenizer, corpus, held, passages = toolkit.model.tokenizer, corpus_of(session.state), session.state.held(), []
    tokenizer.check(query, "query")
    found = toolkit.recaller.look_up(session.index, corpus, query)
    session.index, ranking = found.index, found.ranking
    for match in ranking.matches:
        start, end = found.index.span(match.passage)
        passages.append(
            FoundPassage(
                start=start,
                end=end,
                text=tokenizer.decode(corpus.tokens[start:end]).strip(),
                speaker=speaker_of(toolkit.vocabulary, corpus, found.index, match.passage) or None,
                score=round(match.score, 4),
                words=round(match.by_words, 4),
                meaning=match.by_meaning and round(match.by_meaning, 4),
                state=state_of(Place(start, start, end), held),
                eligible=ranking.verdict == "good_match" and is_near_best(match, ranking.matches[0]),
            )
        )
    return SearchReply(verdict=ranking.verdict, passages=passages, warnings=found.warnings or None)
