"""Turns the ledger's verdicts into files. It is handed snapshots, and cannot reach the learner."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from mtsac.core.scores import Evaluation, Plan
from mtsac.core.settings import Config
from mtsac.core.snapshot import Snapshot
from mtsac.machine import package_versions
from mtsac.service.selection.ledger import Candidate, Ledger
from mtsac.store import logs
from mtsac.store.checkpoint import Check, Checkpoint, read_checkpoint, write_checkpoint
from mtsac.store.run_folder import RunFolder
from mtsac.suites.env import SEED_STRIDE
from mtsac.suites.metaworld.names import GOALS, HORIZON
from mtsac.wire.messages import Score

log = logging.getLogger(__name__)


def final_plans(config: Config) -> dict[str, Plan]:
    """The scores that end a Meta-World run."""
    if not config.eval.final_scores or any(task.gym for task in config.tasks):
        return {}
    official = Plan(GOALS, config.metaworld.goal_seed, HORIZON, config.eval.stop_at_success)
    used_goal_sets = math.ceil(config.eval.episodes / GOALS)
    return {
        "official": official,
        "unseen": replace(official, seed=(official.seed + used_goal_sets * SEED_STRIDE) % 2**32),
    }


class Scoring:
    def __init__(self, config: Config, folder: RunFolder, on_score: Callable[[dict[str, Any]], None]) -> None:
        self._config, self._folder, self._on_score = config, folder, on_score
        self._plan, self._packages = Plan.for_selection(config), package_versions()
        self.best = read_checkpoint(folder.best) if folder.best.exists() else None
        self.ledger = Ledger(config.task_names, self.best.evaluation if self.best else None)
        self.skipped = 0
        self._last_version: int | None = None
        self._top = {path: read_checkpoint(path).evaluation for path in folder.top.glob("version-*.safetensors")}

        logged = folder.read_evaluations()
        if self.ledger.best and self.ledger.best not in logged:  # killed between the file and its row
            logged.append(self.ledger.best)
        logs.write_rows(folder.evaluations, msgspec.to_builtins(logged))
        self.latest = logged[-1] if logged else None

    def offer(self, snapshot: Snapshot) -> None:
        if skipped := self.ledger.offer(Candidate(snapshot, self._plan)):
            self.skipped += 1
            log.info(f"scoring is behind: version {skipped.snapshot.version} is skipped for version {snapshot.version}")

    def offer_last(self, snapshot: Snapshot) -> None:
        """Saved at once as unscored, and again when its score is in."""
        self._last_version = snapshot.version
        write_checkpoint(self._folder.final, self._checkpoint(snapshot, None))
        self.offer(snapshot)

    def offer_check(self, name: str, plan: Plan) -> None:
        if self.best is None or name in self.best.checks:
            return
        if plan == self._plan and self.best.evaluation:
            self._add_check(name, Check(plan, self.best.evaluation))
        else:
            self.ledger.offer(Candidate(self.best.snapshot, plan, name))

    def record(self, score: Score) -> None:
        if (scored := self.ledger.record(score)) is None:
            return
        candidate, evaluation = scored.candidate, scored.evaluation
        if candidate.check:
            self._add_check(candidate.check, Check(candidate.plan, evaluation))
            return
        checkpoint = self._checkpoint(candidate.snapshot, evaluation)
        # Files first: a row can be rebuilt from its file, and not the other way round.
        if is_best := self.ledger.best is evaluation:
            write_checkpoint(self._folder.best, checkpoint)
            self.best = checkpoint
        logs.append_row(self._folder.evaluations, evaluation, durable=True)
        if evaluation.version == self._last_version:
            write_checkpoint(self._folder.final, checkpoint)
        self._keep_if_top(checkpoint, evaluation)
        self.latest = evaluation
        self._on_score(msgspec.to_builtins(evaluation))
        log.info(
            f"version {evaluation.version} ({evaluation.env_steps:,} steps, {evaluation.seconds:.0f} s): "
            f"{evaluation.headline()}{', the new best' if is_best else ''}"
        )

    def _checkpoint(self, snapshot: Snapshot, evaluation: Evaluation | None) -> Checkpoint:
        return Checkpoint(snapshot, evaluation, self._plan, self._config, self._packages)

    def _add_check(self, name: str, check: Check) -> None:
        assert self.best is not None
        self.best = replace(self.best, checks=self.best.checks | {name: check})
        write_checkpoint(self._folder.best, self.best)

    def _keep_if_top(self, checkpoint: Checkpoint, evaluation: Evaluation) -> None:
        if not (count := self._config.eval.keep_top):
            return
        new = self._folder.top / f"version-{evaluation.version}.safetensors"
        self._top[new] = evaluation
        ranked = sorted(self._top, key=self._rank, reverse=True)
        if new in ranked[:count]:
            self._folder.top.mkdir(exist_ok=True)
            write_checkpoint(new, checkpoint)
        for path in ranked[count:]:
            path.unlink(missing_ok=True)
            del self._top[path]

    def _rank(self, path: Path) -> tuple[float, ...]:
        evaluation = self._top[path]
        return evaluation.rank(self._plan) if evaluation else ()
