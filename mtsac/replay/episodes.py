"""The one way from steps to replay, whoever acted in them.

a rollout's steps --------------+
                                +--> TrajectoryBuilder --> Trajectories --> n-step rows (rows.py)
an Episode --> steps_of --------+
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mtsac.acting.controllers import NO_CONTROLLERS, Advice, Controllers, advice_over
from mtsac.acting.rollout import LARGEST_REWARD
from mtsac.errors import Unstable
from mtsac.records.episode import Episode
from mtsac.records.experience import LeadIn, Steps, Trajectories, join_lead_ins
from mtsac.records.spec import PolicySpec
from mtsac.spaces import trees
from mtsac.spaces.features import packed

_FEATURES_AT_ONCE = 2**24  # of a long episode's features, so many are in memory together
_STEP_COLUMNS = Steps._fields.index("features")  # the columns before this one have a row for every entry


class TrajectoryBuilder:
    """Gathers steps, and folds those of each held action into one decision.

    A decision's action is the mean of the actions that were executed, and it is an expert's if any of those was. Its
    reward is the sum over its steps, divided by `policy.action_repeat`. In the tasks of `pays_at_decisions`, it is
    the reward of its last step.

    A task that ends at its success, and pays on the steps before, pays a policy for putting that success off. The
    successful step therefore earns at least twice what the step before it would earn if it went on for ever.
    """

    def __init__(self, spec: PolicySpec, discount: float, pays_at_decisions: Sequence[bool] = ()) -> None:
        self._spec, self._discount = spec, discount
        self._horizon = 1 / max(1 - discount, 1e-3)  # in decisions
        self._pays_at_decisions = np.array(pays_at_decisions or [False] * len(spec.task_names))
        self._steps: list[Steps] = []
        self._dropped: list[int] = []
        self._returns: dict[int, tuple[int, float]] = {}  # by slot: an episode's key, and its discounted sum so far
        self._last_rewards: dict[int, tuple[int, float]] = {}  # by slot: an episode's key, and its latest reward
        self._lead_ins: dict[int, tuple[int, LeadIn]] = {}  # by slot: an episode's key, and its latest decisions

    def add(self, steps: Steps) -> None:
        self._steps.append(steps)

    def drop(self, episode: int) -> None:
        """Leave out what has been added of this episode since the last `take`."""
        self._dropped.append(episode)

    def take(self) -> Trajectories | None:
        """Return a trajectory for each episode that has new decisions. An action that is still held waits."""
        if not self._steps:
            return None
        steps, feature_rows = self._sorted_steps()
        solved = steps.episodes[steps.solved]
        is_last = steps.ends_decision | _is_before_a_change(steps.slots, steps.episodes)
        lasts = np.flatnonzero(is_last)
        sizes = np.diff(lasts, prepend=-1)
        self._keep_waiting(steps, lasts, sizes)
        stored = steps.is_stored[lasts]
        if not stored.any():
            return None

        firsts = lasts + 1 - sizes
        actions = np.add.reduceat(steps.decisions, firsts) / sizes[:, None].astype(np.float32)
        expert = np.logical_or.reduceat(steps.expert, firsts)
        rewards = np.where(
            self._pays_at_decisions[steps.tasks[lasts]],
            steps.rewards[lasts] / steps.counts[lasts],
            np.add.reduceat(steps.rewards, firsts) / self._spec.acting.action_repeat,
        )
        entries, rewards = lasts[stored], rewards[stored].astype(np.float32)

        ends = np.flatnonzero(_is_before_a_change(steps.slots[entries], steps.episodes[entries]))
        lengths, final = np.diff(ends, prepend=-1), entries[ends]
        last_features = steps.next_features[feature_rows[final]]
        features = np.insert(steps.features[feature_rows[entries]], ends + 1, last_features, axis=0)
        actions = actions[stored].astype(np.float32)
        slots, episodes = steps.slots[final], steps.episodes[final]
        is_solved = np.isin(episodes, solved)
        self._make_success_pay(rewards, ends, slots, episodes, is_solved & steps.terminated[final])
        return Trajectories(
            tuple(steps.tasks[final].tolist()),
            tuple(lengths.tolist()),
            tuple(steps.terminated[final].tolist()),
            *packed(features, self._spec.byte_size),
            actions,
            rewards,
            expert[stored],
            tuple(episodes.tolist()),
            tuple(is_solved.tolist()),
            self._earlier_returns(slots, episodes, rewards, lengths),
            **self._take_lead_ins(slots, episodes, features, actions, lengths),
        )

    def _sorted_steps(self) -> tuple[Steps, np.ndarray]:
        """Join what has been added, slot by slot. Also return each entry's row in `features`, which are not moved."""
        steps = Steps(*map(np.concatenate, zip(*self._steps, strict=True)))
        is_wanted = steps.counts > 0
        if self._dropped:
            is_wanted &= ~np.isin(steps.episodes, self._dropped)
        self._steps, self._dropped = [], []
        wanted = np.flatnonzero(is_wanted)
        order = wanted[np.argsort(steps.slots[wanted], kind="stable")]
        feature_rows = np.cumsum(steps.is_stored) - 1
        sorted_columns = (column[order] for column in steps[:_STEP_COLUMNS])
        return Steps(*sorted_columns, *steps[_STEP_COLUMNS:]), feature_rows[order]

    def _keep_waiting(self, steps: Steps, lasts: np.ndarray, sizes: np.ndarray) -> None:
        """Put back the entries of each slot's latest decision, if its action is still being held."""
        is_waiting = ~steps.ends_decision[lasts] & _is_before_a_change(steps.slots[lasts])
        if is_waiting.any():
            entries = is_waiting.repeat(sizes)
            no_features = steps.features[:0]
            self.add(Steps._make([*(column[entries] for column in steps[:_STEP_COLUMNS]), no_features, no_features]))

    def _make_success_pay(
        self,
        rewards: np.ndarray,
        ends: np.ndarray,
        slots: np.ndarray,
        episodes: np.ndarray,
        ends_in_success: np.ndarray,
    ) -> None:
        """Raise, in place, the last reward of each trajectory that ends its episode with a success."""
        for index in np.flatnonzero(ends_in_success):
            end, start = ends[index], ends[index - 1] + 1 if index else 0
            known_episode, known_reward = self._last_rewards.get(slots[index], (None, 0.0))
            before = rewards[end - 1] if end > start else known_reward * (known_episode == episodes[index])
            if before > 0:
                rewards[end] = max(rewards[end], 2 * before * self._horizon)
        self._last_rewards.update(
            zip(slots.tolist(), zip(episodes.tolist(), rewards[ends].tolist(), strict=True), strict=True)
        )

    def _take_lead_ins(
        self, slots: np.ndarray, episodes: np.ndarray, features: np.ndarray, actions: np.ndarray, lengths: np.ndarray
    ) -> dict[str, Any]:
        """Return what each trajectory's episode decided just before it. Remember its own last decisions in turn."""
        depth, nothing = self._spec.acting.history - 1, LeadIn(features[:0], actions[:0])
        if not depth:
            return join_lead_ins([nothing], self._spec.byte_size) | {"lead_lengths": (0,) * len(lengths)}
        lead_ins = []
        ends = np.cumsum(lengths).tolist()
        for index, (slot, episode, end) in enumerate(zip(slots.tolist(), episodes.tolist(), ends, strict=True)):
            known_episode, known = self._lead_ins.get(slot, (None, nothing))
            lead_ins.append(known if known_episode == episode else nothing)
            start = end - min(lengths[index], depth)
            own = features[start + index : end + index], actions[start:end]  # each earlier trajectory has a last row
            latest = (np.concatenate(pair)[-depth:] for pair in zip(lead_ins[-1], own, strict=True))
            self._lead_ins[slot] = episode, LeadIn(*latest)
        return join_lead_ins(lead_ins, self._spec.byte_size)

    def _earlier_returns(
        self, slots: np.ndarray, episodes: np.ndarray, rewards: np.ndarray, lengths: np.ndarray
    ) -> tuple[float, ...]:
        """Return the discounted sum of rewards that each trajectory's episode had before it. Replay scales by those."""
        ends = np.cumsum(lengths)
        ages = ends.repeat(lengths) - 1 - np.arange(len(rewards))
        sums = np.add.reduceat(rewards * self._discount**ages, ends - lengths)
        earlier = []
        for slot, episode, own_sum, length in zip(*(x.tolist() for x in (slots, episodes, sums, lengths)), strict=True):
            known_episode, known_sum = self._returns.get(slot, (None, 0.0))
            earlier.append(known_sum if known_episode == episode else 0.0)
            self._returns[slot] = episode, earlier[-1] * self._discount**length + own_sum
        return tuple(earlier)


