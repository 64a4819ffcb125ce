"""The rows of `metrics.jsonl`. docs/metrics.md defines each key."""

from collections import Counter

from mtsac.service.collection.training import Training
from mtsac.service.coordinator import Coordinator
from mtsac.service.members.supervisor import Supervisor
from mtsac.service.selection.scoring import Scoring
from mtsac.store.logs import Row


class Monitor:
    def __init__(self, training: Training, scoring: Scoring, coordinator: Coordinator, supervisor: Supervisor) -> None:
        self._training, self._scoring, self._coordinator, self._supervisor = training, scoring, coordinator, supervisor
        self._before = self._totals()

    def row(self) -> Row:
        """Rates and lags are over the time since the row before."""
        training, coordinator, ledger = self._training, self._coordinator, self._scoring.ledger
        totals = self._totals()
        new = {key: value - self._before[key] for key, value in totals.items()}
        self._before = totals
        tallies = zip(training.config.task_names, training.balance.tallies, strict=True)
        return {
            "env_steps": training.pacing.steps,
            "seconds": round(totals["seconds"], 3),
            "updates": training.learner.updates,
            "version": training.latest.version,
            "steps_per_second": round(new["steps"] / new["seconds"], 1),
            "updates_per_second": round(new["updates"] / new["seconds"], 1),
            "debt": round(training.pacing.debt, 1),
            "policy_lag": round(new["lag_versions"] / new["chunks"], 2) if new["chunks"] else None,
            "policy_lag_updates": round(new["lag_updates"] / new["chunks"], 1) if new["chunks"] else None,
            "collectors": coordinator.present(training.algorithm.role),
            "evaluators": coordinator.present("evaluate"),
            "eval_backlog": (ledger.open is not None) + (ledger.waiting is not None),
            "skipped_candidates": self._scoring.skipped,
            "bad_messages": coordinator.bad_messages,
            "task_faults": coordinator.faults.total,
            "replaced_workers": self._supervisor.replaced,
            **training.learner.metrics(),
            "tasks": {
                name: {
                    "steps": tally.steps,
                    "episodes": tally.episodes,
                    "success": tally.success,
                    "return": tally.mean_return,
                }
                for name, tally in tallies
            },
        }

    def _totals(self) -> dict[str, float]:
        training = self._training
        lag: Counter[str] = training.lag
        counts = {"steps": training.pacing.steps, "updates": training.learner.updates, "chunks": lag["chunks"]}
        return {"seconds": training.seconds(), **counts, "lag_versions": lag["versions"], "lag_updates": lag["updates"]}
