"""Collecting from EnvPool, beside a bare loop of it and one forward pass. It needs `pip install envpool`."""

import argparse
from contextlib import closing
from typing import Any

import numpy as np

import mtsac
from benchmarks import measuring
from collectors.collector import Collector
from mtsac.acting.model import Model
from mtsac.acting.policy import Policy
from mtsac.agents.learner import policy_spec
from mtsac.cli import common
from mtsac.config.settling import settle
from mtsac.envs.pool import EnvPool
from mtsac.records.experience import TaskProgress
from mtsac.records.snapshot import take_snapshot
from mtsac.wire import codec
from mtsac.wire.messages import Act, Request

STEPS_A_ROUND = 16_384


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        f"{task}, {members} members": _one(task, members, arguments.rounds)
        for task in arguments.tasks
        for members in arguments.members
    }


def _one(task: str, members: int, rounds: int) -> dict[str, Any]:
    import envpool

    kwargs = {"task_id": task, "num_envs": members}
    entry = {"name": task, "vector": "envpool:make_gymnasium", "kwargs": kwargs}
    config, spaces, *_ = settle(mtsac.load_config({"tasks": [entry]}))
    spec = policy_spec(config, spaces)
    policy = Policy(take_snapshot(0, spec, Model(spec).tensors()))
    work = Act(1, (0,) * config.workers.chunk_episodes, 0, (TaskProgress(0.0, 1000, False),), most_steps=10**9)
    with closing(envpool.make_gymnasium(**kwargs)) as env, closing(EnvPool(config)) as pool:
        collect, seen, rng = Collector(config, pool, lambda: None), env.reset()[0], np.random.default_rng(0)
        to_actions = spec.action_format(0).to_actions
        # The same noise as a collector's, since physics costs more for a body that flails.
        noise = policy.head.noise(rng, STEPS_A_ROUND // members, members)

        def bare() -> int:
            nonlocal seen
            for draws in noise:
                decisions = policy.head.explore(policy.outputs(seen.astype(np.float32), 0), draws)
                seen = env.step(to_actions(decisions))[0]
            return len(noise) * members

        def ours() -> int:
            steps = 0
            while steps < STEPS_A_ROUND:
                codec.encode(Request("", "", 0, None, chunk := collect(work, policy)))
                steps += chunk.steps
            return steps

        times = measuring.interleave({"bare": bare, "mtsac": ours}, rounds)
    return {"microseconds_a_step": measuring.medians(times, 1e6), "share": measuring.ratio(times, "bare", "mtsac")}


if __name__ == "__main__":
    parser = measuring.parser("batched", __doc__, rounds=15)
    parser.add_argument("--tasks", nargs="+", default=["HalfCheetah-v4"], metavar="ID")
    parser.add_argument("--members", type=common.positive_int, nargs="+", default=[64, 1024], metavar="N")
    measuring.main(parser, measure)
