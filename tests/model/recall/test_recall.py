"""Recall's index, its choice of spans, and what a session does with them."""

import random
from array import array

import pytest

from kvkeep.chat.messages import Message
from kvkeep.chat.transcript import Place
from kvkeep.engine.log import Log, Recall
from kvkeep.recall import passages, segment
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.recall.recaller import Query, Recaller
from kvkeep.session.recall import held_after
from kvkeep.session.reply_plan import plan_reply
from kvkeep.session.requests import Generate
from kvkeep.session.toolkit import Toolkit
from kvkeep.text.vocabulary import Vocabulary
from serving import serve
from tiny import POLICIES, Session, random_tokens, run, tiny

POLICY = "sink:window=200,recall=100"
FACT = "The locker code is 48213."
CODE = "def parseRate(row):\n    a = row[0]. real\n\n    return a * 2"


def filler(count, seed=0):
    chance = random.Random(seed)
    words = ["river", "stone", "walks", "green", "under", "house", "quiet", "winter"]
    return "".join(f" {' '.join(chance.choices(words, k=6)).capitalize()}." for _ in range(count))


def recalled(text, question, policy=POLICY):
    """What is recalled from a log that has the text, and then enough to push it out of the window."""
    model = tiny()
    session = run(model, model.tokenizer.encode(f"{filler(20)} {text}\n\n{filler(20, 1)}"), policy).session
    plan = plan_reply(Toolkit(model, POLICIES), session.state, Generate(question), []).with_recall(session.index).turn
    recall = plan.recall
    if recall is None:
        return []
    assert len(recall.tokens) <= plan.policy.recall_tokens
    return [model.tokenizer.decode(session.log.tokens[start:stop]) for start, stop in recall.spans]


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        (FACT, "What is the locker code?"),
        (FACT, "LOCKERS' CODES"),
        ("I live in Lisbon.", "Where do I live? Answer briefly."),
        ("My dog is called Rex.", "I forgot, what's my dog's name? I need it for a form."),
        ("Mrs. Ito pays 3.5 euros at the café.", "cafe"),
        ("I bought a bicycle. It is orange.", "What colour is my bicycle?"),
        ("我的储物柜密码是48213。", "储物柜密码是多少"),
        ("ロッカーの番号は48213です。", "ロッカーの番号は何ですか"),
        ("รหัสตู้คือ48213", "รหัสตู้อะไร"),
        ("사물함 비밀번호는 48213이다.", "비밀번호가 뭐야"),
        ("मेरा ताला नीला है।", "ताला"),
        ("Код шкафчика 48213.", "какой код"),
        ("I am allergic to walnuts.", "Do I have any allergies?"),
        ("我有一只猫叫小白。", "我的猫呢"),
        ("钥匙在抽屉里。", "钥匙"),
        ("Моя кошка Мурка.", "кошку"),
        ("Der Autoschlüssel liegt im Flur.", "Schlüssel"),
        ("Der Schlüssel liegt im Flur.", "Autoschlüssel"),
        ("המפתח במגירה.", "מפתח"),
        ("المفتاح في الدرج.", "مفتاح"),
        ("Asun Tampereella.", "Tampere"),
    ],
)
def test_a_fact_is_found_whole(fact, question):
    (text,) = recalled(fact, question)
    assert fact in text and "\ufffd" not in text


@pytest.mark.parametrize("question", ["parseRate", "parse_rate", "How is the rate parsed?"])
def test_a_function_with_a_blank_line_is_found_whole(question):
    assert recalled(f"Here it is\n{CODE}\n\nThat is all.", question) == [f"Here it is\n{CODE}"]


@pytest.mark.parametrize("question", ["Explain photosynthesis.", "What is it?", "?!", "river of France, Spain or Peru"])
def test_no_good_match_recalls_nothing(question):
    assert recalled(FACT, question) == []


