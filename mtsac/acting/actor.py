"""An actor chooses the actions of several episodes side by side. Each episode has a *slot*.

Everything that acts goes through here: collectors, evaluators, a user's own loop and a loaded policy. A robot is an
actor with one slot. A caller that takes one simulator step at a time needs only `act`:

    actor = PolicyActor(policy, tasks=[0])
    while True:
        (action,) = actor.act([observation])

A `Rollout` calls `observe` and `decide` itself, since it also records what the actor saw.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mtsac.acting.controllers import Ask, Question
from mtsac.acting.exploration import Explorer
from mtsac.acting.memory import Memory
from mtsac.spaces import trees
from mtsac.spaces.actions import ActionFormat
from mtsac.spaces.reader import FeatureReader

if TYPE_CHECKING:
    from mtsac.acting.policy import Policy

Mask = NDArray[np.bool_]
Slots = NDArray[np.intp] | slice
_ALL = slice(None)


class Actor:
    """Holds each action for `repeat` simulator steps. A subclass says how an action is chosen."""

    def __init__(self, slots: int, repeat: int) -> None:
        self.repeat = repeat
        self.steps = np.zeros(slots, int)  # that each slot's episode has taken
        self.decides_at = np.zeros(slots, int)  # the step at which each slot's held action runs out
        self.actions: Any = None  # flat: a batch, or a list where the slots' tasks have unlike actions

    def act(self, observations: Any, starts: Mask | None = None) -> Any:
        """Return each slot's action for one simulator step. `starts` marks the first observations of episodes."""
        if starts is not None:
            self.restart(starts)
        if (due := _slots_of(self.steps >= self.decides_at)) is not None:
            self._observe(observations, due)
            self._decide(due)
        self.steps += 1
        return self.actions

    def restart(self, which: Mask) -> None:
        """Begin new episodes in these slots."""
        self.steps[which] = self.decides_at[which] = 0

    def observe(self, observations: Any, which: Mask, are_last: Mask | None = None) -> None:
        """Take the observations on which these slots make their next decisions. There is one for every slot.

        `are_last` marks the observations that end an episode, and on which nothing will be decided.
        """
        if (slots := _slots_of(which)) is not None:
            self._observe(observations, slots, are_last)

    def decide(self, which: Mask) -> None:
        """Choose new `actions` in those of these slots whose held action has run out."""
        if (due := _slots_of(which & (self.steps >= self.decides_at))) is not None:
            self._decide(due)

    def correct(self, slot: int, actions: Any) -> None:
        """Take note of the flat actions that were executed in a slot's latest steps, in place of the actor's."""

    def find_broken(self) -> Mask | None:
        """Return the slots whose latest observation or action is not finite. None is a quick way to say "no slot"."""
        raise NotImplementedError

    def _observe(self, observations: Any, slots: Slots, are_last: Mask | None = None) -> None:
        raise NotImplementedError

    def _decide(self, slots: Slots) -> None:
        self._choose(slots)
        self.decides_at[slots] = self.steps[slots] + self.repeat

    def _choose(self, slots: Slots) -> None:
        raise NotImplementedError


