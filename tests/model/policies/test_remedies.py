"""A spec whose sizes do not fit together is refused with values that work."""

import re
from random import Random

import pytest

from kvkeep.errors import InputError
from tiny import POLICIES

CONTEXT = 512


def remedies(spec):
    """The specs that the error proposes, or None if there is no error."""
    try:
        (policy := POLICIES.parse(spec)).resolve(CONTEXT)
    except InputError as error:
        proposed = str(error).partition("; use ")[2].split(", or ")
        changes = ({name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", each)} for each in proposed)
        return [policy.model_dump(exclude_unset=True) | each for each in changes]
    return None


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("fade:budget=100,recall=60", "use recall=42, or budget=141"),
        ("h2o:budget=100,recall=60", "use recall=25, or budget=240, or window=120,budget=141$"),
        ("sink:window=500,recall=300", "use recall=250$"),
        ("sink:window=600,recall=300", "use window=508,recall=254$"),
    ],
)
def test_the_remedy_names_the_nearest_values(spec, words):
    with pytest.raises(InputError, match=words):
        POLICIES.parse(spec).resolve(CONTEXT)


def test_every_remedy_works():
    rng, refused = Random(0), 0
    for _ in range(300):
        name = rng.choice(["auto", "fade", "h2o", "sink", "window", "block"])
        fields = {"budget", "window", "stride", "first", "recall"} & set(POLICIES.classes[name].model_fields)
        spec = {field: int(2 ** rng.uniform(0, 9.6)) for field in sorted(fields) if rng.random() < 0.6}
        spec |= {"name": name} | ({"start": 3, "size": rng.randrange(600)} if name == "block" else {})
        for proposed in remedies(spec) or ():
            refused += 1
            assert remedies(proposed) is None, (spec, proposed)
    assert refused > 100
