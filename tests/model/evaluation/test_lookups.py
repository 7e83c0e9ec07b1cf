"""`kvkeep compare --task lookups`. A random model answers nothing, so replies are scripted where scores matter."""

import contextlib
import json
import re
import shlex
from collections import Counter
from random import Random
from unittest import mock

import numpy as np
import pytest

from commands import kvkeep
from kvkeep.engine.writer import Writer
from kvkeep.errors import InputError
from kvkeep.evaluation.compare import asker as asking
from kvkeep.evaluation.compare.asker import Asker
from kvkeep.evaluation.compare.lookups.facts import TEMPLATES, invent
from kvkeep.evaluation.compare.lookups.plan import plan_lookups
from kvkeep.evaluation.compare.lookups.scoring import mark
from kvkeep.evaluation.compare.lookups.tasks import KINDS, Lookup
from kvkeep.evaluation.intervals import Interval
from kvkeep.recall.terms import terms
from tiny import POLICIES, chat_checkpoint, checkpoint, tiny_chat

LONG = {"max_position_embeddings": 8192}
SPACES = 64  # a text without spaces gets one more after each planted piece
WORDS = "rain fell over distant hills nobody travelled that evening while dogs slept near warm fires"


def prose(sentences):
    rng = Random(0)
    return " ".join(" ".join(rng.choices(WORDS.split(), k=8)).capitalize() + "." for _ in range(sentences))


TEXT = prose(500)


def plan(text=TEXT, specs=(), model=None, **options):
    return plan_lookups(Asker(model or tiny_chat(**LONG)), {"text": text}, list(map(POLICIES.parse, specs)), **options)


def solve(text, kind, lookup):
    """Answer a question from the text alone."""
    question, last = lookup.question, lookup.question.rstrip("?").split()[-1]
    if kind in ("keys", "values"):
        return re.findall(rf"for {re.search('[a-z]+-[a-z]+', question)[0]} is (\d+)", text)
    if kind == "chain":
        names = re.findall(rf"VAR (\w+) = {re.search('[0-9]+', question)[0]}\.", text)
        for later, earlier in re.findall(r"VAR (\w+) = VAR (\w+)", text):
            names += [later] * (earlier in names)
        return names
    if kind == "count":
        lists = re.findall(rf"A {re.search('bird|fruit', question)[0]} list: (.*?)\.", text)
        return [word for word, count in Counter(", ".join(lists).split(", ")).items() if count > 1]
    if kind == "table":
        key = question.split()[-2] if last == "order" else last
        (row,) = [line[2:-2].split(" | ") for line in text.splitlines() if f"| {key} |" in line]
        return [row[1 if "customer" in question else 2 if "item" in question else 3]]
    if kind == "code":
        return re.search(rf"def {question.split()[3]}\(value\):\n(.*?)\n```", text, re.S)[1].splitlines()
    if kind == "quotation":
        _, after = text.split(question.split('"')[1])
        return [(question.split('"')[1] + after).removeprefix(lookup.begun)[:200]]
    for template in TEMPLATES:
        for subject in template.subjects.split(","):
            asked = template.question.format(subject=subject), template.reworded.format(noun=subject.split()[-1])
            if question in asked:
                return re.findall(template.statement.format(subject=subject, value=r"(\w+)"), text, re.I)[-1:]


