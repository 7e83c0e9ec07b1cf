"""Plug-ins that fail or hang, as users' may."""

import threading
from typing import Literal

from kvkeep import ScoredPolicy

entered, release = threading.Event(), threading.Event()


class Faulty(ScoredPolicy):
    name: Literal["faulty"] = "faulty"
    fault: Literal["raise", "nan", "shape", "hang"] = "raise"

    def score(self, entries):
        scores = entries.positions.float()
        if self.fault == "raise":
            raise RuntimeError("out of ideas")
        if self.fault == "hang":
            entered.set()
            release.wait(30)
        return {"nan": scores * float("nan"), "shape": scores[0]}.get(self.fault, scores)
