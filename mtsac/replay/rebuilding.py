"""Saves a task's ring without the rows that stored episodes can give again, and puts such rows back."""

import numpy as np

from mtsac.records.experience import Trajectories
from mtsac.records.spec import PolicySpec
from mtsac.replay.buffer import Replay
from mtsac.replay.links import Observations
from mtsac.replay.ring import Arrays, Ring
from mtsac.replay.rows import REWARD_UNKNOWN, checked_rows
from mtsac.replay.stacks import stacks_of
from mtsac.settings.schema import SacSettings


def state_of_demonstrations(ring: Ring, spec: PolicySpec) -> Arrays:
    """Return the state that the ring would have with only its kept rows, which are the run's `demonstrations`."""
    whole = ring.state()
    pools = {stack.name: stack.index_name for stack in stacks_of(spec)}
    # The kept rows were written first, so they have the first spare slots. Those count from the back.
    spare_slots = -int(ring.slots_used_by(np.arange(ring.kept)).min(initial=0))
    state = {"counts": np.array([ring.kept, 0])}
    for name in whole.keys() - {"counts", *pools}:
        array = whole[name]
        state[name] = array[len(array) - spare_slots :] if name.startswith("last_") else array[: ring.kept]
    for pool, index in pools.items():
        last_plane = max(state[index].max(initial=-1), state[f"last_{index}"].max(initial=-1))
        state[pool] = whole[pool][: last_plane + 1]
    return state


def keep_only_demonstrations(replay: Replay, task: int) -> None:
    """Drop all of a task's rows but the kept rows. The statistics and the reward scale stay."""
    ring = replay.rings[task]
    ring.forget(only_relabelled=False)
    if ring.size:
        replay.announce(task, np.arange(ring.size), ring.solved[: ring.size])


def add_again(replay: Replay, chunk: Trajectories) -> None:
    """Store one task's steps, which the feature statistics already include."""
    replay.add(chunk, count_in_statistics=False)
    # A reward scale follows the largest rewards, so a reward that is counted twice does not move it.
    replay.rewards.add(chunk.tasks[0], chunk.rewards, np.array(chunk.lengths), np.array(chunk.earlier_returns))


def add_to_imitate(replay: Replay, chunk: Trajectories, spec: PolicySpec, settings: SacSettings) -> None:
    """Store only the expert steps among one task's steps, with their rewards marked as unknown."""
    rows = checked_rows(chunk, spec, settings).only(chunk.demonstrated)
    if not (count := len(rows.at)):
        return
    task = chunk.tasks[0]
    ring = replay.rings[task]
    # An expert's action is its own label, if the ring has labels.
    copies = (ring.columns["steps"].shape[1] - 2) // spec.action_size
    actions = np.tile(rows.steps[:, : spec.action_size], copies)
    steps = np.column_stack([actions, np.zeros(count), np.full(count, REWARD_UNKNOWN)]).astype(np.float32)
    places = ring.write(rows._replace(steps=steps, ahead=rows.at), Observations.of(chunk))
    replay.announce(task, places, ring.solved[: ring.size])
