"""Invents facts, each with two questions and a later correction."""

import random
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Template:
    """The wording of one sort of fact. `subjects` and `values` are comma-separated lists."""

    statement: str
    question: str
    reworded: str  # shares one word with the statement: the noun that ends its subject
    subjects: str
    values: str = ""  # if empty, each value is a random five-digit number


TEMPLATES = [
    Template(
        "The code for the {subject} is {value}.",
        "What is the code for the {subject}?",
        "Which digits unlock the {noun}?",
        "old boathouse,north cellar,blue locker,garden shed,steel safe,back gate,wine vault,upper attic",
    ),
    Template(
        "The {subject} is named {value}.",
        "What is the {subject} named?",
        "What do people call the {noun}?",
        "miller's parrot,baker's spaniel,grey donkey,vicar's tortoise,tame ferret,prize goat,harbour cat,lame pony",
        "Biscuit,Marzipan,Ziggy,Waffles,Pickle,Nutmeg,Juniper,Pepper,Mango,Gizmo,Cosmo,Pretzel,Rocket,Bingo,Taco,Yoda",
    ),
    Template(
        "The {subject} was born in {value}.",
        "Where was the {subject} born?",
        "Which city does the {noun} come from?",
        "new organist,ship's surgeon,head gardener,shy chemist,night porter,town clockmaker,royal poet,tall tailor",
        "Lisbon,Krakow,Nairobi,Osaka,Quito,Bergen,Tunis,Havana,Riga,Manila,Dakar,Zagreb,Perth,Lima,Hanoi,Tallinn",
    ),
    Template(
        "The {subject} is made of {value}.",
        "What is the {subject} made of?",
        "Which material was used to build the {noun}?",
        "chapel sundial,fine chessboard,little flute,great telescope,hall lantern,tiny compass,racing canoe,toy drum",
        "bamboo,pewter,walnut,copper,granite,porcelain,ebony,bronze,cedar,titanium,jade,cork,nickel,quartz,teak,zinc",
    ),
    Template(
        "The {subject} keeps a {value} under the bed.",
        "What does the {subject} keep under the bed?",
        "Which object is hidden where the {noun} sleeps?",
        "deaf blacksmith,retired admiral,mild librarian,village dentist,jolly butcher,thin postman,rich banker,old nun",
        "trombone,cactus,harpoon,xylophone,melon,saddle,banjo,anvil,kettle,helmet,ladder,globe,shovel,kite,tuba,sledge",
    ),
]


@dataclass(frozen=True)
class Fact:
    statement: str
    question: str
    reworded: str
    answer: str
    correction: str  # a later statement that changes the answer to `corrected`
    corrected: str


def invent(count: int, seed: int | str) -> list[Fact]:
    """Return `count` facts in random order, drawn evenly from the templates. No two share a subject or a value."""
    rng, groups = random.Random(seed), []
    for template in TEMPLATES:
        subjects = rng.sample(template.subjects.split(","), k=template.subjects.count(",") + 1)
        pool: Sequence[object] = template.values.split(",") if template.values else range(10_000, 100_000)
        values = list(map(str, rng.sample(pool, k=2 * len(subjects))))
        groups.append(list(map(_fact, [template] * len(subjects), subjects, values[::2], values[1::2])))
    facts = [fact for row in zip(*groups, strict=True) for fact in row][:count]
    return rng.sample(facts, k=len(facts))


def _fact(template: Template, subject: str, value: str, later: str) -> Fact:
    restated = template.statement.format(subject=subject, value=later)
    return Fact(
        template.statement.format(subject=subject, value=value),
        template.question.format(subject=subject),
        template.reworded.format(noun=subject.split()[-1]),
        value,
        f"Correction: t{restated[1:]}",
        later,
    )
