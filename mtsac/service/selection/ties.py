"""The latest versions that tie with the best. At the end of the run, further start states choose between them."""

from msgspec.structs import replace

from mtsac.core.scores import TIEBREAK
from mtsac.store.checkpoint import Check, Checkpoint
from mtsac.store.shelf import Shelf

KEPT = 3


class Ties:
    """They are files, so that they outlast a stop. The best is among them once it has a rival."""

    def __init__(self, shelf: Shelf, best: Checkpoint | None) -> None:
        self._shelf = shelf
        if not (best and best.snapshot.version in shelf.versions):  # they are rivals of an earlier best
            self.clear()

    def follow(self, old: Checkpoint | None, best: Checkpoint) -> None:
        """Call with each new best."""
        if old and old.evaluation and best.evaluation and best.evaluation.ties_with(old.evaluation, best.plan):
            self._shelf.put(old)
            self._shelf.put(best)
            self._shelf.remove(self._shelf.versions[:-KEPT])
        else:
            self.clear()

    def lacking(self) -> Checkpoint | None:
        """One that the tiebreak has not scored yet."""
        return next((one for one in self._all() if TIEBREAK not in one.checks), None)

    def record(self, check: Check) -> None:
        for tied in self._all():
            if tied.snapshot.version == check.evaluation.version:
                self._shelf.put(replace(tied, checks=tied.checks | {TIEBREAK: check}))

    def winner(self) -> Checkpoint | None:
        """Once none is lacking."""
        return max(self._all(), key=lambda one: one.checks[TIEBREAK].evaluation.rank(one.plan), default=None)

    def clear(self) -> None:
        self._shelf.remove(self._shelf.versions)

    def _all(self) -> list[Checkpoint]:
        return [self._shelf.read(version) for version in self._shelf.versions]
