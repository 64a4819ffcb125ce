"""Measures what cameras cost on one core.

Drawing a frame is compared with stock Meta-World. A SAC update from pixels is compared with Stable-Baselines3.
Both updates use one 64 px image, mtsac's default encoder shared by the actor and twin critics, two hidden layers of
256 units, a batch of 64 and float32. Both step the actor at every update, and both times include sampling.
Only mtsac also shifts its images at random.
"""

import argparse
import atexit
import importlib.util
import os
from typing import Any

import numpy as np
import torch
from gymnasium import Env
from gymnasium.spaces import Box
from torch import nn

from benchmarks import measuring
from benchmarks.measuring import Contender
from benchmarks.update import compiled_updates

SIDE = 64  # pixels
BATCH = 64
HIDDEN = [256, 256]
ENCODER_OUTPUTS = 96
ROWS = 10_000  # in replay
UPDATES = 30  # that are timed together
TASK = "pick-place-v3"
CAMERA = "corner2"
_IMAGE = {"shape": [SIDE, SIDE, 3], "dtype": "uint8"}
_ACTION = {"shape": [4], "low": -1, "high": 1}
FROM_PIXELS = {
    "tasks": [{"name": "pixels", "external": {"observation": _IMAGE, "action": _ACTION, "max_steps": 100}}],
    "network": {"family": "mlp", "layer_norm": False, "hidden": HIDDEN, "critic_hidden": HIDDEN},
    "train": {"precision": "float32"},
    "sac": {"batch_size": BATCH, "actor_every": 1, "replay_size": ROWS, "imitation": 0, "twin_value": "min"},
}


@measuring.on_core(0)
def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    os.environ.update(MUJOCO_GL="egl", LP_NUM_THREADS="0")
    torch.set_num_threads(1)
    frames = {
        "stock": _stock_frames(),
        "stock_look": _mtsac_frames("stock", 2),
        "plain_look": _mtsac_frames("plain", 100),
    }
    drawing = measuring.interleave(frames, arguments.rounds)
    peers = {"stable_baselines3": _stable_baselines3_updates()} if importlib.util.find_spec("stable_baselines3") else {}
    updating = measuring.interleave({"mtsac": compiled_updates(FROM_PIXELS, {}, UPDATES)} | peers, arguments.rounds)
    return {
        "frame_milliseconds": measuring.medians(drawing, 1e3),
        "frame_vs_stock": measuring.ratio(drawing, "stock", "plain_look"),
        "update_milliseconds": measuring.medians(updating, 1e3),
        "update_vs_stable_baselines3": measuring.ratio(updating, "stable_baselines3", "mtsac"),
    }


def _stock_frames() -> Contender:
    from mtsac.envs.metaworld import lean

    env = lean.build(TASK, False, render_mode="rgb_array", camera_name=CAMERA, width=SIDE, height=SIDE)
    lean.reset_to(env, lean.goals((TASK,), TASK, 0, True)[0])
    env.render()
    atexit.register(env.close)  # This must run before the display is shut, which the first frame opened.
    return lambda: len([env.render() for _ in range(2)])


def _mtsac_frames(look: str, count: int) -> Contender:
    from mtsac.envs.metaworld import lean
    from mtsac.envs.metaworld.cameras import stage

    env = lean.build(TASK, True)
    lean.reset_to(env, lean.goals((TASK,), TASK, 0, True)[0])
    renderer = stage(env.fullpath, look, SIDE, SIDE)
    return lambda: len([renderer.frames(env, lean.goal_marks(env), [CAMERA]) for _ in range(count)])


class _Spaces(Env[Any, Any]):
    """An environment that is never stepped. It only tells Stable-Baselines3 the spaces."""

    observation_space = Box(0, 255, (3, SIDE, SIDE), np.uint8)
    action_space = Box(-1, 1, (4,))


class _Encoder(nn.Sequential):
    """The layers of mtsac's default encoder, as a feature extractor for Stable-Baselines3."""

    features_dim = ENCODER_OUTPUTS

    def __init__(self, space: Box) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs, kernel in ((3, 16, 4), (16, 32, 2), (32, 48, 2)):
            layers += [nn.Conv2d(inputs, outputs, kernel, stride=kernel), nn.ReLU()]
        normalised = nn.LayerNorm(ENCODER_OUTPUTS, elementwise_affine=False), nn.Tanh()
        super().__init__(*layers, nn.Flatten(), nn.Linear(48 * (SIDE // 16) ** 2, ENCODER_OUTPUTS), *normalised)


def _stable_baselines3_updates() -> Contender:
    from stable_baselines3 import SAC
    from stable_baselines3.common.logger import Logger

    network = {"net_arch": HIDDEN, "features_extractor_class": _Encoder, "share_features_extractor": True}
    model = SAC("CnnPolicy", _Spaces(), batch_size=BATCH, buffer_size=ROWS, policy_kwargs=network, device="cpu")
    model.set_logger(Logger(None, []))
    replay: Any = model.replay_buffer
    for column in (replay.observations, replay.next_observations):
        column[:] = np.random.default_rng(0).integers(256, size=column.shape, dtype=np.uint8)
    replay.full = True

    def train() -> int:
        model.train(gradient_steps=UPDATES, batch_size=BATCH)
        return UPDATES

    return train


if __name__ == "__main__":
    measuring.main(measuring.parser("cameras", __doc__, rounds=7), measure)