@pytest.mark.parametrize(
    "question",
    ['"locker" NOT code', "terms:locker AND (code", "NEAR(locker code*", "^locker -code \0 \"'", "locker code \u0301"],
)
def test_a_question_is_never_query_syntax(question):
    assert [text.strip() for text in recalled(FACT, question)] == [FACT]


def test_a_correction_comes_last_and_wins_where_only_one_fits():
    text = f"{FACT}{filler(5)} The locker code is now 777."
    assert [each.strip() for each in recalled(text, "locker code")] == [FACT, "The locker code is now 777."]
    assert recalled(text, "locker code", "sink:window=200,recall=36") == ["The locker code is now 777."]


def test_an_answer_ranks_above_an_earlier_question():
    text = f"{FACT}{filler(5)} What is the locker code?"
    assert recalled(text, "What is the locker code?", "sink:window=200,recall=36") == [FACT]


@pytest.mark.parametrize(
    ("message", "allowance", "read"),
    [
        ("Locker code?", 100, f"Context:{FACT}\n\nQuestion: "),
        ("Locker code?", 60, f"{FACT}\n\n"),
        ("Locker code.", 100, f"{FACT}\n\n"),
    ],
)
def test_only_a_chats_question_is_framed_and_only_if_there_is_room(message, allowance, read):
    tokenizer, recaller = tiny().tokenizer, Recaller(Vocabulary(tiny().tokenizer))
    corpus = Corpus(array("I", tokenizer.encode(f"{filler(20)} {FACT}\n\n{filler(20, 1)}")))
    end, found = len(corpus.tokens), recaller.look_up(Index(), corpus, message)
    _, tokens = recaller.choose(found, corpus, Query(message, end), (), allowance, lambda _: [(end - 100, end)])
    assert tokenizer.decode(tokens) == read


def test_a_passage_longer_than_the_allowance_is_trimmed_to_the_match():
    (text,) = recalled(f"So {'long ' * 20}the locker code is 48213 {'and on ' * 12}.", "locker code")
    assert "locker code is 48213" in text


@pytest.mark.slow
@pytest.mark.parametrize("with_messages", [False, True])
def test_an_index_that_follows_a_changing_stream_equals_a_new_one(monkeypatch, with_messages):
    monkeypatch.setattr(segment, "FEWEST_PASSAGES", 4)
    monkeypatch.setattr(segment, "MOST_PASSAGES", 12)
    tokenizer, chance = tiny().tokenizer, random.Random(0)
    vocabulary, tokens, index, places = Vocabulary(tokenizer), array("I"), Index(), []
    parts = [
        FACT,
        "\n\n",
        "<|im_end|>\n<|im_start|>user\n",
        "密码。",
        "word " * 70,
        "x" * 300,
        filler(3),
        "Mr",
        ". ",
        CODE,
        "\nAda: Hello. Well?\nBo: Yes.",
        "\n\n## Towns\nname,river\nGraz,Mur\n",
        '{"a": "b\\nAda: c"}, ',
    ]
    for _ in range(250):
        if chance.random() < 0.15:  # an edit, which moves all that follows it
            at, added = chance.randint(0, len(tokens)), array("I", tokenizer.encode(chance.choice(parts[3:])))
            at = next((place.content_start for place in places if place.start <= at < place.content_start), at)
            tokens = tokens[:at] + added + tokens[at:]
            places = [
                place.shifted(len(added))
                if place.start > at
                else place._replace(end=place.end + len(added) * (at <= place.end))
                for place in places
            ]
        is_cut = chance.random() < 0.1 or len(tokens) > 4000
        tokens = tokens[: max(0, len(tokens) - chance.randrange(900))] if is_cut else tokens[:]
        places = [
            place._replace(end=min(place.end, len(tokens))) for place in places if place.content_start <= len(tokens)
        ]
        if with_messages and chance.random() < 0.3:
            tokens.extend(tokenizer.encode("<|im_start|>user\n"))
            places.append(Place(len(tokens) - 6, len(tokens), len(tokens)))
        tokens.extend(tokenizer.encode(chance.choice(parts)) if chance.random() < 0.9 else random_tokens(9))
        places[-1:] = [place._replace(end=len(tokens)) for place in places[-1:]]
        source = Corpus(tokens, [Message("user", "")] * len(places), places)
        index, fresh = (each.following(vocabulary, source) for each in (index, Index()))
        assert [chunk.encode("") for chunk in index.segments] == [chunk.encode("") for chunk in fresh.segments]
        assert all(min(tokens[slice(*index.span(at))]) > 2 for at in range(len(index)))
    assert len(index.segments) > 2


