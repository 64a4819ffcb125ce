"""Episodes in a batched simulator: all members at once, with no loop over them."""

import zlib

import numpy as np
from msgspec.structs import replace

from collectors.worker import Heartbeat
from mtsac.acting.policy import Policy
from mtsac.envs.info_keys import NO_FLAG, Mask
from mtsac.envs.vector.simulator import Steps, VectorSimulator
from mtsac.records.scores import Outcome, Plan, Start
from mtsac.replay.episodes import LARGEST_REWARD
from mtsac.spaces.features import Floats


class Episodes:
    """What each member's episode has come to so far."""

    def __init__(self, task: int, members: int) -> None:
        self.task, self.steps, self.returns = task, np.zeros(members, int), np.zeros(members)
        self.success = np.full(members, NO_FLAG, np.int8)
        self.void, self.helped = np.zeros((2, members), bool)

    def add(self, steps: Steps, playing: Mask, *numbers: Floats) -> Mask:
        """Return whose steps count. One whose row of any of `numbers` is not finite makes its episode void."""
        finite = np.abs(steps.rewards) < LARGEST_REWARD
        for rows in numbers:
            if not np.isfinite(rows).all():
                finite &= np.isfinite(rows).all(1)
        self.void |= playing & ~finite
        counts: Mask = playing & ~self.void
        self.steps += counts
        np.add(self.returns, steps.rewards, out=self.returns, where=counts)
        np.maximum(self.success, steps.success, out=self.success, where=counts)
        if steps.correction:
            self.helped |= counts & steps.correction[0]
        return counts

    def outcomes(self, which: np.ndarray, cut: Mask) -> list[Outcome]:
        spoilt = self.void | self.helped
        columns = (one[which].tolist() for one in (self.steps, self.returns, self.success, spoilt, self.void, cut))
        return [
            Outcome(self.task, steps, total, None if flag == NO_FLAG else bool(flag) and not spoilt, void, cut)
            for steps, total, flag, spoilt, void, cut in zip(*columns, strict=True)
        ]

    def restart(self, which: np.ndarray) -> None:
        self.success[which] = NO_FLAG
        for column in (self.steps, self.returns, self.void, self.helped):
            column[which] = 0


def play_members(
    simulator: VectorSimulator, policy: Policy, head: int, plan: Plan, task: int, at: Start, count: int,
    heartbeat: Heartbeat, at_random: bool = False,
) -> list[Outcome]:  # fmt: skip
    """The first episode of each of the first so many members, however long the others take."""
    observe, members, rng = policy.spec.layout.rows(head), simulator.members, np.random.default_rng(at.goal)
    features, episodes = observe(simulator.reset(at.reset_seed)), Episodes(task, members)
    starts, playing = [zlib.crc32(row.tobytes()) for row in features[:count]], np.arange(members) < count
    for step in range(plan.max_steps):
        if at_random:
            decisions = rng.uniform(-1, 1, (members, policy.head.size)).astype(np.float32)
        elif step % policy.spec.acting.action_repeat == 0:
            with np.errstate(all="ignore"):
                decisions = policy.head.greedy(policy.outputs(features, head))
        steps = simulator.step(policy.to_members(head, decisions))
        playing = episodes.add(steps, playing, features, decisions) & ~steps.ended
        playing &= ~(plan.stop_at_success & (episodes.success > 0))
        heartbeat()
        if not playing.any():
            break
        features = observe(steps.observations)
    episodes.void |= episodes.helped
    outcomes = episodes.outcomes(np.arange(count), cut=playing)
    return [one if one.void else replace(one, start=start) for one, start in zip(outcomes, starts, strict=True)]
