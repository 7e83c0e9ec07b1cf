"""Which snapshot a log starts from. No model runs."""

from array import array
from dataclasses import replace

import pytest

from kvkeep.engine.log import Log, Recall, RoleStart, Skim, Switch
from kvkeep.engine.snapshot import Loaded, Snapshot, best_start
from tiny import POLICIES

SINK, WIDER, H2O = (POLICIES.parse(each).resolve(512) for each in ("sink:window=46", "sink:window=47", "h2o:budget=50"))
TOKENS = list(range(100))


def log(*events, parts_at=100, policy=SINK, pins=(), roles=()):
    tokens = array("I", TOKENS[:parts_at] + [999] * (100 - parts_at))
    return Log(tokens, [Switch(0, policy, "rebuild", pins=pins), *events], list(roles))


def snapshot(position, *events, can_cut_back=False, **options):
    return Snapshot(log(*events, **options), position, 1 + len(events), min(position, 50), can_cut_back)


RECALL = Recall(60, ((1, 3),), (1, 2))
WHOLE = snapshot(40, can_cut_back=True)
JUST_CUT = replace(WHOLE, loaded=Loaded(None, None, hidden=None))
CASES = {
    # name: the log to read, the limit, the snapshots; then the position, and which snapshot it is from
    "nothing to start from": (log(), 100, [None], 0, None),
    "the furthest wins": (log(), 100, [snapshot(60), snapshot(80), snapshot(70)], 80, 1),
    "of equal ones the first": (log(), 100, [snapshot(80), snapshot(80)], 80, 0),
    "not past the limit": (log(), 79, [snapshot(80), snapshot(60)], 60, 1),
    "other tokens after it": (log(parts_at=80), 100, [snapshot(80)], 80, 0),
    "other tokens before it": (log(parts_at=79), 100, [snapshot(80)], 0, None),
    "another policy": (log(policy=WIDER), 100, [snapshot(80), WHOLE], 0, None),
    "the same recall": (log(RECALL), 100, [snapshot(80, RECALL)], 80, 0),
    "a recall that it lacks": (log(RECALL), 100, [snapshot(80), snapshot(60)], 60, 1),
    "a recall that the log lacks": (log(), 100, [snapshot(80, RECALL)], 0, None),
    "a later rebuild": (log(Switch(90, H2O, "rebuild")), 100, [snapshot(80)], 0, None),
    "a later switch": (log(Switch(90, H2O)), 100, [snapshot(80)], 80, 0),
    "a pin after it": (log(pins=((85, 90),)), 100, [snapshot(80)], 80, 0),
    "a pin before it": (log(pins=((5, 9),)), 100, [snapshot(80)], 0, None),
    "other roles": (log(roles=[RoleStart(0, "user")]), 100, [snapshot(80)], 0, None),
    "cut to where the tokens part": (log(parts_at=25), 100, [WHOLE], 25, 0),
    "cut to before the limit": (log(), 30, [WHOLE], 29, 0),
    "cut to a skim": (log(Skim(10, 70)), 100, [WHOLE], 10, 0),
    "cut, whatever the pins": (log(pins=((5, 9),)), 100, [WHOLE], 40, 0),
    "a cut cache that has read nothing since cannot predict": (log(), 40, [JUST_CUT], 39, 0),
    "state that cannot be cut": (log(parts_at=25), 100, [snapshot(40)], 0, None),
}


@pytest.mark.parametrize(("to_read", "limit", "snapshots", "position", "chosen"), CASES.values(), ids=CASES)
def test_the_best_start(to_read, limit, snapshots, position, chosen):
    start = best_start(to_read, limit, snapshots)
    assert (start.position, start.snapshot) == (position, None if chosen is None else snapshots[chosen])
