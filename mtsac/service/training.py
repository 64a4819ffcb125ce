"""The learner's side of a run: takes experience in, paces updates, and publishes versions."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from mtsac.agents.learner import Learner
from mtsac.errors import BadMessage, RunError
from mtsac.records.experience import Experience, Recording, StepCount, Trajectories, Transitions
from mtsac.records.goal_rule import GoalRule
from mtsac.records.snapshot import Snapshot, Tensors, take_snapshot
from mtsac.records.spec import PolicySpec
from mtsac.replay.episodes import Episode, trajectories_in_slices
from mtsac.service.monitor import Monitor
from mtsac.service.pacing import STUCK_SUCCESS, Balance, Pacing, TaskPhases, TaskTally
from mtsac.settings.schema import Config
from mtsac.store.logs import Row
from mtsac.store.resume import Arrays, VersionNumbers
from mtsac.wire.messages import Act

log = logging.getLogger(__name__)


class Average:
    """Over about `span` updates. It is not saved: a resumed run begins it anew."""

    def __init__(self, span: int) -> None:
        self.tensors: Tensors = {}
        self._span, self._updates = span, 0

    def add(self, tensors: Tensors, updates: int) -> None:
        kept, self._updates = math.exp((self._updates - updates) / self._span), updates
        self.tensors = {
            name: np.asarray(new + kept * (self.tensors.get(name, new) - new)) if new.dtype.kind == "f" else new
            for name, new in tensors.items()
        }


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


_REMEMBERED_VERSIONS = 10_000


class Training:
    def __init__(
        self,
        config: Config,
        spec: PolicySpec,
        learner: Learner,
        versions: VersionNumbers,
        seconds: Callable[[], float],
        goal_rules: Mapping[int, GoalRule],
    ) -> None:
        self.config, self.learner, self.seconds = config, learner, seconds
        self.pacing = Pacing(config.train, debt=config.train.offline_updates)
        ranges = {index: task.return_range for index, task in enumerate(config.tasks) if task.return_range}
        self.balance = Balance(len(config.tasks), config.train.balance == "success", ranges)
        self.turns = TaskPhases(config)
        self.monitor, self._relabelling = Monitor(config), Relabelling(config.task_names, goal_rules)
        self.spec, self._versions = spec, versions
        self._tickets = self.recordings = 0  # the second counts those of the run's journal that replay has had
        self._updates_at: dict[int, int] = {}  # by version
        self._changed: Sequence[int] = ()  # the tasks that have changed since the saved state
        self._first_versions: dict[str, int] = {}  # by task: the first that was published after its latest change
        self._average = Average(span) if (span := config.eval.averaged_updates) else None
        self.latest: Snapshot

    @property
    def over(self) -> bool:
        minutes = self.config.train.max_minutes
        out_of_time = minutes is not None and self.seconds() >= 60 * minutes
        return out_of_time or (self.pacing.collected_all and not self.learner.can_learn(self.pacing.debt))

    @property
    def room(self) -> int:
        return self.turns.room(self.pacing.steps)

    def admits(self, experience: Experience) -> bool:
        """Others may have used up what it was allowed. A gradient may be from a user's loop, which knows no limit."""
        in_turn = {span.task for span in experience.step_counts} <= set(self.turns.collected(self.pacing.steps))
        return in_turn and self.room >= (experience.steps if self.config.off_policy else 1)

    def begin(self) -> None:
        self._relabelling.announce()
        self.monitor.rates(self.pacing.steps, self.learner.updates, self.seconds())
        self._schedule_learner()
        first = self.publish().version
        self._first_versions |= {self.config.task_names[task]: first for task in self._changed}

    def learn(self, spare: bool = False) -> bool:
        """`spare`: it may go on when nothing is owed."""
        done = self.learner.learn(self.pacing.debt)
        self.pacing.debt -= done
        if spare and not done:
            done = self.learner.learn(self.pacing.spare)
            self.pacing.spare -= done
        return done > 0

    def check_finite(self) -> None:
        if culprit := self.learner.not_finite():
            raise RunError(
                f"training diverged by update {self.learner.updates:,}: {culprit} is not finite. The best checkpoint "
                "and the last resume state are untouched. Check it, or lower the learning rates or the rewards' scale."
            )

    def publish(self) -> Snapshot:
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
        """A new version to score. An averaged one has a number of its own, and never goes to collectors."""
        latest = self.publish()
        if self._average is None:
            return latest
        return take_snapshot(self._versions.take(), self.spec, self._average.tensors, latest.env_steps, latest.seconds)

    def recent(self) -> Snapshot:
        """The latest version, published anew if the learner has moved far enough."""
        moved = self.learner.updates - self._updates_at[self.latest.version]
        return self.publish() if moved >= self.config.train.publish_every else self.latest

    def new_work(self, ahead: bool, most_steps: int | None = None) -> Act:
        self._tickets += 1
        tasks = self.balance.draw(self.config.workers.chunk_episodes, self.turns.collected(self.pacing.steps))
        return Act(
            ticket=self._tickets,
            tasks=tasks,
            seed=int(np.random.SeedSequence([self.config.seed, self._tickets]).generate_state(1)[0]),
            progress=self.balance.progress(),
            most_steps=self.room if most_steps is None else most_steps,
            random=self.pacing.warming_up and self.config.train.init_from is None,
            ahead=ahead,
            goal_rules=self._relabelling.rules_for(tasks),
        )

    def absorb_recording(self, recording: Recording) -> None:
        """Learn from a loop's episode. Only training episodes count against the budget."""
        task, parts = self.config.task_names.index(recording.task), recording.observations
        if recording.version is not None and recording.version < self._first_versions.get(recording.task, 0):
            return  # it has waited in an outbox since before its task changed
        by_name = (dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True))
        seen = parts.get("", by_name)
        episode = Episode(
            list(seen), recording.actions, recording.rewards, recording.terminated, recording.success, recording.expert
        )
        version = recording.version if recording.version in self._updates_at else self.latest.version
        outcomes = () if recording.purpose == "demonstration" else (recording.outcome(task),)
        for steps, trajectory in trajectories_in_slices(self.spec, task, episode, self.config.sac.discount):
            trajectories = Trajectories.join([trajectory], self.spec.byte_size)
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
        if experience.version > self.latest.version:
            raise BadMessage(f"version {experience.version} was never published")
        lag = self.learner.updates - self._updates_at.get(experience.version, 0)
        if isinstance(experience, Transitions):
            experience, refused = self._relabelling.take(experience)
            self.learner.forget(refused, only_relabelled=True)
        self.learner.take(experience, lag)
        self.pacing.add_steps(experience.steps, counted, self._need())
        self.balance.record(experience.step_counts, experience.outcomes, self.seconds())
        self.monitor.see(experience, self.latest.version - experience.version, lag)
        self._schedule_learner()

    def metrics(self) -> Row:
        """docs/reference/metrics.md defines each key."""
        steps, updates, seconds, learned = (
            self.pacing.steps,
            self.learner.updates,
            self.seconds(),
            self.learner.metrics(),
        )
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
        rates = self.monitor.rates(steps, updates, seconds)
        return position | rates | {"debt": round(self.pacing.debt, 1)} | learned | {"tasks": tasks}

    def state(self) -> dict[str, Any]:
        counts = {
            "steps": self.pacing.steps,
            "debt": self.pacing.debt,
            "tickets": self._tickets,
            "recordings": self.recordings,
            "first_versions": self._first_versions,
        }
        return counts | {"tallies": msgspec.to_builtins(self.balance.tallies), "goal_rules": self._relabelling.state()}

    def restore(self, values: Mapping[str, Any], arrays: Arrays, changed: Sequence[int]) -> None:
        """What the tasks whose code has `changed` gave before is left out."""
        self.learner.restore(arrays)
        self.learner.forget(changed)
        self._relabelling.restore(values["goal_rules"], except_for=changed)
        self.pacing.steps, self.pacing.debt, self._tickets = values["steps"], values["debt"], values["tickets"]
        self.recordings, self._first_versions, self._changed = values["recordings"], values["first_versions"], changed
        self.balance.restore(msgspec.convert(values["tallies"], list[TaskTally]))

    def _need(self) -> float:
        """In a sequence a solved task cannot leave its share to others, so it gets fewer updates instead."""
        weights, tasks = self.balance.weights(), self.turns.collected(self.pacing.steps) if self.turns.changes else []
        return max((weights[task] for task in tasks), default=1.0)

    def _schedule_learner(self) -> None:
        """Each turn has the whole of the schedules, so that a late task learns as an early one does."""
        train, steps = self.config.train, self.pacing.steps
        if (progress := self.turns.progress(steps)) is None:
            progress = train.progress(steps, 0.0 if train.deterministic else self.seconds())
        else:  # a task that still fails has nothing to settle into
            rates = (self.balance.tallies[task].success for task in self.turns.collected(steps))
            progress *= max(min((rate for rate in rates if rate is not None), default=1.0), STUCK_SUCCESS)
        self.learner.retain(self.turns.are_over(steps))
        self.learner.schedule(self.turns.shares(steps, self.balance.weights()), min(progress, 1.0))
