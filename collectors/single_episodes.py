"""Collects from single environments, whose episodes run side by side and share each forward pass."""

import numpy as np

from collectors.worker import TASK_ERRORS, fault_of
from mtsac.acting.actor import PolicyActor
from mtsac.acting.exploration import Explorer
from mtsac.acting.policy import Policy
from mtsac.acting.rollout import TrainingRollout
from mtsac.envs.env import send_heartbeat
from mtsac.envs.gym_env import GymEnv
from mtsac.envs.interface import EnvList
from mtsac.envs.pool import EnvPool
from mtsac.errors import NOT_FAULTS, Unstable, first_line
from mtsac.records.experience import Fault, Trajectories, Trajectory, Transitions
from mtsac.records.goal_rule import GoalRule
from mtsac.records.scores import Start
from mtsac.replay.episodes import TrajectoryBuilder
from mtsac.replay.hindsight import Hindsight
from mtsac.wire.messages import Act


class SingleEpisodes:
    """Runs an episode in each of its slots. One that outlasts its slice pauses, until its task is next asked for."""

    def __init__(self, pool: EnvPool, policy: Policy, slots: int, explores: bool = True) -> None:
        config = self._config = pool.config
        self._pool, self._envs = pool, EnvList(slots, config.log.info)
        backgrounds = [suite.background for suite in pool.suite_of]
        settings = config.train if explores else None
        self._explorer = Explorer(slots, policy.head, np.random.default_rng(0), settings, backgrounds)
        self._actor = PolicyActor(policy, [0] * slots, self._explorer, for_replay=True)
        pays_at_decisions = [suite.pays_at_decisions for suite in pool.suite_of]
        self._builder = TrajectoryBuilder(policy.spec, config.sac.discount, pays_at_decisions)
        # A run that only imitates gains nothing from the steps that no score would count.
        stop_at_success = config.only_imitates and config.eval.stop_at_success
        self._rollout = TrainingRollout(
            self._envs, self._actor, config.train.episode_steps, self._builder.add, stop_at_success
        )
        self._paused: list[int] = []  # slots, the longest paused first
        self._hindsight: dict[int, Hindsight] = {}  # by slot

    def collect(self, work: Act, policy: Policy, rng: np.random.Generator, slice_steps: int | None) -> Transitions:
        """Play a slice of an episode for each of the work's tasks. Without `slice_steps`, play whole episodes."""
        rollout, faults = self._rollout, list[Fault]()
        self._actor.policy = policy
        self._explorer.rng, self._explorer.progress, self._explorer.is_random = rng, work.progress, work.random
        slots = self._choose_slots(work, rng, faults)
        chosen = np.isin(np.arange(len(rollout.running)), slots)

        steps_left = work.most_steps
        while steps_left:
            which = chosen & rollout.running
            if slice_steps:
                which &= rollout.unreported_steps < slice_steps
            if not np.count_nonzero(which):
                break
            steps_left -= rollout.step(which, steps_left)

        slots = [slot for slot in slots if self._has_worked(slot, faults)]
        trajectories = self._builder.take()
        rules = dict(work.goal_rules)
        relabelled = self._relabel(slots, trajectories, rules, rng) if trajectories else []
        tasks = self._actor.tasks.tolist()
        ended = [slot for slot in slots if not rollout.running[slot]]
        reported = [slot for slot in slots if slot in ended or rollout.unreported_steps[slot]]
        chunk = Transitions(
            version=policy.version,
            ticket=work.ticket,
            step_counts=tuple(rollout.take_step_count(tasks[slot], [slot]) for slot in reported),
            outcomes=tuple(rollout.outcomes(tasks[slot], [slot])[0] for slot in ended),
            faults=tuple(faults),
            trajectories=trajectories,
            relabelled=Trajectories.join(relabelled, policy.spec.byte_size) if relabelled else None,
            goal_rules=tuple(pair for pair in rules.items() if pair not in work.goal_rules),
        )
        for slot in slots:
            if slice_steps and slot not in ended:
                self._paused.append(slot)
            else:
                self._pool.give_back(tasks[slot], self._envs.envs.pop(slot))
        return chunk

    def _choose_slots(self, work: Act, rng: np.random.Generator, faults: list[Fault]) -> list[int]:
        """Return a slot for each of the work's tasks: a paused episode of that task, or else a new one."""
        slots = []
        for task in work.tasks:
            slot = next((slot for slot in self._paused if self._actor.tasks[slot] == task), None)
            if slot is not None:
                self._paused.remove(slot)
                slots.append(slot)
                continue
            slot = next(slot for slot in range(len(self._actor.tasks)) if slot not in self._envs.envs)
            try:
                self._begin(slot, task, rng, relabels=task in dict(work.goal_rules))
                slots.append(slot)
            except TASK_ERRORS:
                faults.append(fault_of(task))
                if slot in self._envs.envs:
                    self._pool.discard(self._envs.envs.pop(slot))
            send_heartbeat()
        return slots

    def _begin(self, slot: int, task: int, rng: np.random.Generator, relabels: bool) -> None:
        config, actor = self._config, self._actor
        start = Start(config.start_seed, self._pool.suite_of[task].training_goal(rng))
        env = self._envs.envs[slot] = self._pool.take(task)
        self._hindsight.pop(slot, None)
        if relabels and isinstance(env, GymEnv):
            self._hindsight[slot] = Hindsight(task, env.record(), actor.policy.spec, config.sac.hindsight)
        self._envs.reset(slot, env, start)
        is_this_slot = np.arange(len(actor.tasks)) == slot
        actor.assign(np.where(is_this_slot, task, actor.tasks).tolist())
        self._rollout.begin(is_this_slot)

    def _has_worked(self, slot: int, faults: list[Fault]) -> bool:
        """Return whether the slot's episode can be used. If not, add its fault, and drop its steps and environment."""
        rollout, task = self._rollout, int(self._actor.tasks[slot])
        try:
            self._envs.raise_error(slot)
            if rollout.void[slot] and not self._actor.steps[slot]:  # nothing can be learned from such a task
                raise self._envs.errors.get(slot) or Unstable(
                    "an episode's first step has an observation, an action or a reward that is not finite"
                )
        except TASK_ERRORS:
            faults.append(fault_of(task))
            self._builder.drop(int(rollout.episode_keys[slot]))
            rollout.take_step_count(task, [slot])
            self._pool.discard(self._envs.envs.pop(slot))
            return False
        return True

    def _relabel(
        self, slots: list[int], played: Trajectories, rules: dict[int, GoalRule], rng: np.random.Generator
    ) -> list[Trajectory]:
        """Return the new steps again, towards other goals. Update `rules` with what those steps have shown."""
        actions = dict(zip(played.episodes, np.split(played.actions, np.cumsum(played.lengths)[:-1]), strict=True))
        relabelled: list[Trajectory] = []
        for slot in slots:
            task, episode = int(self._actor.tasks[slot]), int(self._rollout.episode_keys[slot])
            rule = rules.get(task)
            if slot not in self._hindsight or episode not in actions or not rule or rule.refusal:
                continue
            try:
                relabeler = self._pool.relabeler(task, rule.batched)
                found, rules[task] = self._hindsight[slot].relabel(actions[episode], relabeler, rule, rng)
                relabelled += found
            except NOT_FAULTS:
                raise
            except Exception as error:
                rules[task] = rule.refused(f"relabelling raised {first_line(error)}")
            send_heartbeat()
        return relabelled
