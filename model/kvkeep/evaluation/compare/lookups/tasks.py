"""Generates each kind of task from a seed: the text to plant, and the questions about it.

The kinds `fact`, `keys`, `values`, `chain` and `count` follow those of RULER (arXiv 2404.06654). As there, a question's
reply may be begun for the model, so that a small one answers in place of chatting.
"""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from kvkeep.evaluation.compare.lookups.facts import Fact, invent

QUESTIONS = 4  # in one text, of each kind that has short answers
LONG_QUESTIONS = 2  # of each other kind
KEYS, VALUES, VARIABLES = 8, 4, 5
TALLIES, TALLY_WORDS, COMMON_WORDS, COMMON_REPEATS = 5, 6, 3, 4

ADJECTIVES = "amber brisk dusty eager foggy glossy hollow icy jagged lofty mossy nimble oval rusty salty tidy"
NOUNS = "anchor beacon canyon dynamo engine funnel glacier hammock igloo jigsaw kayak lagoon magnet napkin orbit puddle"
TALLIED = {
    "bird": "heron finch raven robin eagle swan crane owl wren falcon gull stork quail pigeon sparrow hawk dove goose "
    "lark puffin pelican",
    "fruit": "apple pear plum cherry lemon lime peach grape fig banana orange apricot papaya guava kiwi quince "
    "coconut raspberry blueberry pineapple tangerine",
}
CUSTOMERS = "Adams Baker Chen Diaz Evans Fischer Garcia Haddad Ito Jensen Khan Lopez Murphy Novak Okafor Patel"
GOODS = "lamp sofa desk chair mirror rug clock vase shelf stool blanket pillow toaster radio bucket broom"
FUNCTION_VERBS, FUNCTION_NOUNS = "adjust rate merge scale rank trim", "invoice reading payload sample quota signal"
LOCALS = "base limit offset weight margin spread bonus floor delta ratio"


@dataclass(frozen=True)
class Lookup:
    """A question with its right answer."""

    question: str
    expected: tuple[str, ...]  # the values, or the lines of code, or the one quotation
    begun: str = ""  # the start of the reply, which the model continues
    rivals: tuple[str, ...] = ()  # wrong values that count against a reply that names them before the right ones


@dataclass(frozen=True)
class Task:
    """What one kind puts into a text, and asks about it."""

    threads: list[list[str]]  # the pieces of each thread are spread over the text, in their order
    lookups: list[Lookup]


def _facts(seed: str, group: int) -> list[Fact]:
    """Return one of three groups of facts. They come from one draw, so that no two share a subject or a value."""
    return invent(3 * QUESTIONS, seed)[group::3]


def _fact(seed: str) -> Task:
    facts = _facts(seed, 0)
    return Task([[each.statement for each in facts]], [Lookup(each.question, (each.answer,)) for each in facts])


def _reworded(seed: str) -> Task:
    facts = _facts(seed, 1)
    return Task([[each.statement for each in facts]], [Lookup(each.reworded, (each.answer,)) for each in facts])


def _corrected(seed: str) -> Task:
    facts = _facts(seed, 2)
    threads = [[each.statement, each.correction] for each in facts]
    return Task(threads, [Lookup(each.question, (each.corrected,)) for each in facts])


def _key_names(seed: str) -> list[str]:
    """Return names such as "mossy-kayak", of which no two share a word. `keys` and `values` divide them."""
    rng, count = Random(f"{seed}/names"), KEYS + LONG_QUESTIONS
    words = (rng.sample(each.split(), count) for each in (ADJECTIVES, NOUNS))
    return [f"{adjective}-{noun}" for adjective, noun in zip(*words, strict=True)]


def _numbers(rng: Random, count: int, digits: int) -> list[str]:
    return list(map(str, rng.sample(range(10 ** (digits - 1), 10**digits), count)))


def _needle(key: str, number: str) -> str:
    return f"One of the secret numbers for {key} is {number}."


def _keys(seed: str) -> Task:
    rng = Random(f"{seed}/keys")
    pairs = list(zip(_key_names(seed)[:KEYS], _numbers(rng, KEYS, 7), strict=True))
    lookups = [
        Lookup(f"What is the secret number for {key} in the text?", (number,), f"The secret number for {key} is")
        for key, number in rng.sample(pairs, QUESTIONS)
    ]
    return Task([[_needle(*pair) for pair in pairs]], lookups)


def _values(seed: str) -> Task:
    task, numbers = Task([], []), _numbers(Random(f"{seed}/values"), LONG_QUESTIONS * VALUES, 7)
    for index, key in enumerate(_key_names(seed)[KEYS:]):
        own, begun = numbers[index::LONG_QUESTIONS], f"The {VALUES} secret numbers for {key} are"
        task.threads.append([_needle(key, number) for number in own])
        task.lookups.append(Lookup(f"What are all the secret numbers for {key} in the text?", tuple(own), begun))
    return task


