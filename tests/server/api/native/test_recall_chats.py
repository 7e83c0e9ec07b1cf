"""Recall in chats: messages and speakers, search, the stored index, and recall by meaning."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import kvkeep
from kvkeep.errors import ModelError
from kvkeep.recall import meaning
from kvkeep.recall.meaning import Embedder
from kvkeep.recall.segment import Segment
from serving import serve, wait_until
from tiny import embedding_checkpoint

POLICY = "sink:window=240,recall=120"
FILLER = [(role, f"Filler number {at} about rivers.") for at in range(6) for role in ("user", "assistant")]
LIFE = [
    ("user", "Hi, I'm Noor."),
    ("assistant", "Hello! What is your dog's name?"),
    ("user", "My dog's name is Biscuit."),
    ("assistant", "So the locker code is 1111?"),
    ("user", "The locker code is 4821."),
    ("assistant", "Got it. The locker code is 4821."),
    ("user", "Thanks, that is great. Good night!"),
    ("assistant", "Where did you go on holiday?"),
    ("user", "Lisbon."),
    ("assistant", "Fine."),
]
MEANING = {"recall_by": "meaning", "embedding_model": embedding_checkpoint()}


def tell(server, name, said=LIFE):
    messages = [dict(zip(("role", "content", "name"), each, strict=False)) for each in (*said, *FILLER)]
    server.ok(
        "/generate", session_id=name, messages=messages, policy=POLICY, max_tokens=0, continue_final_message=False
    )


def ask(server, name, question):
    """The reply, and the text that the model read again."""
    reply = server.ok(
        "/generate", session_id=name, messages=[{"role": "user", "content": question}], max_tokens=1, seed=0
    )
    resident = next(each for key, each in server.service.memory.named.items() if key.session_id == name)
    tokens = resident.session.state.log.events[-1].tokens if reply["cache"]["recalled"] else []
    return reply, server.service.model.tokenizer.decode(tokens)


def search(server, name, query):
    return server.ok(f"/sessions/{name}/search", query=query)


@pytest.mark.parametrize(
    ("question", "best"),
    [
        ("What's my name?", "Hi, I'm Noor."),
        ("What's my dog's name?", "My dog's name is Biscuit."),
        ("What is the locker code?", "The locker code is 4821."),
    ],
)
def test_the_users_own_statement_comes_first_and_keeps_its_speaker(server, question, best):
    tell(server, name := f"own{len(question)}")
    found = search(server, name, question)
    assert (found["verdict"], found["passages"][0]["text"], found["passages"][0]["speaker"]) == (
        "good_match",
        best,
        "User",
    )
    assert f"User: {best}\n" in ask(server, name, question)[1]


def test_an_answer_gets_credit_from_the_message_that_asked_for_it(server):
    tell(server, "neighbour")
    assert (
        "Assistant: Where did you go on holiday?\nUser: Lisbon.\n"
        in ask(server, "neighbour", "Where was my holiday?")[1]
    )


def test_a_named_speaker_is_preferred_and_labelled_once(server):
    said = [("user", "I paint horses.", "Ada"), ("assistant", "I paint boats.", "Bo")]
    said += [("user", "Hm.", "Ada"), ("assistant", "Hm.", "Bo")]
    tell(server, "named", said)
    assert [
        search(server, "named", f"What does {name} paint?")["passages"][0]["speaker"] for name in ("Ada", "Bo")
    ] == ["Ada", "Bo"]
    assert "Context:Ada: I paint horses.\n" in ask(server, "named", "What does Ada paint?")[1]


def test_a_correction_wins(server):
    tell(server, "corrected", [*LIFE, ("user", "Actually the locker code changed to 9035."), ("assistant", "Fine.")])
    assert "9035" in search(server, "corrected", "What is the locker code?")["passages"][0]["text"]
    text = ask(server, "corrected", "What is the locker code?")[1]
    assert text.index("4821") < text.index("9035")


@pytest.mark.parametrize("settings", [{}, MEANING])
def test_small_talk_recalls_nothing_although_the_chat_has_the_same(model, settings):
    with serve(model, **settings) as server:
        tell(server, "s")
        for text in ("Thanks, that is great.", "Good night!", "How are you?"):
            assert search(server, "s", text)["verdict"] == "small_talk" and ask(server, "s", text)[1] == ""


def test_search_agrees_with_recall_and_changes_nothing(server, model):
    tell(server, "looked")
    before = server.get("/sessions/looked/export").content[:-4].split(b"\n", 3)[1::2]
    passages = search(server, "looked", "What's my name?")["passages"]
    assert server.get("/sessions/looked/export").content[:-4].split(b"\n", 3)[1::2] == before
    eligible = [[each["start"], each["end"]] for each in passages if each["eligible"] and each["state"] == "evicted"]
    recalled = ask(server, "looked", "What's my name?")[0]["cache"]["recalled"]
    assert eligible[0] in recalled and all(span in eligible for span in recalled)
    assert search(server, "looked", "photosynthesis") == {"verdict": "no_good_match", "passages": []}
    statuses = [
        server.post(f"/sessions/{name}/search", json={"query": text}).status_code
        for name, text in (("no", "a"), ("looked", ""))
    ]
    assert statuses == [404, 422]
    with kvkeep.load(str(model.folder), threads=1) as runtime:
        (session := runtime.session()).generate("The key is red. Rain fell.", max_tokens=0)
        assert [(each.text, each.state) for each in session.search("key").passages] == [("The key is red.", "kept")]


def test_vectors_are_those_of_transformers():
    embedder, folder = Embedder(embedding_checkpoint()), embedding_checkpoint()
    tokens = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")(
        "query: hello", return_tensors="pt"
    )
    expected = transformers.BertModel.from_pretrained(folder)(tokens["input_ids"]).last_hidden_state[0].mean(0)
    [(vector, scale)] = embedder.embed("query", ["hello"])
    assert np.allclose(vector * scale, torch.nn.functional.normalize(expected, dim=0).detach(), atol=0.01)


def by_topic(_, kind, texts):
    """In place of a real model: texts about pets are alike, and so are all the others."""
    are_pets = ["dog" in text or "pet" in text for text in texts]
    return [(np.array([100, 100 * each, 100 * (not each)], np.int8), 1 / (100 * 2**0.5)) for each in are_pets]


def test_meaning_finds_what_shares_no_word_and_a_replay_needs_no_embedder(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Embedder, "embed", by_topic)
    with serve(model, store=str(tmp_path / "s.db"), **MEANING) as server:
        tell(server, "s")
        assert "Biscuit" in ask(server, "s", "Which pet do I own?")[1]
        server.ok("/sessions/s/fork", session_id="copy")
        expected = server.generate("", session_id="copy")["logprobs"]
    shutil.rmtree(tmp_path / "s.db-parts")
    with serve(model, store=str(tmp_path / "s.db")) as server:
        assert server.generate("", session_id="s")["logprobs"] == expected


def test_nothing_is_indexed_or_embedded_again_after_a_fork_a_restart_or_an_edit(model, tmp_path, monkeypatch):
    monkeypatch.setattr("kvkeep.recall.segment.MOST_PASSAGES", 5)
    with serve(model, store=str(tmp_path / "s.db"), **MEANING) as server:
        tell(server, "s")
        found = search(server, "s", "my dog")
        different_texts = {text for _, text in LIFE + FILLER}
        assert server.metric("embedded_passages_total") == len(different_texts) and found["passages"][0]["meaning"]
        assert 0 < server.metric("cache_index_bytes") < server.metric("cache_allocated_bytes")
        history = [{"role": role, "content": text} for role, text in (*LIFE, *FILLER, ("user", "My dog?"))]
        counts = []
        for system in ("One.", "Another."):
            server.ok(
                "/v1/chat/completions",
                messages=[{"role": "system", "content": system}, *history],
                policy=POLICY,
                max_tokens=1,
            )
            counts.append(server.metric("embedded_passages_total"))
        assert counts[1] - counts[0] == 1
    cut, of = [], Segment.of.__func__
    monkeypatch.setattr(Segment, "of", classmethod(lambda *given: cut.extend(given[1]) or of(*given)))
    with serve(model, store=str(tmp_path / "s.db"), **MEANING) as server:
        server.ok("/sessions/s/fork", session_id="copy")
        assert search(server, "s", "my dog") == search(server, "copy", "my dog") == found
        assert server.metric("embedded_passages_total") == 0 and len(cut) <= 4
    for part in tmp_path.glob("s.db-parts/*/recall-1"):
        part.write_bytes(part.read_bytes()[:-9])
    with serve(model, store=str(tmp_path / "s.db"), **MEANING) as server:
        assert search(server, "s", "my dog") == found


def test_past_the_backlog_the_oldest_go_by_words_and_the_reply_says_so(model, monkeypatch):
    monkeypatch.setattr(meaning, "BACKLOG", 15)
    with serve(model, **MEANING) as server:
        tell(server, "s")
        reply, text = ask(server, "s", "What's my name?")
        assert "Noor" in text and "only by their words" in reply["cache"]["warnings"][0]
        assert "warnings" not in ask(server, "s", "What's my name?")[0]["cache"]


def test_sessions_that_are_embedding_hold_up_no_other(model, monkeypatch):
    waiting, release, embed = [], threading.Event(), Embedder.embed

    def slowly(self, kind, texts):
        if "Stuck." in texts:
            waiting.append(texts)
            release.wait(60)
        return embed(self, kind, texts)

    monkeypatch.setattr(Embedder, "embed", slowly)
    with serve(model, **MEANING) as server, ThreadPoolExecutor(9) as pool:
        for at in range(9):
            tell(server, f"slow{at}", [("user", "Stuck."), ("assistant", "Yes.")])
        stuck = [pool.submit(ask, server, f"slow{at}", "my dog") for at in range(9)]
        wait_until(lambda: len(waiting) == 9)
        tell(server, "quick")
        assert "Noor" in ask(server, "quick", "What's my name?")[1] and not any(each.done() for each in stuck)
        release.set()


def test_without_its_embedding_model_the_start_fails_and_says_what_to_do(model, tmp_path):
    with pytest.raises(ModelError, match=r"embedding model.*--recall-by words"):
        kvkeep.load(str(model.folder), recall_by="meaning", embedding_model=tmp_path)


def test_indexes_are_shed_at_the_cap_and_come_back(model):
    said = [("user", f"Note {at} is about topic{at} and nothing more.") for at in range(150)]
    with serve(model) as server:
        tell(server, "s", LIFE + said)
        expected = ask(server, "s", "What is my dog's name?")[1]
        index, whole = server.metric("cache_index_bytes"), server.metric("cache_allocated_bytes")
    assert "Biscuit" in expected and index
    # A search makes an index and takes no turn, so nothing has reserved its memory.
    with serve(model, cache_memory=int(whole)) as server:
        names = [f"s{at}" for at in range(int(whole // index) + 2)]
        tell(server, "origin", LIFE + said)
        for name in names:
            server.ok("/sessions/origin/fork", session_id=name)
            assert server.ok(f"/sessions/{name}/search", query="dog's name")["passages"]
        wait_until(lambda: server.metric("cache_allocated_bytes") <= whole, 5)
        assert 0 < server.metric("cache_index_bytes") < len(names) * index
        assert ask(server, names[0], "What is my dog's name?")[1] == expected
