import sys
from typing import Literal

import pytest
import torch

from kvkeep import ScoredPolicy
from kvkeep.engine.engine import Engine
from kvkeep.engine.sampling import Sampling
from kvkeep.errors import InputError, PolicyError
from kvkeep.policies.registry import BUILT_IN, Registry
from serving import serve
from tiny import BACKENDS, SCORED, Session, new_turn, output, random_tokens, run, tiny

PLUGIN = '''from typing import Literal
from kvkeep import ScoredPolicy

class LoudValues(ScoredPolicy):
    """Keep the entries whose values are largest."""
    name: Literal["loud"] = "loud"
    power: float = 1.0

    def score(self, entries):
        return entries.values.abs().amax(-1) ** self.power
'''


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the import path."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("loud_policy", None)


def write(folder, source=PLUGIN, name="loud_policy.py"):
    (folder / name).write_text(source)
    return str(folder / name)


def install(site, target):
    (info := site / "loud_package-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: loud-package\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[kvkeep.policies]\nloud = {target}\n")


def added(registry):
    return [name for name, policy in registry.classes.items() if policy not in BUILT_IN]


def test_a_file_loads_once_however_often_it_is_named(tmp_path):
    path = write(tmp_path, "from __future__ import annotations\n" + PLUGIN)
    assert Registry([path, path]).parse("loud:power=2").power == 2
    assert added(Registry()) == []


def test_a_module_loads(site):
    write(site)
    assert added(Registry(["loud_policy"])) == ["loud"]


@pytest.mark.parametrize("target", ["loud_policy", "loud_policy:LoudValues"])
def test_an_entry_point_loads(site, target):
    write(site)
    install(site, target)
    assert added(Registry()) == added(Registry(["loud_policy"])) == ["loud"]


def test_a_broken_entry_point_names_its_package(site):
    install(site, "loud_policy:LoudValues")
    with pytest.raises(InputError, match="installed package loud-package: ModuleNotFoundError"):
        Registry()


def test_a_plug_in_may_have_a_base_class_and_extend_a_built_in_policy(tmp_path):
    source = (
        PLUGIN.replace('name: Literal["loud"] = "loud"', "")
        + 'class Named(LoudValues):\n    name: Literal["named"] = "named"\n'
        + "from kvkeep.policies.scored import SnapKV\n"
        + 'class Wide(SnapKV):\n    name: Literal["wide"] = "wide"\n    attention_queries = 64\n'
    )
    assert added(Registry([write(tmp_path, source)])) == ["named", "wide"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def broken(:\n", "SyntaxError.*line 1"),
        ("import sys\nsys.exit(3)\n", "SystemExit"),
        ("import no_such_dependency\n", "No module named 'no_such_dependency'$"),
        ("from kvkeep.policies.scored import Tova\n", "no subclass"),
        (PLUGIN.replace("def score", "def scores"), "with a score method"),
        (PLUGIN.replace('name: Literal["loud"] = "loud"', ""), "needs a default `name`"),
        (PLUGIN.replace('"loud"', '"h2o"'), "two policies are named 'h2o'"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        Registry([write(tmp_path, source)])


def test_a_missing_plug_in_is_refused_and_loads_once_it_is_there(tmp_path):
    with pytest.raises(InputError, match=r"path of a \.py file"):
        Registry(["loud_policy"])
    with pytest.raises(InputError, match="No such file"):
        Registry([str(tmp_path / "loud_policy.py")])
    assert added(Registry([write(tmp_path)])) == ["loud"]


class Faulty(ScoredPolicy):
    """Works until position 60."""

    name: Literal["faulty"] = "faulty"
    fault: str

    def score(self, entries):
        scores = entries.values.norm(dim=-1)
        if entries.positions.max() < 60:
            return scores
        if self.fault == "raises":
            raise RuntimeError("raises")
        return {"NaN": scores * torch.nan, "must return": scores[0]}[self.fault]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fault", ["raises", "NaN", "must return"])
@pytest.mark.parametrize(("prompt", "max_tokens"), [(40, 0), (2, 40)], ids=["reading", "generating"])
def test_a_faulty_policy_fails_only_its_turn_and_leaves_its_session_as_it_was(fault, backend, prompt, max_tokens):
    model, policy = tiny(backend=backend), Faulty(fault=fault, budget=20)
    torch.set_num_threads(1)  # loading the reference backend raised it
    session, twin = (run(model, random_tokens(40), policy).session for _ in range(2))
    before, others = (session.log.copy(), session.figures), ["sink:window=9", SCORED[0]]
    faulty = new_turn(model, session, random_tokens(prompt, 1), policy, max_tokens=max_tokens)
    neighbours = [new_turn(model, None, random_tokens(30), other, max_tokens=30) for other in others]
    with pytest.raises(PolicyError, match=f"policy faulty.*{fault}"):
        Engine(model).run([neighbours[0], faulty, neighbours[1]])
    for neighbour, other in zip(neighbours, others, strict=True):
        assert output(neighbour) == output(run(model, random_tokens(30), other, Session(), max_tokens=30))
    assert (session.log, session.figures) == before
    after, untouched = (run(model, [9], policy, each, max_tokens=8) for each in (session, twin))
    assert output(after) == output(untouched) and len(after.tokens) == 8


def test_a_plug_in_is_listed_and_serves_a_request(tmp_path):
    path, spec = write(tmp_path), "loud:budget=16,power=2"
    with serve(tiny(), plugin=[path]) as client:
        assert '"power"' in client.get("/policies").text
        reply = client.generate(random_tokens(50), policy=spec)
    assert reply["cache"]["policy"]["name"] == "loud" and reply["cache"]["entries"] <= 16
    direct = run(
        tiny(), random_tokens(50), Registry([path]).parse(spec), max_tokens=8, sampling=Sampling(temperature=0)
    )
    assert list(zip(reply["token_ids"], reply["logprobs"], strict=True)) == output(direct)
