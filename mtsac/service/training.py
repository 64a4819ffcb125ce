"""The learner's side of a run: takes in experience, makes the updates that are owed, and publishes versions.

A version is a numbered snapshot of the policy's weights.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from mtsac.acting.controllers import NO_CONTROLLERS, Controllers
from mtsac.acting.policy import Policy
from mtsac.agents.learner import Learner, ReplayLearner
from mtsac.errors import BadMessage, RunError
from mtsac.records.experience import Experience, Recording, StepCount, Trajectories, Transitions
from mtsac.records.goal_rule import GoalRule
from mtsac.records.snapshot import Snapshot, Tensors, take_snapshot
from mtsac.records.spec import RESIDUAL_SHARE, PolicySpec
from mtsac.service.diagnosis import Diagnosis, TaskRecord
from mtsac.service.horizon import HorizonRecord, Horizons
from mtsac.service.monitor import Monitor
from mtsac.service.pacing import STUCK_SUCCESS, Balance, Pacing, TaskPhases, TaskTally
from mtsac.service.validation import Chunk, Validation
from mtsac.settings.schema import Config
from mtsac.store.logs import Row
from mtsac.store.resume import Arrays, VersionNumbers
from mtsac.wire.messages import Act

log = logging.getLogger(__name__)

_REMEMBERED_VERSIONS = 10_000  # the number of recent versions whose update counts are kept, to measure policy lag
_UPDATES_PER_SCHEDULE = 50  # offline, learning rates and the target entropy move once in so many updates
# The part of the budget in which a plateau counts as being stuck. Later, it is more likely to be the task's best.
_PLATEAUS_FROM, _PLATEAUS_UNTIL = 0.05, 0.5


class WeightAverage:
    """An exponential moving average of the policy's weights, over about `span` updates.

    It is not saved, so a resumed run starts a new average.
    """

    def __init__(self, span: int) -> None:
        self.tensors: Tensors = {}
        self._span = span
        self._updates = 0

    def add(self, tensors: Tensors, updates: int) -> None:
        """Mix in the weights that the learner has after `updates` updates. Integer tensors are not averaged."""
        decay = math.exp((self._updates - updates) / self._span)
        self._updates = updates
        self.tensors = {
            name: np.asarray(new + decay * (self.tensors.get(name, new) - new)) if new.dtype.kind == "f" else new
            for name, new in tensors.items()
        }


class Relabelling:
    """Tracks, for each task that learns in hindsight, how its goals are judged and whether that still holds.

    Collectors check a task's `GoalRule` against real episodes. A rule that fails the check gets a `refusal`.
    """

    def __init__(self, names: tuple[str, ...], rules: Mapping[int, GoalRule]) -> None:
        self._names = names
        self._rules = dict(rules)

    def announce(self) -> None:
        """Log which tasks cannot use hindsight, or cannot use it yet."""
        for task, rule in self._rules.items():
            if rule.refusal:
                self._warn_of_refusal(task)
            elif not rule.knows_arrival:
                log.info(f"task '{self._names[task]}' takes no goal of ours, so hindsight waits for a real arrival")

    def rules_for(self, tasks: Iterable[int]) -> tuple[tuple[int, GoalRule], ...]:
        """Return the rules that are still trusted, for those of these tasks that have one."""
        return tuple((task, rule) for task, rule in self._rules.items() if task in tasks and not rule.refusal)

    def take(self, chunk: Transitions) -> tuple[Transitions, list[int]]:
        """Update the rules with what a collector has found.

        Return the chunk, without its relabelled rows if any of them follow a refused rule. Also return the tasks whose
        rules have just been refused, since their earlier relabelled rows may be wrong too.
        """
        refused = []
        for task, found in chunk.goal_rules:
            known = self._rules.get(task)
            if known and not known.refusal:
                self._rules[task] = known.merged(found)
                if self._rules[task].refusal:
                    self._warn_of_refusal(task)
                    refused.append(task)
        if chunk.relabelled:
            tasks = set(chunk.relabelled.tasks)
            if len(self.rules_for(tasks)) < len(tasks):
                chunk = msgspec.structs.replace(chunk, relabelled=None)
        return chunk, refused

    def state(self) -> Any:
        return msgspec.to_builtins(list(self._rules.items()))

    def restore(self, state: Any, except_for: Iterable[int]) -> None:
        saved = msgspec.convert(state, list[tuple[int, GoalRule]])
        self._rules |= {task: rule for task, rule in saved if task in self._rules and task not in except_for}

    def _warn_of_refusal(self, task: int) -> None:
        log.warning(f"task '{self._names[task]}' trains without hindsight: {self._rules[task].refusal}")


class ExternalProgress(msgspec.Struct):
    """What a run remembers about the stored episodes of its external tasks. The dicts are by task name."""

    recordings: int = 0  # how many of the stored episodes have been absorbed
    episode_edits: str | None = None  # a checksum of which episodes were dropped or relabelled at the latest start
    # The first version after each edit of the task's code, as long as the edit is not known to have changed rewards.
    code_edits: dict[str, list[int]] = {}
    first_versions: dict[str, int] = {}  # the first version after the latest edit that has changed the task's rewards


class Training:
    """Connects the learner to the step budget, the balance between tasks, and the published versions."""

    def __init__(
        self,
        config: Config,
        spec: PolicySpec,
        learner: Learner,
        versions: VersionNumbers,
        seconds: Callable[[], float],
        goal_rules: Mapping[int, GoalRule],
        controllers: Controllers = NO_CONTROLLERS,
    ) -> None:
        self.controllers = controllers
        self.config = config
        self.learner = learner
        self.seconds = seconds
        # The same learner, or None for A3C, which has no replay buffer and updates as each gradient arrives.
        self.replay_learner = learner if isinstance(learner, ReplayLearner) else None
        self.pacing = Pacing(config.train, debt=config.train.offline_updates)
        ranges = {index: task.return_range for index, task in enumerate(config.tasks) if task.return_range}
        self.balance = Balance(len(config.tasks), config.train.balance == "success", ranges)
        self.phases = TaskPhases(config)
        self.monitor = Monitor(config)
        self.diagnosis = Diagnosis(config, spec)
        self._horizons = Horizons(config)
        self._relabelling = Relabelling(config.task_names, goal_rules)
        self.spec = spec
        self._versions = versions
        self.external = ExternalProgress()
        self._tickets = 0  # how many pieces of work have been handed out
        self._updates_at: dict[int, int] = {}  # the learner's update count when each version was published
        self._changed_tasks: Sequence[int] = ()  # the tasks that have changed since the saved state
        span = config.eval.averaged_updates
        self._average = WeightAverage(span) if span else None
        self._validation: Validation | None = None
        self._scheduled_at = 0  # the update count at which the learner's schedules were last set
        self.latest: Snapshot  # the newest published version. `begin` publishes the first.

    @property
    def can_learn(self) -> bool:
        """Whether the learner owes updates that it can make now."""
        return self.replay_learner is not None and self.replay_learner.can_learn(self.pacing.debt)

    @property
    def is_over(self) -> bool:
        """Whether the time is up, or all steps are collected and all updates made."""
        minutes = self.config.train.max_minutes
        out_of_time = minutes is not None and self.seconds() >= 60 * minutes
        return out_of_time or (self.pacing.collected_all and not self.can_learn)

    @property
    def steps_left_in_phase(self) -> int:
        return self.phases.steps_left_in_phase(self.pacing.steps)

    def fits_budget(self, experience: Experience) -> bool:
        """Return whether this chunk still fits the step budget. Other collectors may have used it up meanwhile."""
        tasks = {count.task for count in experience.step_counts}
        is_in_phase = tasks <= set(self.phases.collected(self.pacing.steps))
        # A gradient may overshoot the budget, because a user's `GradientClient` is told no limit.
        needed_steps = experience.steps if self.config.off_policy else 1
        return is_in_phase and self.steps_left_in_phase >= needed_steps

    @property
    def progress(self) -> float:
        """The share of the budget that is spent. A deterministic run's schedules must not depend on the time."""
        train = self.config.train
        return train.progress(self.pacing.steps, 0.0 if train.deterministic else self.seconds(), self.learner.updates)

    def demonstrate(self, chunks: list[Chunk]) -> None:
        """Put demonstrations into replay for good. A new offline run first holds a few out, to validate on."""
        assert self.replay_learner  # the config's checks refuse demonstrations for A3C
        if self.config.train.is_offline and not self.learner.updates:
            self._validation = Validation.split_off(chunks)
        self.replay_learner.demonstrate(chunks)

    def begin(self) -> None:
        """Publish the first version of this start. Call this after any saved state has been restored."""
        self._relabelling.announce()
        if self._validation and not self.config.train.is_offline:  # the run goes on online, and uses all its data
            episodes, self._validation = self._validation.episodes, None
            assert self.replay_learner
            self.replay_learner.add_demonstrations(episodes)
        # The first logged rates count from here.
        self.monitor.rates(self.pacing.steps, self.learner.updates, self.seconds())
        self.schedule_learner()
        first = self.publish().version
        for task in self.config.external.intersection(self._changed_tasks):
            self.external.code_edits.setdefault(self.config.task_names[task], []).append(first)

    def learn(self, spare: bool, workers_wait: bool) -> bool:
        """Make a few updates, and return whether any were made. `spare` allows extra updates when none are owed."""
        if self.replay_learner is None:
            return False
        updates = self.replay_learner.learn(self.pacing.debt, workers_wait)
        self.pacing.debt -= updates
        if spare and not updates:
            updates = self.replay_learner.learn(self.pacing.spare, workers_wait)
            self.pacing.spare -= updates
        if self.config.train.is_offline and self.learner.updates >= self._scheduled_at + _UPDATES_PER_SCHEDULE:
            self.schedule_learner()  # no chunk comes in to do that
        return updates > 0

    def check_finite(self) -> None:
        """Raise `RunError` if training has diverged."""
        if culprit := self.learner.not_finite():
            raise RunError(
                f"training diverged by update {self.learner.updates:,}: {culprit} is not finite. The best checkpoint "
                "and the last resume state are untouched. Check it, or lower the learning rates or the rewards' scale."
            )

    def publish(self) -> Snapshot:
        """Snapshot the learner's weights as a new version, which becomes `latest`."""
        self.check_finite()
        self.latest = take_snapshot(
            self._versions.take(), self.spec, self.learner.tensors(), self.pacing.steps, round(self.seconds(), 3)
        )
        self._updates_at[self.latest.version] = self.learner.updates
        if len(self._updates_at) > _REMEMBERED_VERSIONS:
            del self._updates_at[next(iter(self._updates_at))]
        if self._average:
            self._average.add(self.latest.tensors, self.learner.updates)
        return self.latest

    def candidate(self) -> Snapshot:
        """Return a new version to score.

        With `eval.averaged_updates`, it holds the averaged weights, has a number of its own, and never goes to
        collectors.
        """
        latest = self.publish()
        if self._average is None:
            return latest
        return take_snapshot(self._versions.take(), self.spec, self._average.tensors, latest.env_steps, latest.seconds)

    def base_alone(self) -> Snapshot:
        """Return a new version to score, which changes nothing about the base's actions."""
        latest = self.latest
        tensors = latest.tensors | {RESIDUAL_SHARE: np.zeros(1, np.float32)}
        return take_snapshot(self._versions.take(), self.spec, tensors, latest.env_steps, latest.seconds)

    def publish_if_due(self) -> Snapshot:
        """Return the latest version. First publish a new one if enough updates have been made since."""
        updates_since = self.learner.updates - self._updates_at[self.latest.version]
        return self.publish() if updates_since >= self.config.publish_every else self.latest

    def new_work(self, ahead: bool, most_steps: int | None = None) -> Act:
        """Choose the tasks and the seed of a collector's next chunk. `Act` describes both arguments."""
        self._tickets += 1
        tasks = self.balance.draw(self.config.workers.chunk_episodes, self.phases.collected(self.pacing.steps))
        return Act(
            ticket=self._tickets,
            tasks=tasks,
            seed=int(np.random.SeedSequence([self.config.seed, self._tickets]).generate_state(1)[0]),
            progress=self.balance.progress(plateaus_count=_PLATEAUS_FROM < self.progress < _PLATEAUS_UNTIL),
            most_steps=self.steps_left_in_phase if most_steps is None else most_steps,
            random=self.pacing.warming_up and not (self.config.train.init_from or self.spec.base),
            ahead=ahead,
            goal_rules=self._relabelling.rules_for(tasks),
        )

    def absorb_recording(self, recording: Recording, pieces: Iterable[tuple[int, Trajectories]]) -> None:
        """Learn from a client's episode, which `trajectories_of` has cut into `pieces`.

        Only training episodes count against the budget.
        """
        task = self.config.task_names.index(recording.task)
        version = recording.version if recording.version in self._updates_at else self.latest.version
        outcomes = () if recording.purpose == "demonstration" else (recording.outcome(task),)
        for steps, trajectories in pieces:
            experience = Transitions(
                version=version,
                ticket=0,
                step_counts=(StepCount(task, steps),),
                outcomes=outcomes,
                trajectories=trajectories,
            )
            self.absorb(experience, counted=recording.purpose == "training")
            outcomes = ()

    def absorb(self, experience: Experience, counted: bool = True) -> None:
        """Give a chunk to the learner, and count it. `counted` says whether its steps use up the step budget."""
        if experience.version > self.latest.version:
            raise BadMessage(f"version {experience.version} was never published")
        lag = self.learner.updates - self._updates_at.get(experience.version, 0)
        if self.replay_learner and isinstance(experience, Transitions):
            experience, refused = self._relabelling.take(experience)
            self.replay_learner.forget(refused, only_relabelled=True)
        self.learner.take(experience, lag)
        self.pacing.add_steps(experience.steps, counted, self._update_share())
        self.balance.record(experience.step_counts, experience.outcomes, self.seconds())
        self.monitor.record(experience, self.latest.version - experience.version, lag)
        if counted and isinstance(experience, Transitions):
            self.diagnosis.add(experience, self.progress)
            if experience.trajectories:
                has_success_flag = [tally.success is not None for tally in self.balance.tallies]
                self._horizons.add(experience.trajectories, self.progress, has_success_flag)
        self.schedule_learner()

    def metrics(self) -> Row:
        """Return a row of metrics. docs/reference/metrics.md defines each key."""
        steps = self.pacing.steps
        updates = self.learner.updates
        seconds = self.seconds()
        learned = self.learner.metrics()
        position = {
            "env_steps": steps,
            "seconds": round(seconds, 3),
            "updates": updates,
            "version": self.latest.version,
        }
        tasks = {
            name: collected | learned.get("tasks", {}).get(name, {})
            for name, collected in self.monitor.by_task(self.balance.tallies, seconds).items()
        }
        for task, record in zip(tasks.values(), self.diagnosis.records, strict=True):
            task |= {"findings": list(record.findings.values())} if record.findings else {}
        if self._validation and not self.learner.not_finite():
            policy = Policy(take_snapshot(0, self.spec, self.learner.tensors()), self.config.network)
            learned["validation_error"] = self._validation.error(policy)
        rates = self.monitor.rates(steps, updates, seconds)
        return position | rates | {"debt": round(self.pacing.debt, 1)} | learned | {"tasks": tasks}

    def state(self) -> dict[str, Any]:
        """Return the plain values that a resumed run needs."""
        return {
            "steps": self.pacing.steps,
            "debt": self.pacing.debt,
            "tickets": self._tickets,
            "tallies": msgspec.to_builtins(self.balance.tallies),
            "goal_rules": self._relabelling.state(),
            "diagnosis": msgspec.to_builtins(self.diagnosis.records),
            "horizons": msgspec.to_builtins(self._horizons.records),
            **msgspec.to_builtins(self.external),
        }

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a resumed run needs."""
        return self.learner.state() | (self._validation.state() if self._validation else {})

    def restore(self, values: Mapping[str, Any], arrays: Arrays, changed: Sequence[int]) -> None:
        """Load a saved state, without the experience of the tasks whose code has `changed` since.

        `StoredEpisodes` gives external tasks their rows afterwards, whether or not those tasks have changed.
        """
        self.learner.restore(arrays)
        if self.replay_learner:
            self.replay_learner.forget(changed)
        self._relabelling.restore(values["goal_rules"], except_for=changed)
        self.pacing.steps = values["steps"]
        train = self.config.train
        self.pacing.debt = max(train.offline_updates - self.learner.updates, 0) if train.is_offline else values["debt"]
        self._validation = None if changed else Validation.restore(arrays)
        self._tickets = values["tickets"]
        self.external = msgspec.convert(values, ExternalProgress)
        self._changed_tasks = changed
        records = msgspec.convert(values.get("diagnosis", []), list[TaskRecord])
        self.diagnosis.restore({task: record for task, record in enumerate(records) if task not in changed})
        for task, horizon in enumerate(msgspec.convert(values.get("horizons", []), list[HorizonRecord])):
            if task not in changed:
                self._horizons.records[task] = horizon
        self.balance.restore(msgspec.convert(values["tallies"], list[TaskTally]))

    def _update_share(self) -> float:
        """Return the factor on `train.updates_per_step`, which is 1 unless tasks are collected in phases.

        In a sequence of phases, a solved task cannot leave its steps to other tasks. It gets fewer updates instead.
        """
        if not self.phases.boundaries:
            return 1.0
        weights = self.balance.weights()
        return max((weights[task] for task in self.phases.collected(self.pacing.steps)), default=1.0)

    def schedule_learner(self) -> None:
        """Tell the learner how to weigh the tasks, and how far its schedules have run.

        The schedules start again in each phase, so that a late task learns as an early task does.
        """
        self._scheduled_at = self.learner.updates
        steps = self.pacing.steps
        progress = self.phases.progress(steps)
        if progress is None:
            progress = self.progress
        else:  # while a task still fails, its learning rate and entropy should not decay in full
            rates = (self.balance.tallies[task].success for task in self.phases.collected(steps))
            lowest_success = min((rate for rate in rates if rate is not None), default=1.0)
            progress *= max(lowest_success, STUCK_SUCCESS)
        if self.replay_learner:
            self.replay_learner.lengthen_horizons(self._horizons.growth)
            self.replay_learner.retain(self.phases.are_over(steps))
        self.learner.schedule(self.phases.batch_shares(steps, self.balance.weights()), min(progress, 1.0))