@pytest.mark.parametrize("role", ["", "user"])
def test_a_change_at_the_start_of_a_long_text_leaves_its_later_segments_in_use(monkeypatch, role):
    monkeypatch.setattr(segment, "FEWEST_PASSAGES", 16)
    tokenizer, vocabulary, lines = tiny().tokenizer, Vocabulary(tiny().tokenizer), [filler(2, at) for at in range(200)]

    def corpus(clock, name="Ada"):
        tokens, places = array("I"), []
        for line in (clock, *lines):
            places.append(Place(len(tokens), len(tokens), len(tokens) + len(line)))
            tokens.extend(tokenizer.encode(line))
        messages = [Message(role, "", name if at == 100 else "") for at in range(len(places))]
        return Corpus(tokens, messages, places) if role else Corpus(tokens)

    index = Index().following(vocabulary, corpus("It is 9:59."))
    for changed in (corpus("It is 10:00. Be brief."), corpus("It is 10:00.", "Bo")):
        later, fresh = (each.following(vocabulary, changed) for each in (index, Index()))
        assert [each.encode("") for each in later.segments] == [each.encode("") for each in fresh.segments]
    later = index.following(vocabulary, corpus("It is 10:00. Be brief."))
    made_again = [at for at, each in enumerate(later.segments) if each not in index.segments]
    assert len(made_again) < len(later.segments) and all(
        later.starts[at] < 1100 or later.starts[at + 1] > later.starts[-1] - 1500 for at in made_again
    )


def test_a_long_text_is_cut_in_the_same_way_whatever_the_pieces(monkeypatch):
    tokenizer = tiny().tokenizer
    source = Corpus(array("I", tokenizer.encode(f"{filler(30)}\n{CODE}\n密码。" * 8)))
    whole = list(passages.cut(Vocabulary(tokenizer), source, 0))
    monkeypatch.setattr(passages, "PIECE_TOKENS", 2000)
    assert list(passages.cut(Vocabulary(tokenizer), source, 0)) == whole


def test_a_rare_word_is_found_behind_any_number_of_common_ones():
    assert recalled(f"The river locker is 7.{filler(50)}", "river locker") == ["The river locker is 7."]


@pytest.mark.parametrize("spec", ["window:window=24", "sink:first=3,window=24", "block:start=2,size=3,window=24"])
def test_what_will_be_held_is_foreseen_exactly(spec):
    model, session, chance = tiny(), Session(), random.Random(0)
    policy = POLICIES.parse(spec).resolve(512)
    run(model, random_tokens(8), policy, session)
    for _ in range(40):
        prompt, extra = random_tokens(chance.randint(1, 12)), chance.choice([0, 0, 5, 12])
        foreseen = held_after(
            Log(session.log.tokens + array("I", prompt), session.log.events), session.figures, (), extra
        )
        recall = Recall(len(session.log.tokens), (), tuple(random_tokens(extra))) if extra else None
        run(model, prompt, policy, session, recall=recall, max_tokens=chance.randint(0, 1))
        assert foreseen == session.figures.kept


