"""Turns the collected chunks into metrics: rates, policy lag, each task's own numbers, and dropped steps."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from mtsac.records.experience import Experience
from mtsac.service.pacing import TaskTally
from mtsac.settings.schema import Config
from mtsac.store.logs import Row

log = logging.getLogger(__name__)

# After this many episodes for each task, a key of `log.info` that no task has given gets a warning.
_INFO_EPISODES = 10


class Monitor:
    """Sums up the chunks that arrive between one row of metrics and the next."""

    def __init__(self, config: Config) -> None:
        self.dropped_steps = 0
        self._config = config
        self._task_names = config.task_names
        self._at_last_row = 0, 0, 0.0  # steps, updates and seconds
        self._lag: Counter[str] = Counter()
        self._info: dict[tuple[int, str], list[float]] = defaultdict(list)
        self._info_means: dict[tuple[int, str], float] = {}
        self._unseen_keys = set(config.log.info)
        self._episodes = 0
        self._warned_topics: set[str] = set()

    def record(self, experience: Experience, lag_versions: int, lag_updates: int) -> None:
        """Count a chunk that was collected with weights that are now this many versions and updates old."""
        self._lag.update(chunks=1, versions=lag_versions, updates=lag_updates)
        for count in experience.step_counts:
            for key in count.info.keys() & self._config.log.info:
                self._info[count.task, key].append(count.info[key])
                self._unseen_keys.discard(key)
        self._episodes += len(experience.outcomes)
        if self._unseen_keys and self._episodes >= _INFO_EPISODES * len(self._task_names):
            self._warn_once(
                "info", f"'log.info' names {sorted(self._unseen_keys)}, which no task has given as a number"
            )
        for outcome in experience.outcomes:
            episode = f"a training episode of task '{self._task_names[outcome.task]}'"
            if outcome.void:
                self._warn_once(
                    "void", f"{episode} met a non-finite number or an unstable simulation, and ends before it"
                )

    def rates(self, steps: int, updates: int, seconds: float) -> Row:
        """Return the rates and the mean policy lag since the previous call."""
        (old_steps, old_updates, old_seconds) = self._at_last_row
        lag = self._lag
        self._at_last_row = (steps, updates, seconds)
        self._lag = Counter()
        elapsed = max(seconds - old_seconds, 1e-9)
        chunks = lag["chunks"]
        return {
            "steps_per_second": round((steps - old_steps) / elapsed, 1),
            "updates_per_second": round((updates - old_updates) / elapsed, 1),
            "policy_lag": round(lag["versions"] / chunks, 2) if chunks else None,
            "policy_lag_updates": round(lag["updates"] / chunks, 1) if chunks else None,
            "dropped_steps": self.dropped_steps,
        }

    def by_task(self, tallies: Sequence[TaskTally], seconds: float) -> dict[str, Row]:
        """Return each task's metrics, by name.

        A task's `info` values are means since the previous call. A key with no new value keeps its previous mean.
        """
        self._info_means |= {key: sum(values) / len(values) for key, values in self._info.items()}
        self._info.clear()
        rows: list[Row] = [
            {
                "steps": tally.steps,
                "episodes": tally.episodes,
                "success": tally.success,
                "return": tally.mean_return,
                "void": tally.void,
                "cut": tally.cut,
                "stuck_seconds": None if tally.stuck_since is None else round(seconds - tally.stuck_since, 1),
            }
            for tally in tallies
        ]
        for (task, key), mean in self._info_means.items():
            rows[task].setdefault("info", {})[key] = mean
        return dict(zip(self._task_names, rows, strict=True))

    def _warn_once(self, topic: str, text: str) -> None:
        """Log the first warning on each topic. Later cases show only in the metrics."""
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            log.warning(text)
