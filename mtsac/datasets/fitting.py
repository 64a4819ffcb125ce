"""Turns one dataset's stored episodes into checked episodes of one task.

Each episode is read, passed through the user's `map`, given the task's shapes, checked, and completed with what its
file lacks. What depends on the whole dataset, such as its kind of reward, is settled on its first episodes.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from mtsac.datasets import checks
from mtsac.datasets.alignment import Alignment
from mtsac.datasets.columns import USUAL_KEYS, FileEpisode
from mtsac.datasets.endings import Endings
from mtsac.datasets.flat_files import BOUNDARY_ROLES
from mtsac.datasets.observation_keys import (
    choose_for_map,
    choose_for_task,
    measurements,
    require_finite,
    shaped_for_task,
)
from mtsac.datasets.readers import warn_of_damage
from mtsac.datasets.rewards import RewardReading
from mtsac.datasets.stored import DamagedEpisode, StoredEpisode
from mtsac.datasets.trial import Trial
from mtsac.envs.pool import EnvPool
from mtsac.envs.probe import TaskTraits
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.records.episode import Episode
from mtsac.score_text import counted
from mtsac.settings.schema import Source
from mtsac.spaces import trees
from mtsac.spaces.task_spaces import Spaces

log = logging.getLogger(__name__)

_MOST_EXAMPLES = 50  # episodes that are held at once, to settle what depends on the whole dataset
_MOST_EXAMPLE_BYTES = 2**24
_FAR_TOO_LONG = 100  # time limits. Such an episode is refused before it is read.
_FEWEST_IDLE_STEPS = 10
_FEWEST_STEPS_FOR_UNITS = 5


class Target(NamedTuple):
    """The task that the episodes are for."""

    pool: EnvPool
    task: int
    spaces: Spaces
    traits: TaskTraits
    # Computes an episode's rewards from its observations, or returns None. Only a task with goals has it.
    goal_rewards: Callable[[Sequence[Any]], np.ndarray | None] | None = None


class Fitted(NamedTuple):
    """An episode that is ready for replay."""

    episode: Episode
    first_observation: Any  # from before an idle start was cut
    has_own_rewards: bool  # the rewards come from the file, and not from the task as it is now


Read = tuple[StoredEpisode, FileEpisode]


def fit_episodes(episodes: Sequence[StoredEpisode], source: Source, target: Target) -> Iterator[Fitted]:
    """Yield the episodes one at a time. An InputError says what does not fit, and may come after the last of them."""
    read = _read_each(episodes, source, target)
    examples = _take_examples(read)
    if not examples:
        return
    with _refusing(source.path, target):
        fitter = _Fitter(examples, source, target)
    examples.reverse()  # each is popped, so that its memory is freed once it has been used
    for stored, file_episode in itertools.chain((examples.pop() for _ in range(len(examples))), read):
        with _refusing(stored, target):
            fitted = fitter.fit(file_episode)
        yield fitted
    with _refusing(source.path, target):
        fitter.finish()


class _Fitter:
    """Checks and completes episodes that already have the task's shapes."""

    def __init__(self, examples: Sequence[Read], source: Source, target: Target) -> None:
        pool, spaces, traits = target.pool, target.spaces, target.traits
        self._source, self._target = source, target
        self._task = pool.config.tasks[target.task]
        episodes = [read.episode for _, read in examples]
        trial = None if self._task.is_external else Trial(pool, target.task, spaces, episodes)
        self._trial = trial
        # What a run or `mtsac record` wrote is exempt from the checks that go by how data usually looks.
        self._is_trusted = examples[0][0].recorded_by_mtsac and not source.map
        self._needs_rewards = pool.config.algorithm != "imitation"
        self._checks_units = "units" not in source.accept
        self._observations = checks.ObservationCheck(spaces, traits, trial)
        self._alignment, self._tree = Alignment(), spaces.action_tree
        self._largest_actions = np.zeros(episodes[0].actions.shape[1])
        self._steps = 0
        self._decisions: Counter[str] = Counter()  # what was done to how many episodes

        if self._checks_units and not self._is_trusted:
            self._observations.check_magnitudes([measurements(episode.observations, spaces) for episode in episodes])
        paid = [episode.rewards for episode in episodes if episode.info["has_rewards"]]
        self._rewards = RewardReading(paid, traits, trial, self._needs_rewards and "rewards" not in source.accept)
        longest = max(map(len, episodes))
        self._endings = Endings(self._task, traits, trial, self._rewards.idle_reward, source.ends_at_success, longest)

    def fit(self, read: FileEpisode) -> Fitted:
        """Check one episode, cut it to the steps that replay can use, and fill in what its file lacks."""
        episode = read.episode
        measured = measurements(episode.observations, self._target.spaces)
        self._check_rate(episode.info.get("fps"))
        self._check_units(episode.actions, measured)
        self._alignment.add(measured, self._as_numbers(episode.actions))

        rewards, flags = self._rewards_and_flags(read)
        steps, terminated = self._endings.decide(read, flags, self._is_trusted)
        idle_steps = _count_idle_steps(episode.between(0, steps), self._target.spaces)
        if "length" not in self._source.accept:
            limit = self._target.traits.time_limit
            checks.check_length(steps - idle_steps, limit)
            # Most of a file that is far too long would be cut silently, if its first episode ended early.
            if limit and len(episode) // 2 - idle_steps > limit:
                checks.check_length(len(episode) - idle_steps, limit)
        self._decisions["cut where the task ends"] += steps < len(episode)
        self._decisions["cut at the start, where nothing moves"] += idle_steps > 0
        # A last step without its next observation is dropped, unless the episode's ending or success is there.
        stops_at_success = flags is not None and flags[-1] and not flags[:-1].any()
        leads_nowhere = not episode.info["has_last_observation"] and steps == len(episode) > idle_steps + 1
        if leads_nowhere and not (terminated or stops_at_success):
            steps -= 1

        success = episode.success
        is_labelled = success is not None and read.success_flags is None
        if flags is not None and not is_labelled:
            success = bool(flags[-1] if self._task.success_at == "last" else flags.any())
        expert = episode.expert if episode.info["says_who_acted"] else np.full(len(episode), success is not False)
        whole = episode.replace(task=self._task.name, rewards=rewards, success=success, expert=expert)
        return Fitted(
            whole.between(idle_steps, steps).replace(terminated=terminated),
            trees.take_rows(episode.observations, 0),
            episode.info["has_rewards"] and not self._target.traits.pays_the_flag,
        )

    def finish(self) -> None:
        """Run the checks that need all episodes, and say what was decided."""
        if not self._is_trusted:
            if self._checks_units and self._steps >= _FEWEST_STEPS_FOR_UNITS:
                checks.check_action_size(self._largest_actions, self._trial)
            if self._source.observed is None and self._alignment.is_off_by_one():
                raise ValueError(
                    "its rows are off by one: each action explains the move before it, and not the move after it. If "
                    "each row holds the observation after its action, say `observed: after`. If the rows are right as "
                    "they are, say `observed: before`"
                )
            self._endings.check_undecided()
        for decision, count in self._decisions.items():
            if count:
                log.info(f"{self._source.path}: {counted(count, 'episode')} {decision}")
        if self._rewards.shift:
            log.info(
                f"{self._source.path}: {self._rewards.shift:+g} is added to its sparse rewards, to match the task's"
            )

    def _check_rate(self, fps: float | None) -> None:
        if not fps or "rate" in self._source.accept:
            return
        if self._trial:
            checks.check_rate(fps, self._trial.rates)
        elif self._task.external and self._task.external.fps:
            checks.check_rate(fps, [self._task.external.fps])

    def _check_units(self, actions: np.ndarray, measured: np.ndarray) -> None:
        spaces, traits = self._target.spaces, self._target.traits
        self._steps += len(actions)
        tree = self._tree
        checks.check_choices(actions, tree)
        if self._checks_units and not spaces.choices:
            checks.check_action_bounds(actions, tree, traits)
            scaled = (
                ~tree.is_choice * np.abs(2 * actions - (tree.low + tree.high)) / np.maximum(tree.high - tree.low, 1e-12)
            )
            self._largest_actions = np.maximum(self._largest_actions, scaled.max(0))
        if self._checks_units and not self._is_trusted:
            self._observations.check_bounds(measured)

    def _as_numbers(self, actions: np.ndarray) -> np.ndarray:
        """Return actions as the task executes them, in a form that a linear model can use."""
        spaces = self._target.spaces
        bounds = spaces.tasks[0]
        if spaces.choices:
            return np.asarray(actions - bounds.low[0] == np.arange(spaces.choices), float)
        return actions.clip(bounds.low, bounds.high)

    def _rewards_and_flags(self, read: FileEpisode) -> tuple[np.ndarray, np.ndarray | None]:
        episode, goal_rewards = read.episode, self._target.goal_rewards
        rewards = episode.rewards if episode.info["has_rewards"] else None
        if rewards is None and goal_rewards:
            rewards = goal_rewards(episode.each_observation())
        if rewards is None and not self._needs_rewards and self._rewards.idle_reward not in (0, -1):
            rewards = np.zeros(len(episode))
        return self._rewards.complete(rewards, read.success_flags, episode.success, len(episode))


