"""Recall inside one long text: transcripts, documents, logs, tables, lists, code and tools' results."""

import json
import textwrap
from array import array

import pytest

from kvkeep.chat.messages import Message
from kvkeep.chat.transcript import Place
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.recall.passages import cut
from kvkeep.recall.recaller import Query, Recaller
from kvkeep.text.vocabulary import Vocabulary
from tiny import tiny

NAMES = [f"{start}{end}" for start in ("Ba", "Ko", "Mi", "Tu", "Ze") for end in ("lan", "rik", "mo", "sha", "dor")]
PEOPLE = [{"name": name, "age": 20 + at, "note": "Left early. Came back"} for at, name in enumerate(NAMES)]
TURNS = [
    ("Ada", "Hello there. Where did you go on holiday?"),
    ("Bo", "Lisbon. It rained all week, so we stayed in the hotel and played cards with the cook and his sons."),
    ("Ada", "I paint horses. It calms me."),
    ("Bo", "I paint boats. They keep still."),
    *[("Ada", "Rain fell all evening."), ("Bo", "So it did.")] * 7,
]


def corpus_of(text, role):
    tokens = tiny().tokenizer.encode(text)
    messages, places = ([Message(role, text)], [Place(0, 0, len(tokens))]) if role else ([], [])
    return Corpus(array("I", tokens), messages, places)


def passages(text, role=""):
    return [each.text for each in cut(Vocabulary(tiny().tokenizer), corpus_of(text, role), 0)]


def read_again(text, question, role="", room=400, barred=()):
    """What the model reads again for the question, if all of the text has been evicted."""
    recaller, corpus = Recaller(Vocabulary(tiny().tokenizer)), corpus_of(text, role)
    found, query = recaller.look_up(Index(), corpus, question, barred), Query(question, 0, is_in_chat=False)
    return tiny().tokenizer.decode(recaller.choose(found, corpus, query, barred, room, lambda _: [])[1]).rstrip()


def table(separator, edge=""):
    rows = [PEOPLE[0].keys(), *(person.values() for person in PEOPLE)]
    return [edge + separator.join(map(str, row)) + edge[::-1] for row in rows]


@pytest.mark.parametrize("role", ["", "user", "tool"])
@pytest.mark.parametrize(
    "form",
    [
        "{}: {}\n",
        "{}: {}\r\n\r\n",
        "**{}:** {}\n",
        "{}:\n{}\n\n",
        "[10:32] {}: {}\n",
        "{} (10:32): {}\n",
        "12/03/24, 10:32 - {}: {}\n",
        "10:32 <{}> {}\n",
    ],
)
def test_each_turn_of_a_transcript_is_a_passage_as_a_message_would_be(form, role):
    turns = [form.format(*turn) for turn in TURNS]
    text, whole = "".join(turns), [turn.rstrip() for turn in turns]
    assert passages(text, role) == whole
    assert read_again(text, "Where was the holiday?", role).startswith(f"{whole[0]}\n{whole[1]}")
    for name, turn in (("Ada", whole[2]), ("Bo", whole[3])):
        assert read_again(text, f"What does {name} paint?", role, room=len(turn) + 4) == turn


def test_a_transcript_may_be_wrapped_or_be_one_json_string():
    turns = [textwrap.fill(f"{name}: {said}", 50) for name, said in TURNS]
    assert passages("\n".join(turns)) == turns
    result = json.dumps({"text": "\n".join(f"{name}: {said}" for name, said in TURNS * 2)})
    assert passages(result, "tool")[1:4] == [f"{name}: {said}" for name, said in TURNS[1:4]]


def test_a_sentence_of_a_long_turn_keeps_its_speaker():
    padding = "Rain fell all evening. " * 22
    text = f"Ada: {padding}I paint horses.\nBo: {padding}I paint boats.\nAda: Oh."
    assert read_again(text, "What does Ada paint?", "user") == "Ada: I paint horses."
    assert read_again(text, "What does Bo paint?", "user") == "Bo: I paint boats."


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "rows",
    [*map(table, (",", ", ", ";", "\t", "    ")), [table(" | ", "| ")[0], "|---|--:|---|", *table(" | ", "| ")[1:]]],
)
def test_a_row_comes_back_with_its_header_and_with_no_other_row(rows, newline):
    text = newline.join(["Here are the people, as you asked:", *rows, "", "The boiler is new."])
    row = next(row for row in rows if "Mirik" in row)
    assert read_again(text, "Give the age and the note for the name Mirik.") == f"{rows[0]}\n{row}"
    assert read_again(text, "What is Mirik's age?", "tool") == f"Tool: {rows[0]}\n{row}"
    assert read_again(text, "Is the boiler new?") == "The boiler is new."


