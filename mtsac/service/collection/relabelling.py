"""Gathers what collectors find out about goal tasks, and ends hindsight on one that turns out to disagree with it."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from mtsac.core.experience import Transitions
from mtsac.core.goal_rule import GoalRule

log = logging.getLogger(__name__)


class Relabelling:
    def __init__(self, names: tuple[str, ...], rules: Mapping[int, GoalRule]) -> None:
        self._names, self._rules = names, dict(rules)

    def announce(self) -> None:
        for task, rule in self._rules.items():
            if rule.refusal:
                self._say_why_not(task)
            elif not rule.knows_arrival:
                log.info(f"task '{self._names[task]}' takes no goal of ours, so hindsight waits for a real arrival")

    def rules_for(self, tasks: Iterable[int]) -> tuple[tuple[int, GoalRule], ...]:
        return tuple((task, rule) for task, rule in self._rules.items() if task in tasks and not rule.refusal)

    def take(self, chunk: Transitions) -> tuple[Transitions, list[int]]:
        """Return the chunk without rows that may be false, and the tasks whose earlier relabelled rows may be too."""
        refused = []
        for task, found in chunk.goal_rules:
            if (known := self._rules.get(task)) and not known.refusal:
                self._rules[task] = known.merged(found)
                if self._rules[task].refusal:
                    self._say_why_not(task)
                    refused.append(task)
        if chunk.relabelled and len(self.rules_for(tasks := set(chunk.relabelled.tasks))) < len(tasks):
            chunk = msgspec.structs.replace(chunk, relabelled=None)
        return chunk, refused

    def state(self) -> Any:
        return msgspec.to_builtins(list(self._rules.items()))

    def restore(self, state: Any, except_for: Iterable[int]) -> None:
        saved = msgspec.convert(state, list[tuple[int, GoalRule]])
        self._rules |= {task: rule for task, rule in saved if task in self._rules and task not in except_for}

    def _say_why_not(self, task: int) -> None:
        log.warning(f"task '{self._names[task]}' trains without hindsight: {self._rules[task].refusal}")