def _chain(seed: str) -> Task:
    task, rng = Task([], []), Random(f"{seed}/chain")
    for value in _numbers(rng, LONG_QUESTIONS, 5):
        names = ["".join(rng.choices(string.ascii_uppercase, k=5)) for _ in range(VARIABLES)]
        hops = [f"VAR {later} = VAR {earlier}." for earlier, later in pairwise(names)]
        question = f"Which variables in the text get the value {value}, directly or from another variable?"
        begun = f"Following the assignments, the {VARIABLES} variables with the value {value} are named"
        task.threads.append([f"VAR {names[0]} = {value}.", *hops])
        task.lookups.append(Lookup(question, tuple(names), begun))
    return task


def _count(seed: str) -> Task:
    task, rng = Task([], []), Random(f"{seed}/count")
    for topic, pool in TALLIED.items():
        words = rng.sample(pool.split(), len(pool.split()))
        common, rare = words[:COMMON_WORDS], words[COMMON_WORDS:]
        tallies, unused = [list[str]() for _ in range(TALLIES)], iter(rare)
        for word in common:
            for tally in rng.sample(tallies, COMMON_REPEATS):
                tally.append(word)
        for tally in tallies:
            tally += [next(unused) for _ in range(TALLY_WORDS - len(tally))]
            rng.shuffle(tally)
        question = f"Which {COMMON_WORDS} {topic}s appear most often in the {topic} lists in the text?"
        begun = f"The {COMMON_WORDS} {topic}s that are listed most often are"
        task.threads.append([f"A {topic} list: {', '.join(tally)}." for tally in tallies])
        task.lookups.append(Lookup(question, tuple(common), begun, tuple(rare)))
    return task


def _table(seed: str) -> Task:
    rng, size = Random(f"{seed}/table"), len(CUSTOMERS.split())
    customers, goods = (rng.sample(each.split(), size) for each in (CUSTOMERS, GOODS))
    rows = list(zip(_numbers(rng, size, 4), customers, goods, _numbers(rng, size, 3), strict=True))
    lines = ["| order | customer | item | price |", "|---|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows)]
    first, second, third, fourth = rng.sample(rows, 4)
    asked = [
        (f"which customer placed order {first[0]}?", first[1], f"The customer of order {first[0]} is"),
        (f"what is the price of order {second[0]}?", second[3], f"The price of order {second[0]} is"),
        (f"which item did {third[1]} order?", third[2], f"The item that {third[1]} ordered is"),
        (f"what is the price of the {fourth[2]}?", fourth[3], f"The price of the {fourth[2]} is"),
    ]
    lookups = [Lookup(f"In the table of orders, {question}", (answer,), begun) for question, answer, begun in asked]
    return Task([["\n".join(["Table of orders:", *lines])]], lookups)


def _code(seed: str) -> Task:
    task, rng = Task([[]], []), Random(f"{seed}/code")
    words = (rng.sample(each.split(), LONG_QUESTIONS) for each in (FUNCTION_VERBS, FUNCTION_NOUNS))
    for verb, noun in zip(*words, strict=True):
        signature, body = f"def {verb}_{noun}(value):", _function_body(rng)
        question = f"Copy the function {verb}_{noun} from the text, exactly as it is written."
        task.threads[0].append("\n".join(["```python", signature, *body, "```"]))
        task.lookups.append(Lookup(question, tuple(body), f"```python\n{signature}"))
    return task


def _function_body(rng: Random) -> Sequence[str]:
    """Return six lines, each with a number that cannot be guessed."""
    first, second, third = rng.sample(LOCALS.split(), 3)
    numbers = iter(_numbers(rng, 6, 3))
    return [
        f"    {first} = value {rng.choice('+-*')} {next(numbers)}",
        f"    {second} = {rng.choice(['min', 'max'])}({first}, {next(numbers)})",
        f"    if {second} {rng.choice('<>')} {next(numbers)}:",
        f"        {first} {rng.choice('+-*')}= {next(numbers)}",
        f"    {third} = ({first} + {second}) {rng.choice(['//', '%'])} {next(numbers)}",
        f"    return {third} {rng.choice('+-*')} {next(numbers)}",
    ]


def quotation(opening: str, begun: str, rest: str) -> Lookup:
    """Ask for a passage of the user's own text by its `opening` words. `begun` is a longer start of it.

    If the reply were begun with only the question's words, a small model would go on as the question does, and stop.
    """
    return Lookup(f'Quote the text word for word, starting at "{" ".join(opening.split())}".', (rest,), begun)


# Quotations are not here, since they plant nothing.
GENERATORS: dict[str, Callable[[str], Task]] = {
    "fact": _fact,
    "reworded": _reworded,
    "corrected": _corrected,
    "keys": _keys,
    "values": _values,
    "chain": _chain,
    "count": _count,
    "table": _table,
    "code": _code,
}
KINDS = [*GENERATORS, "quotation"]
