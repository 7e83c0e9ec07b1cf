"""Recall in mid-reply. A scripted model writes the replies, and the cache shows what it could see meanwhile."""

import random

import pytest

from kvkeep.chat.history import History, fingerprints
from kvkeep.chat.messages import Message
from kvkeep.engine.engine import Engine
from kvkeep.engine.plan import Generation, plan_catching_up
from kvkeep.engine.turn import Turn
from kvkeep.session.live import LiveSession
from kvkeep.session.reply import ReplyStream
from kvkeep.session.reply_plan import plan_reply
from kvkeep.session.requests import Generate, NewMessages
from kvkeep.session.saving.checks import check_state
from kvkeep.session.toolkit import Toolkit
from kvkeep.session.trimmed import put_back_trimmed
from scripted import writing
from serving import serve
from tiny import POLICIES, tiny_chat

SINK, AUTO = "sink:window=360,recall=150", "auto:budget=400,recall=150"
WORDS = ["river", "stone", "walks", "green", "under", "house", "quiet", "winter", "lamp", "over", "pale", "sings"]


def prose(sentences, seed):
    chance = random.Random(seed)
    return " ".join(f"{' '.join(chance.choices(WORDS, k=7)).capitalize()}." for _ in range(sentences))


PASSAGE = f"Zebras graze here. {prose(12, 0)}"
CODE = "def parse_rate(row):\n    rate = row[0]\n    return rate * 2"
ASK_FOR_IT = 'Quote the text from "Zebras graze here".'


def turn(model, session, request, reply="", speculate=False, watch=None):
    plan = plan_reply(Toolkit(model, POLICIES), session.state, request, session.snapshots).with_recall(session.index)
    stream = ReplyStream(plan, lambda _: watch and watch(stream.turn))
    session.lend_to(stream.turn)
    with writing(model, reply):
        Engine(model, speculate).run([stream.turn])
    session.take_back(stream.turn, stream.state_after())
    return stream.turn


def asked(model, policy, text, question, reply, may_recall=True, max_tokens=None, **options):
    """Return a session and its last turn, which wrote `reply` after the text had been evicted."""
    session, policies = LiveSession(), [POLICIES.parse(policy)]
    told = [Message("user", f"{prose(3, 1)}\n\n{text}\n\n{prose(25, 2)}")]
    turn(model, session, Generate(NewMessages(told), Generation(1), policies, keep_question=False), "O")
    generation = Generation(len(reply) + 1 if max_tokens is None else max_tokens, logprobs=True, top_logprobs=3)
    request = Generate(NewMessages([Message("user", question)]), generation, policies, may_recall=may_recall)
    return session, turn(model, session, request, reply, **options)


def in_cache(running):
    reader = running.reader
    return running.model.tokenizer.decode(reader.order.tokens(reader.cache.contents().read_indices, running.log))


@pytest.mark.parametrize("text", [PASSAGE, PASSAGE.replace(" house", "\nhouse")], ids=["as it is", "lines joined"])
def test_the_cache_always_has_what_a_quotation_needs_next(text):
    seen = []
    _, last = asked(tiny_chat(), SINK, text, ASK_FOR_IT, PASSAGE, watch=lambda running: seen.append(in_cache(running)))
    assert last.text == PASSAGE and len(last.reply_recalls) >= 3
    assert all(text[at - 8 : at + 1] in seen[at] for at in range(8, len(text)))
    assert all(ASK_FOR_IT in held for held in seen)
    assert max(token.entries for token in last.tokens) <= last.plan.policy.limit


@pytest.mark.parametrize(("family", "policy"), [("llama", SINK), ("llama", AUTO), ("qwen3_5", SINK)])
def test_drafts_change_nothing_and_a_replay_is_exact(family, policy):
    model = tiny_chat(family)
    (session, plain), (_, drafted) = (
        asked(model, policy, PASSAGE, ASK_FOR_IT, PASSAGE, speculate=each) for each in (False, True)
    )
    assert plain.reply_recalls and drafted.drafts_kept and drafted.log == plain.log
    assert [token.top for token in drafted.tokens] == [token.top for token in plain.tokens]
    check_state(session.state, model.shape)
    Engine(model).run([replay := Turn(model, plan_catching_up(session.state.log))])
    assert (replay.reader.hidden == session.cache.loaded.hidden).all()


def test_the_memory_that_a_turn_reserves_covers_its_recalls():
    model, session, policy = tiny_chat(), LiveSession(), [POLICIES.parse("fade:budget=500,recall=150")]
    turn(model, session, Generate(f"{PASSAGE} {prose(3, 1)}", policies=policy, skim=20))
    sizes = []

    def watch(running):
        sizes.append((running.peak_bytes() if not sizes else sizes[0][0], running.reader.cache.entries))

    request = Generate("\nZebras graze here.", Generation(120), policy)
    assert turn(model, session, request, PASSAGE[18:], watch=watch).reply_recalls
    assert session.cache.nbytes <= sizes[0][0]