@pytest.mark.parametrize(
    "text", [TEXT, TEXT.replace(".", "").replace(" dogs", "\n"), TEXT.replace(" ", "")], ids=["prose", "lines", "solid"]
)
def test_every_answer_follows_from_the_text_and_lies_before_its_last_quarter(text):
    made = plan(text, end=12_000, sequences=3, budgets=[64])
    assert 7500 < made.reference_length < 8192
    for exam in made.exams:
        assert list(dict.fromkeys(kind for kind, _ in exam.lookups)) == KINDS and len(exam.lookups) == 30
        for length in (12_000, made.reference_length):
            planted = exam.planted.text(length)
            assert length - 20 < len(planted) <= length
            for kind, lookup in exam.lookups:
                assert sorted(solve(planted[: length * 3 // 4 + SPACES], kind, lookup)) == sorted(lookup.expected)
                assert not mark(tiny_chat().tokenizer, kind, lookup, lookup.question + lookup.begun).score > 0.1


def test_tasks_follow_the_seed_and_break_none_of_the_users_sentences():
    one, same, other = (plan(end=6000, seed=seed, sequences=2).exams for seed in (1, 1, 2))
    texts = [exam.planted.text() for exam in (*one, *same, *other)]
    assert texts[:2] == texts[2:4] and len(set(texts)) == 4 and one[0].lookups != one[1].lookups
    own = [
        each for each in re.findall(r"[A-Z][a-z ]+\.", texts[0]) if set(each[:-1].lower().split()) <= {*WORDS.split()}
    ]
    assert len(own) > 40 and TEXT.startswith(" ".join(own))


def test_only_a_facts_statements_give_it_away():
    facts = invent(sum(len(each.subjects.split(",")) for each in TEMPLATES), 3)
    for fact in facts:
        said = [other for other in facts if re.search(rf"\b{fact.answer}\b", other.statement + other.correction)]
        assert said == [fact] and fact.corrected in fact.correction
        assert len(set(terms(fact.reworded)) & set(terms(fact.statement))) == 1


@pytest.mark.parametrize(
    ("kind", "expected", "reply", "marked"),
    [
        ("fact", ["Lima"], "It was LIMA, I think.", (1, None)),
        ("fact", ["123"], "It is 1234.", (0, None)),
        ("values", ["1234567", "22", "33", "44"], "1,234,567, 22,22 and 55", (0.5, None)),
        ("count", ["owl", "hawk"], "Birds: owl, owl, dove, hawk", (0.5, None)),
        ("code", ["  a", "  b", "  c", "  d"], "\n  d\n  a \nb\n  c\n", (0.5, None)),
        ("quotation", [" one two\nsix"], "one\ntwo six seven", (1, 12)),
        ("quotation", [" one two\nsix"], " one too\nsix", (0.5, 6)),
        ("quotation", [" one two\nsix"], " ", (0, 0)),
    ],
)
def test_how_replies_are_marked(kind, expected, reply, marked):
    lookup = Lookup("", tuple(expected), rivals=("dove",) * (kind == "count"))
    assert mark(tiny_chat().tokenizer, kind, lookup, reply) == marked


@pytest.mark.parametrize(("own", "other"), [(0.5, 0.5), (0.97, 0.9), (0.05, 0.6), (1, 0.99)])
@pytest.mark.parametrize("sizes", [[4], [4, 4, 2, 2, 2, 4], [32]])
def test_intervals_hold_the_truth_even_for_few_questions(own, other, sizes):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        ours, theirs = ([(rng.random(size) < chance).astype(float) for size in sizes] for chance in (own, other))
        score = Interval.of_scores(ours)
        gap = Interval.of_score_gaps([a - b for a, b in zip(ours, theirs, strict=True)])
        covered.append((score.low <= own <= score.high, gap.low <= own - other <= gap.high))
        assert gap.high - gap.low < 6 / sum(sizes) ** 0.5
    assert np.mean(covered, 0).min() >= 0.92


@contextlib.contextmanager
def answering(lookups, knows):
    """Make the model answer rightly wherever `knows(kind, limit)`. A wrong quotation slips after 50 characters."""
    tokenizer, start, write = tiny_chat().tokenizer, Writer.__init__, Writer.write

    def starting(self, model, generation, stream, limit):
        start(self, model, generation, stream, limit)
        asked = tokenizer.decode(stream[-300:])
        kind, lookup = next(((kind, each) for kind, each in lookups if each.question in asked), ("", Lookup("", ())))
        right = "\n".join(lookup.expected)
        self.script = iter(tokenizer.encode(right if knows(kind, limit) else right[: 50 * (kind == "quotation")] + "#"))

    def writing(self, logits):
        logits = logits.copy()
        logits[next(self.script, max(tiny_chat().end_tokens))] = 1000
        return write(self, logits)

    with mock.patch.object(Writer, "__init__", starting), mock.patch.object(Writer, "write", writing):
        yield


def run(folder, *flags, model=None, text=TEXT):
    (path := folder / "$x^$ text.txt").write_text(text)
    printed = kvkeep(
        "compare", path, "--model", model or chat_checkpoint(**LONG), "--out", folder, "--threads=1", *flags
    )
    assert (folder / "lookups.png").read_bytes().startswith(b"\x89PNG")
    return printed, json.loads((folder / "lookups.json").read_text())


@pytest.mark.slow
def test_the_command_pairs_each_cache_with_full_and_names_the_smallest_that_is_as_good(tmp_path):
    wrong_below = {"quotation": 300, "keys": 150, "count": 1000}
    with answering(plan(end=6000).exams[0].lookups, lambda kind, limit: (limit or 1000) >= wrong_below.get(kind, 0)):
        budgets = [f"--budget={size}" for size in (500, 100, 200, 400)]
        printed, found = run(tmp_path, "--task=lookups", "--end=6000", "--policy=sink", "--points=10", *budgets)
    full, (_, smallest, small, _) = found["reference"], found["results"]
    assert [each["score"] for each in full["answers"]] == [1] * 30 and full["tokens_quoted"] == 200
    assert [each["gap"]["mean"] for each in found["results"]] == pytest.approx([-0.1, -0.275, -0.175, -0.1], abs=0.001)
    assert (smallest["kinds"]["keys"]["gap"]["mean"], small["kinds"]["keys"]["gap"]["mean"]) == (-1, 0)
    assert all(each["reply"] == each["expected"][0][:50] + "#" for each in small["answers"][-2:])
    assert found["smallest"] == "sink:window=396" and "further below at count (-100)" in printed
    assert [shlex.split(line) for line in printed.splitlines() if "--policy" in line] == [
        ["--policy", found["smallest"]]
    ]


@pytest.mark.parametrize("fewest", [200, 9999])
def test_by_default_the_advice_needs_both_loss_and_lookups(tmp_path, fewest):
    lookups = plan(kinds=["fact"]).exams[0].lookups
    flags = "--end=512", "--sequences=1", "--gap=99", "--kind=fact", "--policy=window", "--policy=sink:first=0"
    with answering(lookups, lambda kind, limit: (limit or 1000) >= fewest):
        printed, found = run(tmp_path, *flags, "--budget=100", "--budget=200", "--budget=300")
    by_loss = json.loads((tmp_path / "compare.json").read_text())["smallest"]
    (advised,) = [line.split()[1] for line in printed.splitlines() if line.startswith("  --policy")]
    if fewest == 200:
        assert [each["policy"] for each in found["results"]] == ["window:window=100,recall=25", advised]
        assert advised == found["smallest"] == "window:window=200,recall=50" and "by loss alone" not in printed
    else:  # not even full answers anything
        assert advised == by_loss and found["smallest"] is None and "by loss alone" in printed


@pytest.mark.parametrize("folder", [checkpoint, chat_checkpoint])
def test_past_the_context_caches_skim_and_only_recall_brings_the_facts_back(tmp_path, folder):
    policies = "--policy=sink:window=400", "--policy=sink:window=400,recall=200", "--policy=auto:budget=480,recall=200"
    flags = "--task=recall", "--end=20000", "--kind=fact", "--kind=corrected", "--reference=none"
    printed, found = run(tmp_path, *flags, *policies, model=folder())
    assert found["reference"] is found["smallest"] is None and "--policy" not in printed
    assert [each["tokens_read"] // 100 for each in found["results"]] == [8, 8, 4]
    held = [[each["expected"][0] in "".join(each["recalled"]) for each in row["answers"]] for row in found["results"]]
    assert held == [[False] * 8, [True] * 8, [True] * 8]


def test_a_reply_is_what_a_session_of_its_own_gives_whatever_the_batch(monkeypatch):
    made = plan(specs=["auto:budget=200"], end=1500, kinds=["keys"])
    (exam,), (policy,), asker = made.exams, made.policies, Asker(tiny_chat(**LONG))
    text = exam.planted.text()
    together = asker.ask(session := asker.read(text, policy, skim=0), exam.questions, policy)
    assert session.state.cache.policy == asker.resolve(policy) and not session.state.log.skims()
    monkeypatch.setattr(asking, "FORKS_BYTES", 0)
    alone = [asker.ask(asker.read(text, policy, skim=0), [each], policy)[0] for each in exam.questions]
    assert together == alone and len({each.text for each in alone}) > 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"end": 1000}, "need an --end of 5,"),
        ({"end": 40_000}, "fewer than 3"),
        ({"text": "Short."}, "give a longer text"),
        ({"text": " " * 9000, "kinds": ["quotation"]}, "blank"),
        ({"kinds": ["facts"]}, "no kind 'facts'"),
        ({"sequences": 65}, "64 sequences"),
        ({"end": 1 << 30}, "lower --sequences or --end"),
        ({"budgets": [7000], "end": 6000}, "would evict nothing"),
        ({"specs": ["sink:window=64"], "budgets": [32]}, "--budget would do nothing"),
        ({"specs": ["full"]}, "a policy that evicts"),
        ({"model": tiny_chat}, "--reference none"),
    ],
)
def test_what_cannot_be_measured_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        plan(**options | ({"model": tiny_chat()} if "model" in options else {}))


@pytest.mark.parametrize("flags", [["--task=lookups", "--gap=1"], ["--task=loss", "--seed=1"]])
def test_a_flag_of_another_task_is_refused(flags, tmp_path):
    with pytest.raises(InputError, match=f"{flags[1].partition('=')[0]} means nothing"):
        run(tmp_path, *flags)