def test_a_row_gets_the_header_of_its_own_table_unless_that_is_barred_or_does_not_fit():
    text = "\n".join([*table(","), "", "town,river", "Graz,Mur", "Linz,Danube"])
    assert read_again(text, "Linz") == "town,river\nLinz,Danube"
    assert read_again(text, "Linz", room=15) == "Linz,Danube"
    assert read_again(text, "Linz", barred=[(text.index("town"), text.index("Graz"))]) == "Linz,Danube"
    assert read_again("\n".join(table(",")[1:]), "Mirik") == "Mirik,31,Left early. Came back"


@pytest.mark.parametrize(
    "form",
    [
        "2026-03-01 10:{age}:00 INFO worker: job for {name} ended. Took {age} ms",
        "Mar  1 10:{age}:00 host sshd[{age}]: accepted the key of {name} for the backup user",
        "level=info user={name} msg=done took={age}",
        "src/{name}.py:{age}: error: this name is not defined in the module",
        "- {name} brings {age} plates. Ask twice",
        "{age}. {name} sits by the window",
        "{name} works in accounts and sits on floor {age}",
        "{name}: {age}",
        '{{"name": "{name}", "age": {age}, "note": "{note}"}}',
    ],
)
def test_a_line_of_a_log_or_a_list_comes_back_alone(form):
    lines = [form.format(**person) for person in PEOPLE]
    assert passages("\n".join(lines)) == lines
    assert read_again("\r\n".join(lines), "Mirik") == lines[NAMES.index("Mirik")]


def test_a_log_entry_keeps_its_traceback():
    entry = '10:32:01 ERROR the upload failed\n  File "up.py", line 3\n    send(disk)'
    assert read_again(f"10:32:00 INFO started\n{entry}\n10:32:02 INFO stopped", "Why did the upload fail?") == entry


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"people": PEOPLE}),
        json.dumps(PEOPLE, separators=(",", ":")),
        json.dumps(PEOPLE, indent=2),
        "".join("- name: {name}\n  age: {age}\n  note: {note}\n".format(**each) for each in PEOPLE),
        *(gap.join("Name: {name}\nAge: {age}\nNote: {note}\n".format(**each) for each in PEOPLE) for gap in ("", "\n")),
    ],
)
def test_a_record_comes_back_whole(text):
    found = read_again(text, "What is Mirik's age?", "tool")
    assert [name for name in NAMES if name in found] == ["Mirik"] and "31" in found and "Came back" in found


def test_a_list_is_found_by_the_line_that_introduces_it():
    shopping = "Shopping list:\n- eggs\n- flour\n- milk"
    text = f"Packing list:\n- socks\n- a torch\n\n{shopping}\n\n{'Rain fell all evening. ' * 40}"
    assert read_again(text, "What is on my shopping list?") == shopping
    assert read_again(text, "Do I need a torch?") == "Packing list:\n- a torch"


@pytest.mark.parametrize("heading", ["## {}\n", "# {}\n\n", "{}\n-----\n", "{}\n\n"])
def test_a_heading_tells_sections_apart_that_use_the_same_words(heading):
    section = "Made of steel. The warranty lasts {age} months. Sold in shops.\n\n"
    text = "".join(heading.format(f"Model {each['name']}") + section.format(**each) for each in PEOPLE)
    found = read_again(text, "How long is the warranty of Mirik?").splitlines()
    assert found[0] == heading.format("Model Mirik").splitlines()[0] and "-----" not in found
    assert [line for line in found if "warranty" in line] == ["The warranty lasts 31 months."]


def test_a_method_of_a_long_class_comes_back_whole_and_alone():
    method = "def greet_{name}(\n        self,\n    ) -> int:\n        age = {age}\n\n        return age"
    text = "# a comment\nclass Greeter:\n" + "".join(f"    {method.format(**each)}\n\n" for each in PEOPLE)
    assert read_again(text, "greet_Mirik") == f"class Greeter:\n{method.format(name='Mirik', age=31)}"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_wrapping_prose_at_any_width_changes_no_passage(newline):
    sentences = [
        "When the rain had stopped at last, Mrs. Ito walked down to Lisbon Harbour with her two dogs.",
        "The code of the locker that she had rented there is 482.",
        "Nobody in Graz, Linz or Vienna had heard about it before Tuesday; they were all away.",
    ]
    for width in range(45, 100):
        text = newline.join(textwrap.wrap(" ".join(sentences), width))
        assert [" ".join(each.split()) for each in passages(text)] == sentences
    assert "orange" in read_again(f"I bought a bicycle.{newline}It is orange.", "What colour is my bicycle?")


@pytest.mark.parametrize("fact", ["MAX_RETRIES = 17", "Max retries 17"])
def test_a_fact_that_looks_like_a_title_is_not_lost_among_the_text_under_it(fact):
    assert read_again(f"{fact}\n\n{'Rain fell all evening. ' * 40}", "What is MAX_RETRIES in config.py?") == fact