@pytest.mark.parametrize(
    ("text", "question", "reply"),
    [
        (
            "The locker's code is 48213, says Tom.",
            "What is the locker's code?",
            "The locker's code is 48213, says Tom.",
        ),
        (f"{CODE}\nand so on.", "Show me parse_rate.", CODE),
        (PASSAGE, "Write a story.", "Once upon a time there lived a king, who had no wish to be copied by anyone."),
    ],
    ids=["a copied answer", "a whole function", "free prose"],
)
def test_a_reply_that_needs_nothing_recalls_nothing(text, question, reply):
    assert not asked(tiny_chat(), SINK, f"{text} {prose(2, 3)}", question, reply)[1].reply_recalls


def test_a_request_that_may_not_recall_does_not_in_its_reply():
    assert not asked(tiny_chat(), SINK, PASSAGE, ASK_FOR_IT, PASSAGE, may_recall=False)[1].recalls


def test_a_name_in_the_reply_brings_back_what_the_question_asks_about_it():
    model, fact = tiny_chat(), "Ottoline moved to Quito."
    text = f"{fact} {prose(2, 4)} Ottoline sells hats. {prose(2, 5)} The famous painter moved house."
    reply = "The painter is Ottoline, and she went to"
    _, last = asked(model, SINK, text, "Where has the famous painter moved?", reply)
    (recall,) = last.reply_recalls
    assert [model.tokenizer.decode(last.log.tokens[slice(*span)]).strip() for span in recall.spans] == [fact]
    assert recall.at == len(last.plan.log.tokens) + reply.index(",")


@pytest.mark.parametrize(
    ("text", "question", "reply"),
    [
        (PASSAGE, ASK_FOR_IT, PASSAGE),
        (
            f"Ottoline moved to Quito. {prose(2, 4)} The famous painter moved house.",
            "Where has the famous painter moved?",
            "The painter is Ottoline, and she went to",
        ),
    ],
    ids=["a copy", "a name"],
)
def test_a_reply_that_is_asked_for_in_a_later_turn_recalls_the_same(text, question, reply):
    model = tiny_chat()
    _, at_once = asked(model, SINK, text, question, reply)
    session, _ = asked(model, SINK, text, question, reply, max_tokens=0)
    later = turn(model, session, Generate(generation=Generation(len(reply) + 1)), reply)
    assert at_once.reply_recalls and later.reply_recalls == at_once.reply_recalls


@pytest.mark.parametrize("is_named", [True, False])
def test_only_a_named_chat_recalls_what_its_client_has_trimmed(is_named):
    model, session, policies = tiny_chat(), LiveSession(), [POLICIES.parse(SINK)]

    def history(messages):
        return History(messages, fingerprints(messages), is_named=is_named)

    old = [Message("user", PASSAGE), Message("assistant", "O")]
    kept = [
        Message("user", prose(25, 2)),
        Message("assistant", "K"),
        Message("user", "More."),
        Message("assistant", "!"),
    ]
    turn(model, session, Generate(history([*old, *kept[:-1]]), Generation(1), policies, skim=0), "!")
    whole = put_back_trimmed(session.state, history([*kept, Message("user", "Go on.")]))
    last = turn(model, session, Generate(whole, Generation(99), policies), PASSAGE)
    assert session.state.trimmed and bool(last.reply_recalls) == is_named


def test_the_client_gets_only_the_reply_and_a_list_of_the_recalls():
    with serve(model := tiny_chat()) as client:
        client.generate(f"{PASSAGE}\n\n{prose(25, 2)}", session_id="s", policy=SINK, max_tokens=0)
        with writing(model, PASSAGE[18:]):
            reply = client.generate("\nZebras graze here.", session_id="s", max_tokens=300)
        counted = client.get("/metrics").text
    cache, recalls = reply["cache"], reply["cache"]["recalled_in_reply"]
    assert reply["text"] == PASSAGE[18:318] and reply["usage"]["completion_tokens"] == 300
    assert all(cache["position"] - 300 < recall["at"] < cache["position"] for recall in recalls)
    assert cache["recalled"] == [[0, recalls[-1]["spans"][0][1]]]
    assert f'kvkeep_reply_recalls_total{{policy="sink"}} {len(recalls)}.0' in counted


def test_a_copy_ends_with_its_message_and_a_model_that_runs_on_meets_an_end_token():
    model, session, policies = tiny_chat(), LiveSession(), [POLICIES.parse(SINK)]
    told = [Message("user", PASSAGE), Message("assistant", prose(3, 6)), Message("user", prose(25, 2))]
    turn(model, session, Generate(NewMessages(told), Generation(1), policies, keep_question=False), "O")
    request = Generate(NewMessages([Message("user", ASK_FOR_IT)]), Generation(999), policies)
    recalls = turn(model, session, request, f"{PASSAGE} That was all that there is of it.").reply_recalls
    assert max(stop for recall in recalls for _, stop in recall.spans) == session.state.transcript.places[0].end
    for recall in recalls:
        text = model.tokenizer.decode(session.state.log.tokens[slice(*recall.spans[0])])
        parts = "".join(model.tokenizer.pieces(recall.tokens)).split("<|im_end|>")
        assert len(parts) == 3 and not parts[0] and parts[1].endswith(text)
