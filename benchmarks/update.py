"""Time one plain SAC update on one core, in mtsac and in other libraries that do the same work.

The update has twin critics, an actor step for each critic step, and float32 throughout. Sampling is included. The sizes
are MT10's: 39 inputs and a one-hot vector of 10 tasks.

With --methods, time each built-in method's update as mt10_standard.yaml runs it, relative to the plain method's.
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
from mtsac.records.spec import PolicySpec
from mtsac.settings.schema import Config

# For each shape: the hidden layers, the batch size, and how many updates to time at once.
SHAPES = {"2x128": ([128, 128], 320, 200), "2x256": ([256, 256], 320, 80), "3x400": ([400, 400, 400], 1280, 10)}
TASKS = 10
FEATURES = 39
ACTIONS = 4
REPLAY = 100_000  # rows for each task
PLAIN = {
    "tasks": "MT10",
    "policy": {"action_repeat": 1, "features": "raw", "normalize": False},
    "network": {"family": "mlp", "layer_norm": False},
    "train": {"precision": "float32"},
    "sac": {"actor_every": 1, "twin_value": "min", "critic_loss": "mse", "replay_size": REPLAY},
}
ONE_CORE = {"train.compile": True, "train.device": "cpu", "train.threads": 1, "train.spare_threads": 0}
METHODS = Path(__file__).with_name("methods.yaml")


@measuring.on_core(0)
def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.methods is not None:
        return _measure_methods(arguments.methods, arguments.rounds)
    peers = {name: module for name, module in PEERS.items() if importlib.util.find_spec(module)}
    if peers != PEERS:
        measuring.tell("Libraries that are not installed are left out. To install them: ./run setup peers")
    shapes = {}
    for shape in arguments.shapes:
        measuring.tell(f"measuring {shape}")
        hidden, batch, updates = SHAPES[shape]
        settings = _sizes(shape)
        contenders = {
            "mtsac": compiled_updates(PLAIN, settings, updates),
            "products": _products_only(hidden, batch, updates),
        }
        contenders |= {name: _peer(module, hidden, batch, updates) for name, module in peers.items()}
        if shape == "2x128":  # also check that neither a large buffer nor a long run slows the update
            contenders["mtsac_default_precision"] = compiled_updates(
                PLAIN, settings | {"train.precision": "auto"}, updates
            )
            contenders["mtsac_replay_x10"] = compiled_updates(
                PLAIN, settings | {"sac.replay_size": 10 * REPLAY}, updates
            )
            contenders["mtsac_run_length_x10"] = long_run = compiled_updates(PLAIN, settings, updates)
            for _ in range(10 * arguments.rounds):
                long_run()
        times = measuring.interleave(contenders, arguments.rounds)
        shapes[shape] = {
            "milliseconds": measuring.medians(times, 1e3),
            **{f"vs_{name}": measuring.ratio(times, name, "mtsac") for name in PEERS},
            "over_products": measuring.ratio(times, "mtsac", "products"),
        }
    return {f"vs_{name}": shapes[arguments.shapes[0]][f"vs_{name}"] for name in PEERS} | shapes


@measuring.on_core(0)
def plain_milliseconds(shape: str, rounds: int = 7) -> float:
    """Time mtsac's plain update of this shape."""
    contender = compiled_updates(PLAIN, _sizes(shape), SHAPES[shape][2])
    return measuring.medians(measuring.interleave({shape: contender}, rounds), 1e3)[shape]


def _sizes(shape: str) -> dict[str, Any]:
    hidden, batch, _ = SHAPES[shape]
    return {"network.hidden": hidden, "network.critic_hidden": hidden, "sac.batch_size": batch}


def _measure_methods(names: list[str], rounds: int) -> dict[str, Any]:
    """Time the named methods of methods.yaml, or all of them, relative to the first method in that file."""
    variants = read_document(METHODS).value
    contenders = {}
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
    """Return a contender that runs `rounds` rounds of the config's learner, on a replay buffer full of random rows.

    The learner uses one CPU thread unless `settings` say otherwise.
    """
    config, spaces, *_ = settle(mtsac.load_config(base, ONE_CORE | settings))
    spec = policy_spec(config, spaces)
    learner = OffPolicy(config, spec)
    fill_replay(learner, config, spec)
    learner.engine.await_build()
    if learner.engine.device.type != config.train.device or (config.train.compile and learner.engine.name == "eager"):
        raise RunError(f"the update does not run on {config.train.device} as this benchmark asks. The cause is above.")

    def learn() -> int:
        updates = sum(learner.learn(debt=config.sac.actor_every) for _ in range(rounds))
        if culprit := learner.not_finite():  # this also waits for a GPU to finish
            raise RunError(f"{culprit} is not finite.")
        return updates

    return learn


def fill_replay(learner: OffPolicy, config: Config, spec: PolicySpec) -> None:
    """Fill the learner's replay buffer with random rows."""
    rng = np.random.default_rng(0)
    sizes = spec.feature_size, spec.action_size, 1
    for task, _ in itertools.product(range(len(config.tasks)), range(config.sac.replay_size // 1000)):
        # All rows differ, as for the peers. Critics that memorise rows have fewer zeros, which changes the timing.
        features, actions, rewards = (rng.random((1001, size), np.float32) for size in sizes)
        episode = Trajectory(task, features, actions[1:], rewards[1:, 0], False)
        learner.replay.add(Trajectories.join([episode], spec.byte_size))
    learner.schedule([1.0] * len(config.tasks), 0.0)


class _SpacesOnly(gymnasium.Env[Any, Any]):
    """A task that has only MT10's spaces, from which a peer library takes the sizes of its networks."""

    observation_space = gymnasium.spaces.Box(-1, 1, (FEATURES + TASKS,))
    action_space = gymnasium.spaces.Box(-1, 1, (ACTIONS,))


def _peer(module: str, hidden: list[int], batch: int, updates: int) -> Contender:
    """Return a contender that runs SAC updates in SBX or Stable-Baselines3, on a replay buffer full of random rows."""
    from stable_baselines3.common.logger import Logger

    options = {"buffer_size": TASKS * REPLAY, "policy_kwargs": {"net_arch": hidden}, "device": "cpu"}
    model = importlib.import_module(module).SAC("MlpPolicy", _SpacesOnly(), batch_size=batch, **options)
    model.set_logger(Logger(None, []))
    replay = model.replay_buffer
    rng = np.random.default_rng(0)
    for column in (replay.observations, replay.next_observations, replay.actions, replay.rewards):
        column[:] = rng.random(column.shape, np.float32)
    replay.full = True

    def train() -> int:
        model.train(gradient_steps=updates, batch_size=batch)  # this reads a loss, so it waits for the work to end
        return updates

    return train


def _products_only(hidden: list[int], batch: int, updates: int) -> Contender:
    """Return a contender that runs only an update's matrix products, in torch, on operands that stay in the cache."""
    actor = [FEATURES, *hidden, 2 * ACTIONS]
    critic = [FEATURES + ACTIONS, *hidden, 1]
    sizes: list[tuple[int, int, int]] = []
    # An update has this many forward passes, and backward passes to the weights and to the inputs, of each network.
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
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="the first gives the headline figures"
    )
    parser.add_argument("--methods", nargs="*", metavar="NAME", help=f"time these, or all in {METHODS.name}")
    measuring.main(parser, measure)
