"""A config's `demonstrations`, read and checked, as chunks for replay."""

import hashlib
import logging
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from mtsac.acting.rollout import Rollout, record_episode
from mtsac.datasets.columns import Reading
from mtsac.datasets.completing import Target, check_units, takes_rewards_from_file, whole_episode, without_idle_start
from mtsac.datasets.readers import Dataset, require_datasets
from mtsac.envs.pool import EnvPool
from mtsac.envs.probe import TaskTraits
from mtsac.envs.starts import fingerprint
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.records.episode import Episode
from mtsac.records.experience import Trajectories, Trajectory
from mtsac.records.goal_rule import GoalRule
from mtsac.records.origin import Assistance
from mtsac.records.scores import Start
from mtsac.records.spec import PolicySpec
from mtsac.replay.episodes import trajectories_of
from mtsac.replay.hindsight import Recorded
from mtsac.settings.schema import Config, Source
from mtsac.spaces import trees
from mtsac.spaces.features import unpacked
from mtsac.store.files import file_name

log = logging.getLogger(__name__)

_TRIES = 10  # of a scripted expert, for each episode that it is to show


class Demonstrations:
    """`chunks` pairs each episode's own steps with those in hindsight."""

    def __init__(
        self, config: Config, spec: PolicySpec, traits: Mapping[str, TaskTraits], rules: Mapping[int, GoalRule]
    ) -> None:
        self.chunks: list[tuple[Trajectories, Trajectories | None]] = []
        self.given: list[Assistance] = []
        self.rows: Counter[int] = Counter()  # by task
        self.with_own_rewards: dict[str, set[int]] = {}  # by a source's digest: the tasks whose files hold rewards
        self._config, self._spec, self._traits = config, spec, traits
        self._rules = {task: rule for task, rule in rules.items() if not rule.refusal and config.sac.hindsight}
        self._rng = np.random.default_rng(config.seed)
        with closing(EnvPool(config)) as self._pool:
            for source in config.demonstrations:
                self._take(source)

    def keep_only(self, tasks: Collection[int]) -> None:
        self.chunks = [chunk for chunk in self.chunks if chunk[0].tasks[0] in tasks]
        self.rows = Counter({task: self.rows[task] for task in tasks})

    def _take(self, source: Source) -> None:
        digest, episodes, steps, failed, labels = hashlib.sha256(), 0, 0, 0, 0
        self._starts, self._paid_by_file = set[str](), set[int]()  # which `_read` fills
        for task, episode in self._scripted(source) if source.scripted else self._read(source):
            labels = zlib.crc32(repr((episode.terminated, episode.success)).encode(), labels)
            pays_at_decisions = self._pool.suite_of[task].pays_at_decisions
            pieces = trajectories_of(episode, self._spec, self._config.sac.discount, pays_at_decisions)
            real = Trajectories.chain([trajectories for _, trajectories in pieces])
            assert real, "an episode has at least one step"
            imagined = self._in_hindsight(task, episode, real)
            self.chunks.append((real, self._joined(imagined) if imagined else None))
            self.rows[task] += len(real.rewards) + len(imagined)
            digest.update(self._config.task_names[task].encode())
            for array in (unpacked(real.numbers, real.pixels), real.actions, real.rewards):
                digest.update(array.tobytes())
            episodes, steps, failed = episodes + 1, steps + len(episode.actions), failed + (episode.success is False)
        if not episodes:
            raise InputError(
                f"{source.path} has no episodes." if source.path else "the scripted experts never succeed."
            )
        given = Assistance("scripted", episodes, steps, digest.hexdigest())
        if not source.scripted:
            given = replace(given, kind="files", labels=f"{labels:08x}", starts=" ".join(sorted(self._starts)))
        self.given.append(given)
        self.with_own_rewards[given.digest] = self._paid_by_file
        log.info(
            f"{source.path or 'experts'}: {self.given[-1].describe()}" + f", of which {failed} fail" * bool(failed)
        )

    def _joined(self, trajectories: list[Trajectory]) -> Trajectories:
        return Trajectories.join(trajectories, self._spec.byte_size)

    def _recorded(self, task: int) -> Recorded | None:
        rule = self._rules.get(task)
        return Recorded(self._pool.relabeler(task, rule.batched), rule, self._spec, task) if rule else None

    def _in_hindsight(self, task: int, episode: Episode, real: Trajectories) -> list[Trajectory]:
        recorded = self._recorded(task)
        with plugins.blamed(f"hindsight fails on a demonstration of task '{self._config.task_names[task]}'"):
            found = recorded.relabel(episode, real.actions, self._config.sac.hindsight, self._rng) if recorded else []
        # A step on the way to a goal that it went on to reach shows how to get there.
        return [replace(one, demonstrated=np.full(1, one.solved and episode.expert.all())) for one in found]

    def _read(self, source: Source) -> Iterator[tuple[int, Episode]]:
        for task, dataset in self._matched(source):
            entry, recorded, largest = self._config.tasks[task], self._recorded(task), np.zeros(self._spec.action_size)
            target = Target(entry, self._spec.spaces.of(task), self._traits[entry.name], recorded and recorded.rewards)
            where = str(dataset.path)
            try:
                for where, columns in dataset.episodes():  # noqa: B007
                    episode = whole_episode(reading := Reading(columns, source.keys), target)
                    self._starts.add(fingerprint(self._spec.features(task)(trees.take_rows(episode.observations, 0))))
                    if takes_rewards_from_file(reading, target):
                        self._paid_by_file.add(task)
                    yield task, without_idle_start(episode, target)
                    largest = np.maximum(largest, np.abs(self.chunks[-1][0].actions).max(0))
                where = str(dataset.path)
                check_units(largest)
            except (ValueError, OSError) as error:
                raise InputError(f"{where}, for task '{entry.name}': {error}.") from None

    def _wanted(self, source: Source) -> list[str]:
        return [task.name for task in self._config.tasks if task.collect and source.task in (None, task.name)]

    def _matched(self, source: Source) -> list[tuple[int, Dataset]]:
        found, names = require_datasets(Path(str(source.path)).expanduser()), self._config.task_names
        wanted = self._wanted(source)
        known = {spelling: names.index(name) for name in wanted for spelling in (file_name(name, dots=False), name)}
        if matched := [(known[one.name], one) for one in found if one.name in known]:
            if others := sorted({one.name for one in found} - known.keys()):
                log.info(
                    f"{source.path}: leaving out those of {', '.join(others)}, which match no task that is trained"
                )
            return matched
        held_out = {spelling for name in self._config.held_out for spelling in (file_name(name, dots=False), name)}
        is_for_another = not source.task and any(one.name in held_out for one in found)
        if (
            len(wanted) == 1
            and not is_for_another
            and (len(found) == 1 or all(one.format != "Minari" for one in found))
        ):
            return [(names.index(wanted[0]), one) for one in found]
        raise InputError(
            f"{source.path} holds episodes of {', '.join(sorted({one.name for one in found}))}, which is none of "
            f"{', '.join(wanted)}. Name one dataset and its task, as in {{path: {found[0].path}, task: {wanted[0]}}}."
        )

    def _scripted(self, source: Source) -> Iterator[tuple[int, Episode]]:
        """Only successes are kept. They start where training episodes do."""
        tasks = list(map(self._config.task_names.index, self._wanted(source)))
        if not (tasks := [task for task in tasks if self._pool.suite_of[task].expert(self._config.tasks[task].id)]):
            raise InputError("'demonstrations' asks for scripted ones, and these tasks' suite has no experts.")
        for task in tasks:
            name, left = self._config.task_names[task], int(source.scripted or 0)
            with plugins.blamed(f"the expert of task '{name}' failed"):
                for _ in range(_TRIES * left):
                    if left and (episode := self._play(task)):
                        left -= 1
                        yield task, episode
            if left:
                log.warning(f"the expert of task '{name}' rarely succeeds, so {left} of its demonstrations are missing")

    def _play(self, task: int) -> Episode | None:
        """Play one episode of the task's scripted expert. Return None if it fails.

        It lasts as long as a training episode, or up to the task's limit while it has not succeeded.
        """
        suite, config, env = self._pool.suite_of[task], self._config, self._pool.take(task)
        expert, bounds = suite.expert(config.tasks[task].id), self._spec.spaces.tasks[task]
        assert expert

        def act_within_bounds(observation: np.ndarray) -> np.ndarray:
            action = np.asarray(expert(observation), bounds.dtype)
            return action.clip(bounds.low, bounds.high).astype(bounds.dtype) if bounds.high else action

        def end_soon_after_success(rollout: Rollout) -> None:
            if rollout.latest and rollout.latest.success[0] > 0:
                soon = max(config.train.episode_steps, rollout.actor.steps[0] + 4 * config.policy.action_repeat)
                rollout.max_steps[0] = min(rollout.max_steps[0], soon)

        start, name = Start(config.start_seed, suite.training_goal(self._rng)), config.task_names[task]
        try:
            recorded = record_episode(
                env, act_within_bounds, name, start, config.eval.max_steps, end_soon_after_success
            )
        finally:
            self._pool.give_back(task, env)
        if recorded is None or recorded.episode.success is False:
            return None
        return recorded.episode.replace(expert=np.ones(len(recorded.episode), bool))


def read_again(
    config: Config,
    spec: PolicySpec,
    traits: Mapping[str, TaskTraits],
    rules: Mapping[int, GoalRule],
    changed: Collection[int],
    earlier: Sequence[Assistance],
) -> Demonstrations | None:
    """Read the demonstrations of tasks that have changed, to take the place of those that replay has.

    A file that is as it was still holds the old task's rewards. Such a task keeps its rows, only to be imitated.
    """
    if not config.demonstrations:
        return None
    try:
        shown = Demonstrations(config, spec, traits, rules)
    except InputError as error:
        log.warning(f"the changed tasks' demonstrations are only imitated from now on, without their rewards: {error}")
        return None
    outdated = {task for given in earlier for task in shown.with_own_rewards.get(given.digest, ())}
    outdated |= {task for task, rows in shown.rows.items() if 2 * rows > config.sac.replay_size}
    for task in sorted(outdated.intersection(changed)):
        log.info(
            f"the demonstrations of '{config.task_names[task]}' are only imitated from now on, "
            "since the rewards in their files are from before the task changed"
        )
    shown.keep_only(set(changed) - outdated)
    return shown