def _read_each(episodes: Iterable[StoredEpisode], source: Source, target: Target) -> Iterator[Read]:
    """Read each episode, apply `map`, and give it the task's shapes."""
    keys = {name: [columns] if isinstance(columns, str) else list(columns) for name, columns in source.keys.items()}
    roles = {role: keys.pop(role) for role in USUAL_KEYS if role in keys}
    keys = {name: columns for name, columns in keys.items() if name not in BOUNDARY_ROLES}
    function = plugins.resolve("map", source.map) if source.map else None
    choose = choose_for_map if function else choose_for_task
    limit = None if function or "length" in source.accept else target.traits.time_limit
    for stored in episodes:
        if limit and stored.steps > _FAR_TOO_LONG * limit:
            with _refusing(stored, target):
                checks.check_length(stored.steps, limit)
        try:
            read: FileEpisode | None = stored.read(
                lambda columns: choose(columns, target.spaces, keys), roles, source.observed
            )
        except DamagedEpisode as error:
            warn_of_damage(error)
            continue
        with _refusing(stored, target):
            if function and read:
                read = _mapped(read, function, f"the map '{source.map}' failed on {stored.where}")
            if read:
                read = read._replace(episode=_with_task_shapes(read.episode, target.spaces))
        if read:
            yield stored, read


