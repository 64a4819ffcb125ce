"""How training episodes explore. Replay stores the action that was really taken, and scores use none of this.

Beyond sampling from the policy there are four ways:

- **A varied warm-up.** A walking robot survives only small actions, and a car must keep accelerating to climb a hill.
- **Held noise.** Fresh noise at every decision averages out before a body has moved, so a draw is kept for a while.
- **Guides.** Random actions all but never grasp and lift an object, but another task's policy that lifts objects does.
- **Pushes.** A policy in a local optimum repeats it. An offset that is held on the action leads somewhere else.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtsac.acting.heads import TanhGaussian
from mtsac.records.experience import TaskProgress
from mtsac.settings.schema import TrainSettings
from mtsac.spaces.features import Floats

if TYPE_CHECKING:
    from mtsac.acting.policy import Policy

# An episode of a varied warm-up draws a factor on its noise, and a hold in decisions, evenly on a log scale.
# Half of the episodes are bold, and draw both from the top of these ranges. A warm-up may have only five episodes.
_WARMUP_RANGES = np.log([(0.1, 1), (2.0, 64)])  # the lowest factor and hold, and the highest
_BOLD_FROM = 0.7  # a share of each range
_PUSH_SIZES = (0.0, 0.5, 1.0, 2.0)  # standard deviations, before the tanh
_FIRST_PUSH, _PUSH_LASTS = (0.2, 0.8), (0.05, 0.2)  # ranges, in shares of an episode


class Guide(NamedTuple):
    """From step `start` of an episode up to `stop`, the policy acts as it would in another task."""

    task: int
    start: int
    stop: int


def draw_guide(task: int, progress: Sequence[TaskProgress], share: float, rng: np.random.Generator) -> Guide | None:
    """Draw an episode's guide, if it gets one. Each other task is drawn in proportion to its training success."""
    skill = np.array([other.success for other in progress])
    need = 1 - skill[task]
    skill[task] = 0.0
    if rng.random() >= share * need * min(skill.sum(), 1.0):
        return None
    length = progress[task].episode_steps
    # Half of the guides open the episode. The others carry on from where the task's own policy has got to.
    start = rng.choice([0.0, rng.uniform(0, 0.75)])
    stop = start + rng.uniform(0.125, 0.75)
    return Guide(int(rng.choice(len(skill), p=skill / skill.sum())), round(start * length), round(stop * length))


