"""Shows what recall would consider for a query."""

from pydantic import BaseModel, Field

from kvkeep.conversation.recall.ranking import Verdict
from kvkeep.conversation.recall.recaller import Lookup
from kvkeep.conversation.recall.selection import is_near_best
from kvkeep.conversation.recall.source import Source
from kvkeep.conversation.results import unless_absent
from kvkeep.conversation.state import ConversationState
from kvkeep.conversation.transcript import MessageState, Place, state_of
from kvkeep.conversation.warnings import about_backlog
from kvkeep.text.tokenizer import Tokenizer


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


def source_of(state: ConversationState) -> Source:
    return Source(state.log.tokens[: state.size.tokens], state.transcript.messages, state.transcript.places)


def search_reply(tokenizer: Tokenizer, state: ConversationState, found: Lookup) -> SearchReply:
    source, held, ranking, passages = source_of(state), state.held(), found.ranking, []
    for match in ranking.matches:
        start, end = found.index.span(match.passage)
        passages.append(
            FoundPassage(
                start=start,
                end=end,
                text=tokenizer.decode(source.tokens[start:end]).strip(),
                speaker=source.speaker_at(start) or None,
                score=round(match.score, 4),
                words=round(match.by_words, 4),
                meaning=match.by_meaning and round(match.by_meaning, 4),
                state=state_of(Place(start, start, end), held),
                eligible=ranking.verdict == "good_match" and is_near_best(match, ranking.matches[0]),
            )
        )
    return SearchReply(verdict=ranking.verdict, passages=passages, warnings=about_backlog(found) or None)
