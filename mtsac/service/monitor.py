"""What collection reports: rates, lags, tasks' own numbers, and what was cut, voided or dropped."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from mtsac.records.experience import Experience
from mtsac.service.pacing import TaskTally
from mtsac.settings.schema import Config
from mtsac.store.logs import Row

log = logging.getLogger(__name__)

_INFO_PATIENCE = 10  # episodes for each task, before a key that none has given is reported


class Monitor:
    def __init__(self, config: Config) -> None:
        self.dropped_steps = 0
        self._config, self._names = config, config.task_names
        self._before = 0, 0, 0.0
        self._lag: Counter[str] = Counter()
        self._info: dict[tuple[int, str], list[float]] = defaultdict(list)
        self._info_means: dict[tuple[int, str], float] = {}
        self._unseen_keys, self._episodes = set(config.log.info), 0
        self._said: set[str] = set()

    def see(self, experience: Experience, lag_versions: int, lag_updates: int) -> None:
        self._lag.update(chunks=1, versions=lag_versions, updates=lag_updates)
        for span in experience.step_counts:
            for key in span.info.keys() & self._config.log.info:
                self._info[span.task, key].append(span.info[key])
                self._unseen_keys.discard(key)
        self._episodes += len(experience.outcomes)
        if self._unseen_keys and self._episodes >= _INFO_PATIENCE * len(self._names):
            self._say("info", f"'log.info' names {sorted(self._unseen_keys)}, which no task has given as a number")
        for outcome in experience.outcomes:
            episode = f"a training episode of task '{self._names[outcome.task]}'"
            if outcome.void:
                self._say("void", f"{episode} met a non-finite number or an unstable simulation, and ends before it")

    def rates(self, steps: int, updates: int, seconds: float) -> Row:
        """Over the time since the last call."""
        (old_steps, old_updates, then), lag = self._before, self._lag
        self._before, self._lag = (steps, updates, seconds), Counter()
        elapsed, chunks = max(seconds - then, 1e-9), lag["chunks"]
        return {
            "steps_per_second": round((steps - old_steps) / elapsed, 1),
            "updates_per_second": round((updates - old_updates) / elapsed, 1),
            "policy_lag": round(lag["versions"] / chunks, 2) if chunks else None,
            "policy_lag_updates": round(lag["updates"] / chunks, 1) if chunks else None,
            "dropped_steps": self.dropped_steps,
        }

    def by_task(self, tallies: Sequence[TaskTally], seconds: float) -> dict[str, Row]:
        """`info` is the mean since the last call or, where there is none, as it was then."""
        self._info_means |= {key: sum(values) / len(values) for key, values in self._info.items()}
        self._info.clear()
        rows: list[Row] = [
            {
                "steps": one.steps,
                "episodes": one.episodes,
                "success": one.success,
                "return": one.mean_return,
                "void": one.void,
                "cut": one.cut,
                "stuck_seconds": None if one.stuck_since is None else round(seconds - one.stuck_since, 1),
            }
            for one in tallies
        ]
        for (task, key), mean in self._info_means.items():
            rows[task].setdefault("info", {})[key] = mean
        return dict(zip(self._names, rows, strict=True))

    def _say(self, topic: str, text: str) -> None:
        """Once: the metrics count the rest."""
        if topic not in self._said:
            self._said.add(topic)
            log.warning(text)