class PolicyActor(Actor):
    """Acts as a policy does: on its mean action, or as the `explorer` says.

    With `for_replay`, `features` has all observation keys, and not just those that the policy sees.
    Where the policy's base is `given`, the caller sets `given_base` to the base's flat action for each slot.
    `features`, `decisions` and `tasks` are replaced and never written to, so a caller may keep them without a copy.
    """

    def __init__(
        self, policy: "Policy", tasks: Sequence[int], explorer: Explorer | None = None, for_replay: bool = False
    ) -> None:
        spec = policy.spec
        super().__init__(len(tasks), spec.acting.action_repeat)
        self.policy, self.explorer, self._for_replay = policy, explorer, for_replay
        self._number_size = spec.layout.number_size
        self.features = np.zeros((len(tasks), spec.feature_size), np.float32)
        self.decisions = np.zeros((len(tasks), spec.action_size), np.float32)
        readers = (spec.reader(task, not for_replay) for task in range(len(spec.task_names)))
        width = max(reader.width * reader.uses_previous for reader in readers)
        self._previous = np.zeros((len(tasks), width))  # the numbers at each slot's last decision, if features use them
        self._slots = np.arange(len(tasks))
        self._memory = Memory(spec, len(tasks)) if spec.layout.has_controller or spec.acting.history > 1 else None
        self.given_base: Any = None
        self._askers: list[tuple[slice, Ask]] = []  # for each controller: its columns in the features, and its function
        if spec.base:
            base = policy.controllers.base
            self._askers.append((spec.layout.base, base.open(len(tasks)) if base else self._ask_the_caller))
        if for_replay and policy.controllers.teacher:
            self._askers.append((spec.layout.teacher, policy.controllers.teacher.open(len(tasks))))
        self.assign(tasks)

    def assign(self, tasks: Sequence[int]) -> None:
        """Set each slot's task. Restart a slot whose task has changed."""
        spec, self.tasks = self.policy.spec, np.array(tasks)
        self._readers: list[FeatureReader] = [spec.reader(task, only_actor=not self._for_replay) for task in tasks]
        self.formats: list[ActionFormat] = [spec.action_format(task) for task in tasks]
        # Tasks with the same spaces share these objects, and their slots are then handled in one go.
        self._one_format = len(set(self.formats)) == 1
        self._one_reader = len(set(self._readers)) == 1 and (self._one_format or not self._askers)
        self._only_task = tasks[0] if len(tasks) > 1 and len(set(tasks)) == 1 else None

    def restart(self, which: Mask) -> None:
        super().restart(which)
        if self.explorer:
            self.explorer.restart(np.flatnonzero(which), self.tasks[which])

    def correct(self, slot: int, actions: Any) -> None:
        if self._memory:
            self._memory.correct(slot, self.formats[slot].to_decisions(np.asarray(actions)))

    def find_broken(self) -> Mask | None:
        numbers, decisions = np.isfinite(self.features[:, : self._number_size]), np.isfinite(self.decisions)
        if np.count_nonzero(numbers) + np.count_nonzero(decisions) == numbers.size + decisions.size:
            return None
        # After a restart, `decisions` still holds the last decision of the slot's previous episode.
        has_decided = self.decides_at > 0
        return np.asarray(~numbers.all(1) | (has_decided & ~decisions.all(1)))

    def _observe(self, observations: Any, slots: Slots, are_last: Mask | None = None) -> None:
        if self._one_reader:
            features = self._take_in(self._readers[0], trees.take_slots(observations, slots), slots, are_last)
        else:
            features = np.concatenate(
                [
                    self._take_in(self._readers[slot[0]], trees.take_slots(observations, slot), slot, are_last)
                    for slot in self._slots[slots, None]
                ]
            )
        self.features = _with_rows(self.features, slots, features)

    def _take_in(
        self, reader: FeatureReader, observations: Any, slots: Slots, are_last: Mask | None
    ) -> NDArray[np.float32]:
        """Return the features of slots that have the same spaces, with the controllers' decisions. Remember them."""
        features = self._read(reader, observations, slots)
        if self._memory is None:
            return features
        indices, is_first = self._slots[slots], self.decides_at[slots] == 0
        executed = self._memory.take_executed(self.decisions[slots], indices, self.repeat)
        if self._askers:
            action_format = self.formats[indices[0]]
            # A last observation keeps the controllers' decisions from the one before, so that they are not asked.
            rows = _ALL if are_last is None else _slots_of(~are_last[slots])
            for columns, ask in self._askers:
                features[:, columns] = self.features[slots, columns]
                if rows is not None:
                    asked, actions = indices[rows], action_format.to_actions(np.nan_to_num(executed[rows]))
                    question = Question(
                        asked, self.tasks[asked], trees.take_slots(observations, rows), is_first[rows], actions
                    )
                    features[rows, columns] = action_format.to_decisions(ask(question))
        self._memory.add(slots, features, executed, is_first)
        return features

    def _ask_the_caller(self, question: Question) -> NDArray[Any]:
        return np.array([self.given_base[slot] for slot in question.slots])

    def _inputs(self, slots: Slots) -> NDArray[np.float32]:
        return self._memory.inputs(slots) if self._memory else self.features[slots]

    def _read(self, reader: FeatureReader, observations: Any, slots: Slots) -> NDArray[np.float32]:
        parsed = reader.parse(observations)
        if not reader.uses_previous:
            return reader.features(parsed)
        is_first = self.decides_at[slots, None] == 0
        previous = np.where(is_first, parsed.numbers, self._previous[slots, : reader.width])
        self._previous[slots, : reader.width] = parsed.numbers
        return reader.features(parsed, previous)

    def _choose(self, slots: Slots) -> None:
        policy = self.policy
        tasks = self.tasks[slots].tolist() if self._only_task is None else self._only_task
        if self.explorer:
            decisions = self.explorer.decide(policy, self._inputs(slots), tasks, slots, self.steps[slots])
        elif self._only_task is None:
            decisions = policy.head.greedy(policy.outputs(self._inputs(slots), tasks))
        else:  # a product's rounding depends on its shape, and a score must not depend on which slots still run
            decisions = policy.head.greedy(policy.outputs(self._inputs(_ALL), tasks))[slots]
        self.decisions = _with_rows(self.decisions, slots, decisions)
        if self._one_format:
            self.actions = self.formats[0].to_actions(self.decisions)
        else:  # only the new decisions are converted, since most of a collector's slots are paused
            self.actions = [None] * len(self.formats) if self.actions is None else list(self.actions)
            for slot in self._slots[slots].tolist():
                self.actions[slot] = self.formats[slot].to_actions(self.decisions[slot : slot + 1])[0]