def _mapped(read: FileEpisode, function: Callable[[Episode], Episode | None], blame: str) -> FileEpisode | None:
    """Apply the user's `map`. What it changes counts as stated, and replaces what the file said about single steps."""
    before = read.episode
    facts, default_expert = dict(before.info), before.success is not False
    with plugins.blamed(blame):
        after = function(before)
    if after is None:
        return None
    if not isinstance(after, Episode):
        raise ValueError(f"`map` must return an Episode or None, and it returned a {type(after).__name__}")
    steps = len(after)
    rewards, expert = np.asarray(after.rewards, float).ravel(), np.asarray(after.expert, bool).ravel()
    if not facts["says_who_acted"] and len(expert) != steps and (expert == default_expert).all():
        expert = np.full(steps, default_expert)
    if not facts["has_rewards"] and len(rewards) != steps and not rewards.any():
        rewards = np.zeros(steps)
    if not steps or len(rewards) != steps or len(expert) != steps:
        raise ValueError(f"`map` returned {steps} actions, {len(rewards)} rewards and {len(expert)} flags in `expert`")

    is_as_long = steps == len(before)
    last_rows = [np.asarray(array)[-2:] for array in trees.list_arrays(after.observations)]
    ends_in_a_copy = is_as_long or all(np.array_equal(rows[0], rows[-1]) for rows in last_rows)
    info = facts | dict(after.info)
    info["has_last_observation"] = facts["has_last_observation"] or not ends_in_a_copy
    info["has_rewards"] = (
        facts["has_rewards"] or bool(rewards.any()) or (is_as_long and after.rewards is not before.rewards)
    )
    info["says_who_acted"] = facts["says_who_acted"] or bool((expert != default_expert).any())
    if not is_as_long and info.get("fps") == facts.get("fps") and abs(steps / len(before) - 1) > 0.1:
        info["fps"] = None  # it may have been resampled, and then its rate is not known
    success = None if after.success is None else bool(after.success)
    episode = after.replace(rewards=rewards, expert=expert, success=success, info=info)

    flags = read.success_flags if is_as_long and success == before.success else None
    if is_as_long and after.terminated == before.terminated:
        return read._replace(episode=episode, success_flags=flags)
    states_termination = read.states_termination or after.terminated
    return FileEpisode(episode, flags, states_termination, steps if after.terminated else None, False)