def steps_of(episode: Episode, spec: PolicySpec, advice: Advice, start: int, stop: int) -> Steps:
    """Turn an episode's steps, from the decision at `start` up to `stop`, into steps for a builder.

    The episode's actions must be flat. `advice` is for the whole episode.
    """
    task, repeat = spec.task_names.index(episode.task), spec.acting.action_repeat
    stop = min(stop, len(episode))
    index, count = np.arange(start, stop), stop - start
    ends_decision = ((index + 1) % repeat == 0) | (index + 1 == len(episode))
    # Features may depend on the decision before, so that one is read too.
    lead_in = [start - repeat] if start else []
    observed = [*lead_in, start, *(index[ends_decision] + 1)]
    features = spec.reader(task).read_sequence(trees.take_rows(episode.observations, observed))[len(lead_in) :]
    for columns, advised in advice:
        # No controller is asked about an episode's last observation, which keeps the advice from the one before.
        features[:, columns] = advised.take(start // repeat + np.arange(len(features)), axis=0, mode="clip")
    decisions = spec.action_format(task).to_decisions(episode.actions[start:stop])
    rewards = np.asarray(episode.rewards[start:stop], float)
    if not (np.isfinite(features).all() and np.isfinite(decisions).all() and (np.abs(rewards) < LARGEST_REWARD).all()):
        raise Unstable("an observation, an action or a reward is not finite")
    return Steps(
        slots=np.zeros(count, int),
        episodes=np.zeros(count, int),  # the key of an episode whose success is known from its first step on
        tasks=np.full(count, task),
        counts=np.ones(count, int),
        decisions=decisions,
        rewards=rewards,
        expert=np.asarray(episode.expert[start:stop], bool),
        terminated=(index + 1 == len(episode)) & episode.terminated,
        solved=np.full(count, bool(episode.success)),
        ends_decision=ends_decision,
        is_stored=ends_decision,
        features=features[:-1],
        next_features=features[1:],
    )


def trajectories_of(
    episode: Episode,
    spec: PolicySpec,
    discount: float,
    pays_at_decisions: bool = False,
    controllers: Controllers = NO_CONTROLLERS,
) -> Iterator[tuple[int, Trajectories]]:
    """Yield an episode of any length as trajectories of a bounded size, each with its number of steps."""
    builder = TrajectoryBuilder(spec, discount, [pays_at_decisions] * len(spec.task_names))
    length = max(_FEATURES_AT_ONCE // spec.feature_size, 16) * spec.acting.action_repeat
    advice = advice_over(episode, spec, controllers)
    for start in range(0, len(episode), length):
        builder.add(steps := steps_of(episode, spec, advice, start, start + length))
        trajectories = builder.take()
        assert trajectories, "an episode's last step ends a decision"
        yield len(steps.counts), trajectories


def _is_before_a_change(*columns: np.ndarray) -> np.ndarray:
    """Mark the last entry of each run of entries that are equal in all of these columns."""
    is_last = np.ones(len(columns[0]), bool)
    is_last[:-1] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return is_last
