"""Reads a config's `demonstrations`, from files and from scripted experts, into chunks for replay."""

import hashlib
import itertools
import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np
from msgspec.structs import replace

from mtsac.acting.controllers import NO_CONTROLLERS, Controllers
from mtsac.acting.rollout import Rollout, record_episode
from mtsac.datasets.fitting import Target, fit_episodes
from mtsac.datasets.quality import worth_imitating
from mtsac.datasets.selection import select_episodes, tasks_for
from mtsac.datasets.spool import Spool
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
from mtsac.replay.stacks import stacks_of
from mtsac.settings.schema import Config, Source
from mtsac.spaces.features import unpacked

log = logging.getLogger(__name__)

_TRIES = 10  # that a scripted expert has for each demonstration


class Demonstrations:
    """All demonstrations of a run. Episodes are read one at a time, and only their rows for replay are kept.

    `chunks` pairs each episode's own steps with the steps that hindsight makes from them.
    """

    def __init__(
        self,
        config: Config,
        spec: PolicySpec,
        traits: Mapping[str, TaskTraits],
        rules: Mapping[int, GoalRule],
        controllers: Controllers = NO_CONTROLLERS,
    ) -> None:
        self.chunks: list[tuple[Trajectories, Trajectories | None]] = []
        self.given: list[Assistance] = []
        self.rows: Counter[int] = Counter()  # by task
        self.with_own_rewards: dict[str, set[int]] = {}  # by a source's digest: the tasks whose files hold rewards
        self._config, self._spec, self._traits = config, spec, traits
        self._controllers = controllers
        self._rules = {task: rule for task, rule in rules.items() if not rule.refusal and config.sac.hindsight}
        self._rng = np.random.default_rng(config.seed)
        self._of_unknown_quality: defaultdict[int, list[int]] = defaultdict(list)  # by task: indices into `chunks`
        with closing(EnvPool(config)) as self._pool, closing(Spool()) as self._spool:
            for source in config.demonstrations:
                self._add_source(source)
        self._imitate_only_the_best()

    def keep_only(self, tasks: Collection[int]) -> None:
        """Drop the demonstrations of all other tasks."""
        self.chunks = [chunk for chunk in self.chunks if chunk[0].tasks[0] in tasks]
        self.rows = Counter({task: self.rows[task] for task in tasks})

    def _add_source(self, source: Source) -> None:
        """Add the episodes of one entry, and note their counts and hashes for the run's checkpoints."""
        digest, labels = hashlib.sha256(), 0
        episodes = steps = failed = expert_steps = 0
        self._starts, self._paid_by_file = set[str](), set[int]()  # which `_read` fills
        for task, episode in self._scripted(source) if source.scripted else self._read(source):
            says_nothing = episode.success is None and episode.info.get("says_who_acted") is False
            if says_nothing and source.imitate == "best":
                self._of_unknown_quality[task].append(len(self.chunks))
            real = self._add_episode(task, episode)
            digest.update(episode.task.encode())
            for array in (unpacked(real.numbers, real.pixels), real.actions, real.rewards):
                digest.update(np.ascontiguousarray(array).data)
            labels = zlib.crc32(repr((episode.terminated, episode.success)).encode(), labels)
            episodes += 1
            steps += len(episode)
            failed += episode.success is False
            expert_steps += int(episode.expert.sum())
        if not episodes:
            raise InputError(
                f"{source.path} has no episodes to use." if source.path else "the scripted experts never succeed."
            )
        given = Assistance("scripted", episodes, steps, digest.hexdigest())
        if not source.scripted:
            given = replace(given, kind="files", labels=f"{labels:08x}", starts=" ".join(sorted(self._starts)))
        self.given.append(given)
        self.with_own_rewards[given.digest] = self._paid_by_file
        summary = given.describe() + (f", of which {failed} fail" if failed else "")
        if expert_steps < steps:
            summary += f". {expert_steps:,} steps are an expert's"
        log.info(f"{source.path or 'experts'}: {summary}")

    def _imitate_only_the_best(self) -> None:
        """Among episodes with nothing but rewards to tell their quality, stop imitating the poor ones."""
        for task, indices in self._of_unknown_quality.items():
            episodes = [self.chunks[index][0] for index in indices]
            is_good = worth_imitating(episodes)
            for index in itertools.compress(indices, ~is_good):
                for steps in filter(None, self.chunks[index]):
                    steps.demonstrated[:] = False
            if not is_good.all():
                log.info(
                    f"task '{self._config.task_names[task]}': imitating the best {is_good.sum():,} of "
                    f"{len(indices):,} episodes, whose returns differ widely. `imitate: all` imitates all of them."
                )

    def _add_episode(self, task: int, episode: Episode) -> Trajectories:
        """Add an episode's chunk, and return the episode's own steps."""
        pays_at_decisions = self._pool.suite_of[task].pays_at_decisions
        if self._controllers.base:  # a file's base actions may be another base's
            episode = episode.replace(base_actions=None)
        pieces = trajectories_of(episode, self._spec, self._config.sac.discount, pays_at_decisions, self._controllers)
        real = Trajectories.chain([trajectories for _, trajectories in pieces])
        assert real, "an episode has at least one step"
        relabelled = self._relabel(task, episode, real)
        in_hindsight = self._compact(Trajectories.join(relabelled, self._spec.byte_size)) if relabelled else None
        self.chunks.append((self._compact(real), in_hindsight))
        self.rows[task] += len(real.rewards) + len(relabelled)
        return real

    def _compact(self, steps: Trajectories) -> Trajectories:
        """Return the steps in a form that takes no more memory than replay will need for them."""
        numbers = steps.numbers.copy()  # it is a view of an array that also holds every pixel as a float
        # Replay stores each frame of a stack once, and these rows hold it several times.
        pixels = self._spool.store(steps.pixels) if stacks_of(self._spec) else steps.pixels
        return replace(steps, numbers=numbers, pixels=pixels, lead_numbers=steps.lead_numbers.copy())

    def _relabeler(self, task: int) -> Recorded | None:
        rule = self._rules.get(task)
        return Recorded(self._pool.relabeler(task, rule.batched), rule, self._spec, task) if rule else None

    def _relabel(self, task: int, episode: Episode, real: Trajectories) -> list[Trajectory]:
        """Return the steps that hindsight makes from an episode. There are none for a task without goals."""
        relabeler = self._relabeler(task)
        if not relabeler:
            return []
        with plugins.blamed(f"hindsight fails on a demonstration of task '{episode.task}'"):
            relabelled = relabeler.relabel(episode, real.actions, self._config.sac.hindsight, self._rng)
        # An expert's step towards a goal that the episode went on to reach shows how to get there.
        return [replace(step, demonstrated=np.full(1, step.solved and episode.expert.all())) for step in relabelled]

    def _read(self, source: Source) -> Iterator[tuple[int, Episode]]:
        """Yield the checked episodes of an entry's files, each with the index of its task."""
        for name, stored in select_episodes(source, self._config):
            task = self._config.task_names.index(name)
            relabeler = self._relabeler(task)
            goal_rewards = relabeler.rewards if relabeler else None
            target = Target(self._pool, task, self._spec.spaces.of(task), self._traits[name], goal_rewards)
            for fitted in fit_episodes(stored, source, target):
                self._starts.add(fingerprint(self._spec.features(task)(fitted.first_observation)))
                if fitted.has_own_rewards:
                    self._paid_by_file.add(task)
                yield task, fitted.episode

    def _scripted(self, source: Source) -> Iterator[tuple[int, Episode]]:
        """Yield successful episodes of the suites' own experts. They start where training episodes do."""
        tasks = list(map(self._config.task_names.index, tasks_for(source, self._config)))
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

        The episode is as long as a training episode. Without a success by then, it goes on up to the task's limit.
        """
        suite, config, env = self._pool.suite_of[task], self._config, self._pool.take(task)
        expert, bounds = suite.expert(config.tasks[task].id), self._spec.spaces.tasks[task]
        assert expert
        tree = self._spec.action_format(task).tree

        def act_within_bounds(observation: np.ndarray) -> np.ndarray:
            action = np.asarray(
                tree.flatten(expert(observation)) if tree.is_mixed else expert(observation), bounds.dtype
            )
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
    controllers: Controllers,
) -> Demonstrations | None:
    """Read the demonstrations of tasks that have changed, to take the place of those that replay has.

    An unchanged file still holds the old task's rewards. Such a task keeps its rows, only to be imitated.
    """
    if not config.demonstrations:
        return None
    try:
        demonstrations = Demonstrations(config, spec, traits, rules, controllers)
    except InputError as error:
        log.warning(f"the changed tasks' demonstrations are only imitated from now on, without their rewards: {error}")
        return None
    outdated = {task for given in earlier for task in demonstrations.with_own_rewards.get(given.digest, ())}
    outdated |= {task for task, rows in demonstrations.rows.items() if 2 * rows > config.sac.replay_size}
    for task in sorted(outdated.intersection(changed)):
        log.info(
            f"the demonstrations of '{config.task_names[task]}' are only imitated from now on, "
            "since the rewards in their files are from before the task changed"
        )
    demonstrations.keep_only(set(changed) - outdated)
    return demonstrations