def _draw_warmups(episodes: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Draw the factor on the noise, and the hold, for so many episodes of a varied warm-up: [episodes, 2]."""
    is_bold = rng.random((episodes, 1)) < 0.5
    shares = rng.uniform(_BOLD_FROM * is_bold, 1, (episodes, 2))
    lowest, highest = _WARMUP_RANGES
    return np.asarray(np.exp(lowest + shares * (highest - lowest)))


class Explorer:
    """Makes the decisions of an actor's slots. Without `settings`, it only samples from the policy.

    A collector sets `rng`, `progress` and `is_random` anew for each chunk. Guides and pushes need `progress`.
    `backgrounds` has, for each task, the features that a guide is shown at the values that it is used to.
    """

    def __init__(
        self,
        slots: int,
        head: TanhGaussian,
        rng: np.random.Generator,
        settings: TrainSettings | None = None,
        backgrounds: Sequence[list[int]] = (),
    ) -> None:
        self.rng = rng
        self.progress: Sequence[TaskProgress] = ()
        self.is_random = False  # in the warm-up, which ignores the policy
        self._head, self._settings, self._backgrounds = head, settings, backgrounds
        self._noise_hold = settings.noise_hold if settings else 1
        self._longest_hold = settings.longest_noise_hold if settings else 1
        self._holds_noise = max(self._noise_hold, self._longest_hold) > 1
        self._slots = np.arange(slots)
        self._noise = head.noise(rng, slots) if self._holds_noise else np.zeros((slots, head.size), np.float32)
        self._noise_ages = np.zeros((slots, 1))  # how many decisions each slot's draw has served
        self._varies_warmup = bool(settings and settings.varied_warmup)
        self._warmup_sizes, self._warmup_holds = np.ones((2, slots, 1), np.float32)
        self._guides: dict[int, Guide] = {}  # by slot
        self._pushed_lengths: dict[int, float] = {}  # by slot, if its episode is pushed: how long it is likely to be
        self._pushes, self._next_push = np.zeros_like(self._noise), np.full(slots, math.inf)

    @property
    def _is_varied(self) -> bool:
        return self.is_random and self._varies_warmup

    def restart(self, slots: NDArray[np.intp], tasks: NDArray[Any]) -> None:
        """Draw the exploration of new episodes of these tasks."""
        if self._is_varied:
            self._warmup_sizes[slots, 0], self._warmup_holds[slots, 0] = _draw_warmups(len(slots), self.rng).T
        if self._holds_noise or self._is_varied:
            self._noise[slots], self._noise_ages[slots] = self._head.noise(self.rng, len(slots)), 0
        if not (self._settings and self.progress):
            return
        self._pushes[slots], self._next_push[slots] = 0, math.inf
        guided_share, pushed_share = self._settings.guided_share, self._settings.pushed_share
        for slot, task in zip(slots.tolist(), tasks.tolist(), strict=True):
            self._guides.pop(slot, None)
            self._pushed_lengths.pop(slot, None)
            if self._backgrounds and (guide := draw_guide(task, self.progress, guided_share, self.rng)):
                self._guides[slot] = guide
            if self.progress[task].stuck and self.rng.random() < pushed_share:
                self._pushed_lengths[slot] = length = self.progress[task].episode_steps
                self._next_push[slot] = self.rng.uniform(*_FIRST_PUSH) * length

    def decide(
        self, policy: "Policy", features: Floats, tasks: list[int] | int, slots: Any, steps: NDArray[Any]
    ) -> NDArray[Any]:
        """Return a decision for each of these slots, whose episodes have taken so many `steps`."""
        noise = self.draw_noise(slots, len(features))
        if self.is_random:
            return np.asarray(self._head.at_random(self._warmup_sizes[slots] * noise))
        if self._guides:
            features, tasks = self.apply_guides(policy, features, tasks, slots, steps)
        outputs = policy.outputs(features, tasks)
        if self._pushed_lengths:
            outputs[:, : self._head.size] += self.draw_pushes(slots, steps)
        return np.asarray(self._head.explore(outputs, noise))

    def draw_noise(self, slots: Any, count: int) -> Floats:
        """Return the noise of so many slots. At each decision, a slot's draw is replaced with a chance of 1 / hold."""
        noise = self._head.noise(self.rng, count)
        if self._holds_noise or self._is_varied:
            ages = self._noise_ages[slots] + 1
            hold = np.where(ages <= self._longest_hold, np.maximum(ages, self._noise_hold), self._noise_hold)
            if self._is_varied:
                hold = np.maximum(hold, self._warmup_holds[slots])
            is_renewed = self.rng.random((count, 1)) < 1 / hold
            self._noise_ages[slots] = np.where(is_renewed, 1, ages)
            self._noise[slots] = noise = np.where(is_renewed, noise, self._noise[slots])
        return noise

    def draw_pushes(self, slots: Any, steps: NDArray[Any]) -> Floats:
        """Return what is added to the policy's mean in these slots."""
        is_due = steps >= self._next_push[slots]
        for slot, step in zip(self._slots[slots][is_due].tolist(), steps[is_due].tolist(), strict=True):
            size = _PUSH_SIZES[self.rng.integers(len(_PUSH_SIZES))]
            self._pushes[slot] = size * self.rng.standard_normal(self._head.size)
            self._next_push[slot] = step + self.rng.uniform(*_PUSH_LASTS) * self._pushed_lengths[slot]
        pushes: Floats = self._pushes[slots]
        return pushes

    def apply_guides(
        self, policy: "Policy", features: Floats, tasks: list[int] | int, slots: Any, steps: NDArray[Any]
    ) -> tuple[Floats, list[int]]:
        """Return the features and the tasks that the policy is asked about."""
        features, means = features.copy(), policy.tensors["task_mean"]
        asked = [tasks] * len(features) if isinstance(tasks, int) else list(tasks)
        for row, slot in enumerate(self._slots[slots].tolist()):
            guide = self._guides.get(slot)
            if guide and guide.start <= steps[row] < guide.stop:
                background = self._backgrounds[asked[row]]
                features[row, background] += means[guide.task, background] - means[asked[row], background]
                asked[row] = guide.task
        return features, asked
