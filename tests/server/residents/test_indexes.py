"""Text is embedded once, whoever asks first, and what is kept for that goes with its chat."""

import pytest

import kvkeep
from kvkeep.recall import meaning
from kvkeep.recall.meaning import Embedder
from kvkeep_server.turns.replies import Replies
from serving import serve
from tiny import embedding_checkpoint

POLICY = "sink:window=240,recall=120"
MEANING = {"recall_by": "meaning", "embedding_model": embedding_checkpoint()}
NOTES = [f"Note {at} is about topic{at}." for at in range(30)]
CHAT = [{"role": ("user", "assistant")[at % 2], "content": note} for at, note in enumerate(NOTES)]
QUESTION = {"role": "user", "content": "What is topic3?"}


@pytest.fixture
def embedded(monkeypatch):
    """The notes that have been embedded, each as often as it was."""
    notes, embed = [], Embedder.embed

    def noting(self, kind, texts):
        notes.extend(text for text in texts if text in NOTES)
        return embed(self, kind, texts)

    monkeypatch.setattr(Embedder, "embed", noting)
    return notes


def tell(server, name):
    server.ok("/generate", session_id=name, messages=CHAT, policy=POLICY, max_tokens=0, continue_final_message=False)


def ask(server, name):
    return server.ok("/generate", session_id=name, messages=[QUESTION], max_tokens=1)["cache"]["recalled"]


def complete(server, messages, **more):
    return server.ok("/v1/chat/completions", messages=messages, **{"policy": POLICY, "max_tokens": 1} | more)


def spare_indexes(server):
    return [each for each in server.service.memory.prefixes._kept if hasattr(each, "segments")]


def test_forks_and_their_origin_share_the_work_even_across_a_rewind_and_restarts(model, tmp_path, embedded):
    settings = {"store": str(tmp_path / "s.db"), **MEANING}
    with serve(model, **settings) as server:
        tell(server, "origin")
        server.ok("/sessions/origin/fork", session_id="one")
        expected = ask(server, "one")
        server.delete("/sessions/one")
    with serve(model, **settings) as server:
        server.ok("/sessions/origin/fork", session_id="two")
        assert ask(server, "two") == ask(server, "origin") == expected != []
    with serve(model, **settings) as server:
        server.ok("/sessions/origin/rewind", messages=len(CHAT))
    with serve(model, **settings) as server:
        assert ask(server, "origin") == expected
    assert embedded == NOTES


def test_the_librarys_forks_share_it_too(model, embedded):
    with kvkeep.load(str(model.folder), threads=1, policy=POLICY, **MEANING) as runtime:
        (session := runtime.session()).generate(" ".join(NOTES), max_tokens=0)
        assert session.fork().search("topic3") == session.fork().search("topic3")
    assert embedded == NOTES


def test_a_regenerate_a_clock_and_searches_by_an_older_id_embed_nothing_again(model, embedded):
    with serve(model, **MEANING) as server:
        first = complete(server, [{"role": "system", "content": "It is 9:59."}, *CHAT, QUESTION])
        later = [*CHAT, QUESTION, first["choices"][0]["message"], {"role": "user", "content": "And topic4?"}]
        for clock in ("It is 9:59.", "It is 9:59.", "It is 10:00."):
            complete(server, [{"role": "system", "content": clock}, *later])
        for _ in range(2):
            assert server.ok(f"/sessions/{first['session_id']}/search", query="topic3")["passages"]
    assert embedded == NOTES


def test_what_a_search_by_an_older_id_embeds_is_kept_until_its_chat_is_deleted(model, embedded):
    with serve(model, **MEANING) as server:
        first = complete(server, [*CHAT, QUESTION], policy="sink:window=240")
        later = [*CHAT, QUESTION, first["choices"][0]["message"], {"role": "user", "content": "And topic4?"}]
        last = complete(server, later, policy="sink:window=240")
        for _ in range(2):
            assert server.ok(f"/sessions/{first['session_id']}/search", query="topic3")["passages"]
        assert embedded == NOTES and len(spare_indexes(server)) == 1
        server.delete(f"/sessions/{last['session_id']}")
        assert spare_indexes(server) == []


def test_the_retry_of_a_failed_first_turn_takes_over_its_index(model, embedded, monkeypatch):
    async def failing(*_):
        raise kvkeep.InputError("it failed", "messages")

    with serve(model, **MEANING) as server:
        with monkeypatch.context() as patch:
            patch.setattr(Replies, "_first_choice", failing)
            body = {"messages": [*CHAT, QUESTION], "policy": POLICY}
            assert server.post("/v1/chat/completions", json=body).status_code == 400
        [spare] = spare_indexes(server)
        assert server.metric("cache_allocated_bytes") == spare.nbytes
        assert complete(server, [*CHAT, QUESTION])["cache"]["recalled"]
        assert embedded == NOTES and spare_indexes(server) == []


def test_a_request_without_a_session_lends_only_its_start_and_changes_no_result(model, embedded, monkeypatch):
    def cache(server, messages):
        reply = server.ok("/generate", messages=[*messages, QUESTION], policy=POLICY, max_tokens=1)["cache"]
        return reply["recalled"], reply.get("warnings")

    with serve(model, **MEANING) as server:
        assert cache(server, CHAT) == cache(server, CHAT) and embedded == NOTES
        # Were the later notes lent too, the time taken would tell a stranger that someone has sent them.
        cache(server, [*CHAT[:10], *CHAT[12:]])
        assert embedded[len(NOTES) :] == NOTES[12:]
    monkeypatch.setattr(meaning, "BACKLOG", 20)
    with serve(model, **MEANING) as server:
        first = cache(server, CHAT)
        assert cache(server, CHAT) == first and "only by their words" in first[1][0]


def test_nothing_is_lent_to_another_key(model, embedded):
    with serve(model, api_key=["first-key", "second-key"], **MEANING) as server:
        for key in ("first-key", "second-key"):
            body = {"messages": [*CHAT, QUESTION], "policy": POLICY, "max_tokens": 1}
            assert server.post("/generate", json=body, headers={"Authorization": f"Bearer {key}"}).status_code == 200
    assert embedded == 2 * NOTES


def test_a_new_chat_that_does_not_search_keeps_none_of_its_lenders_other_text(model):
    with serve(model) as server:
        complete(server, [*CHAT, QUESTION])
        complete(server, [*CHAT[:2], {"role": "user", "content": "Hi"}])
        assert sorted(len(each.session.index) for each in server.service.memory.named.values()) == [3, len(NOTES)]
