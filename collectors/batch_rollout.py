"""Training in a batched simulator. Its members' episodes go on from one turn to the next."""

import math
import secrets
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from collectors.exploration import Explorers
from collectors.members import Episodes
from collectors.worker import Heartbeat
from mtsac.acting.policy import Policy
from mtsac.envs.info_keys import Mask
from mtsac.envs.pool import EnvPool
from mtsac.envs.vector.simulator import Steps, as_array
from mtsac.errors import Unstable
from mtsac.records.experience import StepCount, Trajectories
from mtsac.records.scores import Outcome, Start
from mtsac.replay.episodes import decisions_of
from mtsac.spaces.features import Floats, packed
from mtsac.wire.messages import Act

_USUAL_EPISODE_STEPS = 1000  # over which first episodes are staggered, where a batch states no time limit


class Decisions(NamedTuple):
    """An entry for each member. Those that are `complete` become rows."""

    complete: Mask
    episode: np.ndarray
    features: Floats
    actions: Floats
    rewards: np.ndarray
    earlier_return: np.ndarray
    reached: Floats
    terminated: Mask
    shown: Mask


class BatchRollout:
    """Collects from a batched simulator. With `turn_steps` of None, each member plays one whole episode a turn.

    Otherwise the members' first episodes are cut at evenly spread lengths. In step, all members would fall over at the
    start, and lie there for thousands of updates. Staggered, some member is always near an episode's start.
    """

    def __init__(self, task: int, pool: EnvPool, policy: Policy, turn_steps: int | None, heartbeat: Heartbeat) -> None:
        self._task, self._pool, self._config, self._policy, self._heartbeat = task, pool, pool.config, policy, heartbeat
        self.simulator, self._observe = pool.simulator(task), policy.spec.layout.rows(task)
        # Long enough that few n-step sums are cut short.
        least = 2 * self._config.sac.n_step * self._config.policy.action_repeat
        self._turn = turn_steps and max(math.ceil(turn_steps / self.simulator.members), least)
        self._log: list[Decisions] = []
        self._solved: list[int] = []
        self._is_running = self._has_begun = False
        # It outlasts the cut of a first episode: rewards are scaled by these sums, as they are in whole episodes.
        self._discounted = np.zeros(self.simulator.members)

    def take_turn(self, work: Act, rng: np.random.Generator, most_steps: int) -> tuple[StepCount, list[Outcome]]:
        self._progress, self._outcomes = work.progress[self._task], list[Outcome]()
        taken, info = 0, {key: list[float]() for key in self._config.log.info}
        if not (self._is_running and self._turn):
            self._reset(rng)
        for _ in range(self._turn or self._config.train.episode_steps):
            if taken == most_steps or not self._playing.any():
                break
            steps = self.simulator.step(self._decide(work.random))
            taken += self._record(steps, most_steps - taken)
            for key, values in info.items():
                with suppress(KeyError, TypeError, ValueError):  # not in this step, or not a number
                    given = as_array(steps.info[key])[steps.real & steps.info.get(f"_{key}", True)]
                    values += [mean] if given.size and math.isfinite(mean := float(given.mean())) else []
            self._heartbeat()
            if self._turn and not self._is_running:
                self._reset(rng)
        means = {key: math.fsum(values) / len(values) for key, values in info.items() if values}
        return StepCount(self._task, taken, means), self._outcomes

    def take_trajectories(self) -> Trajectories | None:
        """A piece for each run of rows that are of one episode."""
        log, solved, self._log, self._solved = self._log, self._solved, [], []
        if not (log and (complete := np.transpose([one.complete for one in log])).any()):
            return None
        rows = Decisions(*(np.swapaxes(column, 0, 1)[complete] for column in zip(*log, strict=True)))
        lasts = np.flatnonzero(np.diff(rows.episode, append=0))
        lengths, episodes = np.diff(lasts, prepend=-1), rows.episode[lasts]
        features = np.insert(rows.features, lasts + 1, rows.reached[lasts], axis=0)
        return Trajectories(
            (self._task,) * len(lasts),
            tuple(lengths.tolist()),
            tuple(rows.terminated[lasts].tolist()),
            *packed(features, self._policy.spec.byte_size),
            rows.actions.astype(np.float32),
            rows.rewards.astype(np.float32),
            rows.shown,
            tuple(episodes.tolist()),
            tuple(np.isin(episodes, solved).tolist()),
            tuple(rows.earlier_return[lasts + 1 - lengths].tolist()),
        )

    def _reset(self, rng: np.random.Generator) -> None:
        start = Start(self._config.start_seed, self._pool.suite_of[self._task].training_goal(rng))
        self._features = self._observe(
            self.simulator.reset(None if self._has_begun and self._turn else start.reset_seed)
        )
        members, self._is_running = self.simulator.members, True
        self._episodes, self._playing = Episodes(self._task, members), np.ones(members, bool)
        self._explorers = Explorers(members, self._config.train, self._policy, int(rng.integers(2**63)))
        self._explorers.begin(np.arange(members), self._progress)
        self._keys = 1 + secrets.randbelow(10**15) + np.arange(members)
        self._has_begun, self._limits = True, np.full(members, self._config.train.episode_steps)
        if self._turn and self.simulator.can_reset_some:
            length, repeat = self.simulator.time_limit or _USUAL_EPISODE_STEPS, self._config.policy.action_repeat
            # The last member's first episode is whole.
            decisions = np.ceil(min(length, self._limits[0]) * np.arange(1, members) / members / repeat)
            self._limits[:-1] = np.minimum(repeat * decisions, self._limits[0])

    def _decide(self, random: bool) -> np.ndarray:
        """Choose new actions only where the action repeat has ended. Return each member's action."""
        head, steps = self._policy.head, self._episodes.steps
        due = steps % self._config.policy.action_repeat == 0
        noise = self._explorers.noise(due)
        with np.errstate(all="ignore"):  # a member that has broken goes on until its episode ends
            if random:
                decisions = head.at_random(noise)
            else:
                outputs = self._policy.outputs(self._features, self._task)
                outputs[:, : head.size] += self._explorers.push(steps, self._progress)
                decisions = head.explore(outputs, noise)
        fresh: tuple[Any, ...] = self._features, decisions, np.zeros(len(due)), np.zeros(len(due), bool), 0 * decisions
        if not due.all():
            fresh = tuple(np.where(due, new.T, old.T).T for new, old in zip(fresh, self._held, strict=True))
        self._held: tuple[Any, ...] = fresh
        return self._policy.to_members(self._task, self._held[1])

    def _record(self, steps: Steps, most_steps: int) -> int:
        """Return how many members' steps count."""
        (features, actions, rewards, shown, executed_sum), episodes = self._held, self._episodes
        self._features = reached = self._observe(steps.observations)
        if steps.last is not None or steps.blind:
            # Nothing is bootstrapped from a terminal step, so its row stands without a last observation.
            reached = reached.copy()
            reached[steps.ended] = features[steps.ended] if steps.blind else self._observe(steps.last)
        executed = actions
        if steps.correction:
            (helped, corrections), executed = steps.correction, actions.copy()
            executed[helped], shown = decisions_of(self._policy.spec, self._task, corrections), shown | helped
        executed_sum = executed_sum + executed
        counts = episodes.add(steps, steps.real & self._playing, features, executed, reached)
        if episodes.void.all():
            raise Unstable("every member has met a number that is not finite")
        repeat = self._config.policy.action_repeat
        rewards = rewards + np.where(counts, steps.rewards, 0) / repeat
        self._held = features, actions, rewards, shown, executed_sum
        if shown.any():  # a corrected row has the mean of the actions that were executed over its repeat
            actions = np.where(shown[:, None], executed_sum / ((episodes.steps - 1) % repeat + 1)[:, None], actions)
        cut = ~steps.ended & (episodes.steps >= self._limits)
        complete = counts & (steps.ended | cut | (episodes.steps % repeat == 0))
        earlier = self._discounted
        self._discounted = np.where(complete, self._config.sac.discount * earlier + rewards, earlier)
        if (count := np.count_nonzero(counts)) > most_steps:
            complete &= np.cumsum(counts) <= most_steps
        if steps.blind:
            complete &= steps.terminated | ~steps.ended
        self._log.append(
            Decisions(complete, self._keys, features, actions, rewards, earlier, reached, steps.terminated, shown)
        )
        if len(over := np.flatnonzero((steps.ended | cut) & self._playing)):
            self._end(over, cut)
        return min(int(count), most_steps)

    def _end(self, over: np.ndarray, cut: Mask) -> None:
        episodes, limit = self._episodes, self._config.train.episode_steps
        whole = over[~cut[over] | (self._limits[over] == limit)]  # a staggered first episode has no outcome
        self._outcomes += episodes.outcomes(whole, cut)
        self._solved += self._keys[over[(episodes.success[over] > 0) & ~episodes.void[over]]].tolist()
        episodes.restart(over)
        self._explorers.begin(over, self._progress)
        self._keys = self._keys.copy()
        self._keys[over], self._discounted[whole] = self._keys.max() + 1 + np.arange(len(over)), 0
        self._playing[over], self._limits[over] = bool(self._turn), limit
        if cut.any() and self._turn and self.simulator.can_reset_some:
            self._features = self._features.copy()  # the log holds the old array
            self._features[cut] = self._observe(self.simulator.reset_some(cut))
        elif cut.any():
            self._is_running = False  # so the whole batch is reset
