"""Time of one plain SAC update on one core, with equal work for all.

Twin critics, the actor at every step, float32, sampling included, and MT10's sizes: 39 inputs and a one-hot of 10.
With --methods: the update of each built-in method instead, as mt10_standard.yaml runs it, over the plain one.
"""

import argparse
import importlib.util
import itertools
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

import mtsac
from benchmarks import measuring
from benchmarks.measuring import Contender
from benchmarks.peers import PEERS
from mtsac.agents.learner import policy_spec
from mtsac.agents.off_policy import OffPolicy
from mtsac.config.document import read_document
from mtsac.config.settling import settle
from mtsac.errors import InputError, RunError
from mtsac.records.experience import Trajectories, Trajectory

SHAPES = {"2x128": ([128, 128], 320, 200), "2x256": ([256, 256], 320, 80), "3x400": ([400, 400, 400], 1280, 10)}
TASKS, FEATURES, ACTIONS, REPLAY = 10, 39, 4, 100_000
PLAIN = {
    "tasks": "MT10",
    "policy": {"action_repeat": 1, "features": "raw", "normalize": False},
    "network": {"family": "mlp", "layer_norm": False},
    "train": {"precision": "float32"},
    "sac": {"actor_every": 1, "twin_value": "min", "critic_loss": "mse", "replay_size": REPLAY},
}
ONE_CORE = {"train.compile": True, "train.device": "cpu", "train.threads": 1}
METHODS = Path(__file__).with_name("methods.yaml")


@measuring.on_core(0)
def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.methods is not None:
        return _methods(arguments.methods, arguments.rounds)
    peers = {name: module for name, module in PEERS.items() if importlib.util.find_spec(module)}
    if peers != PEERS:
        measuring.tell("Peers are left out. For them: ./run setup peers")
    shapes = {}
    for shape in arguments.shapes:
        measuring.tell(f"measuring {shape}")
        hidden, batch, updates = SHAPES[shape]
        settings = {"network.hidden": hidden, "sac.batch_size": batch}
        contenders = {
            "mtsac": compiled_updates(PLAIN, settings, updates),
            "products": _products(hidden, batch, updates),
        }
        contenders |= {name: _peer(module, hidden, batch, updates) for name, module in peers.items()}
        if shape == "2x128":
            contenders["mtsac_default_precision"] = compiled_updates(
                PLAIN, settings | {"train.precision": "auto"}, updates
            )
            contenders["mtsac_replay_x10"] = compiled_updates(
                PLAIN, settings | {"sac.replay_size": 10 * REPLAY}, updates
            )
            contenders["mtsac_run_length_x10"] = aged = compiled_updates(PLAIN, settings, updates)
            for _ in range(10 * arguments.rounds):
                aged()
        times = measuring.interleave(contenders, arguments.rounds)
        shapes[shape] = {
            "milliseconds": measuring.medians(times, 1e3),
            **{f"vs_{name}": measuring.ratio(times, name, "mtsac") for name in PEERS},
            "over_products": measuring.ratio(times, "mtsac", "products"),
        }
    return {f"vs_{name}": shapes[arguments.shapes[0]][f"vs_{name}"] for name in PEERS} | shapes


def _methods(names: list[str], rounds: int) -> dict[str, Any]:
    variants, contenders = read_document(METHODS).value, {}
    plain = next(iter(variants))
    if unknown := set(names) - variants.keys():
        raise InputError(f"there is no method '{min(unknown)}'. There are {', '.join(variants)}.")
    for name in dict.fromkeys([plain, *(names or variants)]):
        measuring.tell(f"compiling {name}")
        contenders[name] = compiled_updates("mt10_standard.yaml", variants[name] | {"sac.replay_size": REPLAY}, 50)
    times = measuring.interleave(contenders, rounds)
    costs = {name: measuring.ratio(times, name, plain) for name in times}
    return {"over_plain": costs, "milliseconds": measuring.medians(times, 1e3)}


def compiled_updates(base: Any, settings: dict[str, Any], rounds: int) -> Contender:
    """Of that config's learner, on one thread unless `settings` say otherwise, with its replay full of noise."""
    config, spaces, *_ = settle(mtsac.load_config(base, ONE_CORE | settings))
    learner, rng = OffPolicy(config, spec := policy_spec(config, spaces)), np.random.default_rng(0)
    sizes = spec.feature_size, spec.action_size, 1
    for task, _ in itertools.product(range(len(config.tasks)), range(config.sac.replay_size // 1000)):
        # No row repeats, as in the peers' replay. Critics that learn rows by heart keep more of their ReLUs alive.
        features, actions, rewards = (rng.random((1001, size), np.float32) for size in sizes)
        episode = Trajectory(task, features, actions[1:], rewards[1:, 0], False)
        learner.replay.add(Trajectories.join([episode], spec.byte_size))
    learner.schedule([1.0] * len(config.tasks), 0.0)
    learner.engine.await_build()
    if learner.engine.device.type != config.train.device or (config.train.compile and learner.engine.name == "eager"):
        raise RunError(f"the update does not run on {config.train.device} as this benchmark asks. The cause is above.")

    def learn() -> int:
        updates = sum(learner.learn(debt=config.sac.actor_every) for _ in range(rounds))
        if culprit := learner.not_finite():  # asking also awaits a GPU's work
            raise RunError(f"{culprit} is not finite.")
        return updates

    return learn


class _Spaces(gymnasium.Env[Any, Any]):
    observation_space = gymnasium.spaces.Box(-1, 1, (FEATURES + TASKS,))
    action_space = gymnasium.spaces.Box(-1, 1, (ACTIONS,))


def _peer(module: str, hidden: list[int], batch: int, updates: int) -> Contender:
    from stable_baselines3.common.logger import Logger

    options = {"buffer_size": TASKS * REPLAY, "policy_kwargs": {"net_arch": hidden}, "device": "cpu"}
    model = importlib.import_module(module).SAC("MlpPolicy", _Spaces(), batch_size=batch, **options)
    model.set_logger(Logger(None, []))
    replay, rng = model.replay_buffer, np.random.default_rng(0)
    for column in (replay.observations, replay.next_observations, replay.actions, replay.rewards):
        column[:] = rng.random(column.shape, np.float32)
    replay.full = True

    def train() -> int:
        model.train(gradient_steps=updates, batch_size=batch)  # both end by reading a loss, which awaits the work
        return updates

    return train


def _products(hidden: list[int], batch: int, updates: int) -> Contender:
    """The matrix products of one update, on operands that stay in the cache."""
    actor, critic = [FEATURES, *hidden, 2 * ACTIONS], [FEATURES + ACTIONS, *hidden, 1]
    sizes: list[tuple[int, int, int]] = []
    for widths, forward, to_weights, to_inputs in ((actor, 2, 1, 1), (critic, 6, 2, 4)):
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            sizes += [(batch, inputs, outputs)] * forward + [(inputs, batch, outputs)] * to_weights
            sizes += [(batch, outputs, inputs)] * (to_inputs if layer else 0)
    operands = {(m, k, n): (torch.rand(m, k), torch.rand(k, n), torch.empty(m, n)) for m, k, n in sizes}

    def multiply() -> int:
        for a, b, out in [operands[size] for size in sizes] * updates:
            torch.mm(a, b, out=out)
        return updates

    return multiply


if __name__ == "__main__":
    parser = measuring.parser("update", __doc__, rounds=7)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="the first is the headline")
    parser.add_argument("--methods", nargs="*", metavar="NAME", help=f"those of {METHODS.name}, or only these")
    measuring.main(parser, measure)