@pytest.mark.parametrize("policy", [POLICY, "h2o:budget=260,window=200,recall=100"])
def test_generate_recalls_within_the_budget_and_replays_from_the_store(model, tmp_path, policy):
    def ask(server, session_id="s"):
        return server.generate(" What is the locker code?", session_id=session_id)

    store, text = str(tmp_path / "store.db"), f"{filler(10)} {FACT}{filler(20)}"
    with serve(model, store=store) as server:
        read = server.generate(text, session_id="s", policy=policy, max_tokens=0)
        reply = ask(server)
        span = [text.index(FACT), text.index(FACT) + len(FACT)]
        assert (read["cache"]["recalled"], reply["cache"]["recalled"]) == ([], [span])
        assert reply["cache"]["entries"] <= (204 if policy == POLICY else 260)
        assert reply["cache"]["position"] == len(text) + reply["usage"]["total_tokens"] == len(text) + 25 + 8
        assert server.generate(f" Well.{filler(20, 2)}", session_id="s")["cache"]["recalled"] == []
        server.ok("/sessions/s/fork", session_id="copy")
        later = ask(server, "copy")
        # The fact was read twice, and is still in the index once. The other span is the first question.
        assert later["cache"]["recalled"][0] == span and all(a >= len(text) for a, _ in later["cache"]["recalled"][1:])
    with serve(model, store=store) as server:
        again = ask(server)
    assert (again["logprobs"], again["cache"]) == (later["logprobs"], later["cache"])


def test_recalled_text_is_read_before_the_prompt(server):
    text = f"{filler(10)} {FACT}{filler(20)}"
    server.generate(text, session_id="before", policy=POLICY, max_tokens=0)
    reply = server.generate("locker code", session_id="before")
    framed = f"{FACT}\n\n"
    assert reply["logprobs"] == server.generate(f"{text}{framed}locker code", policy="sink:window=200")["logprobs"]


def test_nothing_is_recalled_while_it_is_held_or_for_an_empty_prompt(server):
    server.generate(FACT, session_id="held", policy=POLICY, max_tokens=0)
    for prompt in (" locker code", filler(20), ""):
        assert server.generate(prompt, session_id="held")["cache"]["recalled"] == []
    assert server.post("/generate", json={"prompt": [-1], "session_id": "held"}).status_code == 400


def test_a_long_message_recalls_before_its_last_line(server):
    content = f"{filler(5)} {FACT}{filler(20)}\nWhat is the locker code?"
    reply = server.ok("/generate", messages=[{"role": "user", "content": content}], policy=POLICY, max_tokens=0)
    start = len("_user\n") + content.index(FACT)
    assert reply["cache"]["recalled"] == [[start, start + len(FACT)]]


def test_names_lead_from_the_best_match_to_the_passages_of_further_steps():
    steps = ["The parrot belongs to Ottoline.", "Ottoline married Zbigniew.", "We saw Zbigniew in Quito."]
    text = "".join(f"{step}{filler(3, seed)} " for seed, step in enumerate([*steps, "Ada sells hats."]))
    found = recalled(text, "Who keeps the parrot?", "sink:window=300,recall=150")
    assert [each.strip() for each in found] == steps


def test_a_number_in_the_query_outweighs_its_other_words():
    text = f"We paid 7312.{filler(3)} Every invoice shows a total.{filler(3, 1)}"
    found = recalled(text, "Which invoice has the total 7312?", "sink:window=200,recall=32")
    assert [each.strip() for each in found] == ["We paid 7312."]


@pytest.mark.parametrize(
    "question",
    [
        'Go on from "but I do not know, sir"?',
        "Can you recite what I did not know, sir?",
        "\nYes, but I do not know, sir.",
    ],
)
def test_a_quoted_phrase_comes_back_with_all_that_fits_of_what_follows(question):
    text = "Yes, but I do\nnot know, sir. Nobody told me.\n\nThey left at dawn, and the road took them far north."
    (found,) = recalled(text, question)
    assert len(found) > 85 and found.strip() in text and "I do\nnot know" in found
