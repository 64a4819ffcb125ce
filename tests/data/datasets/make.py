"""Writes these folders with their formats' own libraries: `python make.py NAME`, with that library installed.

lerobot-v2 is from LeRobot 0.3.3, lerobot-v3 from LeRobot 0.4, and lift.hdf5 from robomimic 0.3's own rollout script.
In each, step t of episode e observes (e, t) and (10 e), and acts (t / 10). The last of its 4 + e steps pays 1.
"""

import argparse
import sys
from pathlib import Path
from unittest import mock

import numpy as np

OUT = Path(__file__).with_name(sys.argv[1])


def lerobot():
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    shapes = {"observation.state": 2, "observation.environment_state": 1, "action": 1, "next.reward": 1}
    features = {key: {"dtype": "float32", "shape": (size,), "names": None} for key, size in shapes.items()}
    features["next.done"] = {"dtype": "bool", "shape": (1,), "names": None}
    for key, kind in (("observation.images.wrist", "video"), ("observation.images.top", "image")):
        features[key] = {"dtype": kind, "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    dataset = LeRobotDataset.create("mtsac/toy", 10, features=features, root=OUT)
    for episode in range(3):
        for step in range(4 + episode):
            last, picture = step == 3 + episode, np.full((64, 64, 3), 60 * episode + 10 * step, np.uint8)
            values = [episode, step], [10 * episode], [step / 10], [last]
            frame = dict(zip(shapes, map(np.float32, values), strict=True)) | {"next.done": np.array([last])}
            frame |= {"observation.images.wrist": picture, "observation.images.top": picture}
            dataset.add_frame(frame, "toy") if OUT.name.endswith("2") else dataset.add_frame(frame | {"task": "toy"})
        dataset.save_episode()
    getattr(dataset, "finalize", list)()


def robomimic():
    from robomimic.algo import RolloutPolicy
    from robomimic.envs.env_base import EnvBase
    from robomimic.scripts import run_trained_agent as script

    at = {"episode": -1, "step": 0}

    def observe(*_):
        return {"joints": np.array([at["episode"], at["step"]], float), "object": np.array([10.0 * at["episode"]])}

    def step(action):
        at["step"] += 1
        return observe(), float(at["step"] == 4 + at["episode"]), False, {}

    env = mock.Mock(EnvBase, step=step, reset_to=observe, rollout_exceptions=(), serialize=dict)
    env.reset = lambda: at.update(episode=at["episode"] + 1, step=0)
    env.get_state = lambda: {"states": np.zeros(2)}
    env.is_success = lambda: {"task": at["step"] == 4 + at["episode"]}
    policy = mock.Mock(RolloutPolicy, side_effect=lambda ob: np.array([at["step"] / 10]))
    files = mock.Mock(policy_from_checkpoint=lambda **_: (policy, {}), env_from_checkpoint=lambda **_: (env, {}))
    unused = dict.fromkeys(("agent", "env", "video_path", "video_skip", "seed", "render"))
    options = argparse.Namespace(n_rollouts=3, horizon=9, dataset_path=OUT, dataset_obs=True, camera_names=[], **unused)
    with mock.patch.multiple(script, FileUtils=files, ObsUtils=mock.Mock(unprocess_obs_dict=dict)):
        script.run_trained_agent(options)


lerobot() if "lerobot" in OUT.name else robomimic()