def _with_task_shapes(episode: Episode, spaces: Spaces) -> Episode:
    actions = _flat_actions(episode.actions, "actions", len(episode), spaces)
    if episode.base_actions is not None:
        with suppress(ValueError):  # as after a `map` that changed the actions. A run that needs them says so.
            base_actions, episode = episode.base_actions, episode.replace(base_actions=None)
            episode = episode.replace(base_actions=_flat_actions(base_actions, "base_actions", len(episode), spaces))
    require_finite(episode.rewards, "rewards")
    return episode.replace(
        observations=shaped_for_task(episode.observations, spaces, len(episode) + 1), actions=actions
    )


def _flat_actions(actions: Any, name: str, steps: int, spaces: Spaces) -> np.ndarray:
    """Return an episode's actions with a flat row for each step. The parts of a mixed action are matched by name."""
    tree = spaces.action_tree
    has_parts = isinstance(actions, Mapping | tuple)
    if has_parts != bool(tree.parts[0].path) and not (name == "base_actions" and tree.is_mixed):
        if has_parts:
            raise ValueError(
                f"its {name} have several parts, and the task's are one array. Join them in the task's order, "
                "as in keys: {actions: [KEY, KEY]}"
            )
        parts = ", ".join(part.name for part in tree.parts)
        raise ValueError(f"its {name} are one array, and the task's have the parts {parts}. Split them with `map`")
    flat = tree.flatten(actions, steps) if has_parts else np.asarray(actions, float).reshape(len(actions), -1)
    if flat.shape != (steps, len(tree.low)):
        raise ValueError(
            f"{name} has {flat.shape[1]} numbers a step, and the task's actions {len(tree.low)}. "
            "Choose other columns with `keys`, or convert them with `map`"
        )
    require_finite(flat, name)
    return flat


def _take_examples(episodes: Iterator[Read]) -> list[Read]:
    examples, size = [], 0
    for stored, read in itertools.islice(episodes, _MOST_EXAMPLES):
        examples.append((stored, read))
        size += sum(array.nbytes for array in trees.list_arrays(read.episode.observations))
        if size > _MOST_EXAMPLE_BYTES:
            break
    return examples


def _count_idle_steps(episode: Episode, spaces: Spaces) -> int:
    """Count the steps at an episode's start in which the action stays the same and nothing moves."""
    bounds, actions = spaces.tasks[0], episode.actions
    width = np.subtract(bounds.high, bounds.low) if bounds.high else 1.0
    still = int(np.argmax((np.abs(actions - actions[0]) > 0.025 * width).any(1)))
    if still < _FEWEST_IDLE_STEPS:
        return 0
    measured = measurements(episode.observations, spaces)
    if not measured.size:  # then a sample of the first camera's pixels shows the motion
        pixels = trees.list_arrays(episode.observations)[0].reshape(len(measured), -1)
        measured = pixels[:, :: 1 + pixels.shape[1] // 1000].astype(float)
    speed_before = np.linalg.norm(measured[still] - measured[0]) / still
    speed_after = np.linalg.norm(measured[still:] - measured[still], axis=1).max() / (len(actions) - still)
    return still if speed_before < 0.1 * speed_after else 0


@contextmanager
def _refusing(what: StoredEpisode | str | None, target: Target) -> Iterator[None]:
    """Turn a check's ValueError into an InputError that names the episode and the task."""
    try:
        yield
    except ValueError as error:
        problem = f"for task '{target.pool.config.task_names[target.task]}': {error}."
        if isinstance(what, StoredEpisode):
            raise InputError(f"{what.where}, {problem} `exclude: [{what.index}]` leaves this episode out.") from None
        raise InputError(f"{what}, {problem}") from None