class ScriptedActor(Actor):
    """Acts at every step as a function says, which takes the observations of all slots and returns their actions."""

    def __init__(self, slots: int, choose: Callable[[Any], Any]) -> None:
        super().__init__(slots, repeat=1)
        self._function = choose
        self._observations: Any = None

    @classmethod
    def of_one(cls, act: Callable[[Any], Any]) -> "ScriptedActor":
        """Make an actor with one slot, from a function that takes one observation."""
        return cls(1, lambda observations: [act(observations[0])])

    def find_broken(self) -> Mask | None:
        is_finite = _finite_slots(self._observations)
        return ~(is_finite if self.actions is None else is_finite & _finite_slots(self.actions))

    def _observe(self, observations: Any, slots: Slots, are_last: Mask | None = None) -> None:
        self._observations = observations

    def _choose(self, slots: Slots) -> None:
        self.actions = self._function(self._observations)


def _finite_slots(values: Any) -> Mask:
    """Return which slots of a list, or of a batch, have only finite numbers."""
    if isinstance(values, list):
        return np.array([np.isfinite(value).all() for value in values])
    by_array = [np.isfinite(array).reshape(len(array), -1).all(1) for array in trees.list_arrays(values)]
    return np.asarray(np.all(by_array, axis=0))


def _slots_of(which: Mask) -> Slots | None:
    """Turn a mask into an index: None if it is empty, and a slice if it is full, since that copies nothing."""
    count = np.count_nonzero(which)
    if count == len(which):
        return _ALL
    return np.flatnonzero(which) if count else None


def _with_rows(array: NDArray[Any], slots: Slots, rows: NDArray[Any]) -> NDArray[Any]:
    """Return a copy of the array with new rows in these slots."""
    if slots is _ALL:
        return rows
    changed = array.copy()
    changed[slots] = rows
    return changed
