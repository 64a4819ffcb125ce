"""Float and 16-bit images get the encoder, like 8-bit ones."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict

import mtsac
from helpers import fresh_snapshot, toy_config
from mtsac.acting.onnx import as_onnx
from mtsac.acting.policy import Policy
from mtsac.config.settling import settle


class Camera(gymnasium.Env):
    """Shows a ramp from `darkest` to `brightest`, in a Box with the bounds `low` and `high`."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, shape=(3, 16, 16), dtype="float32", low=0, high=1, darkest=0, brightest=1):
        self.observation_space = Dict({"camera": Box(low, high, tuple(shape), dtype), "hand": Box(-1, 1, (2,))})
        self.image = np.linspace(darkest, brightest, np.prod(shape)).reshape(shape).astype(dtype)

    def reset(self, seed=None, options=None):
        return {"camera": self.image.copy(), "hand": np.zeros(2, "f")}, {}

    def step(self, action):
        return self.reset()[0], float(action[0]), False, False, {}


gymnasium.register("DeepCamera-v0", Camera, max_episode_steps=5, disable_env_checker=True)
DEPTH = {"shape": [32, 32], "dtype": "uint16", "high": 65535, "darkest": 500, "brightest": 1500}


def settings(entry=None, **kwargs):
    return {"tasks": [{"name": "a", "gym": f"{__name__}:DeepCamera-v0", "kwargs": kwargs} | (entry or {})]}


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({"brightest": 0.1}, (0, 1)),  # a dark scene
        ({"shape": [16, 16, 3], "high": 255, "brightest": 255}, (0, 255)),
        ({"shape": [2, 3, 16, 16], "low": -1, "darkest": -1}, (-1, 1)),
        ({"shape": [1, 16, 16], "high": 5, "brightest": 3}, (0, 5)),
        ({"shape": [1, 16, 16], "high": 100, "darkest": 1, "brightest": 2}, (0.9, 2.1)),
        ({"low": -1e30, "high": 1e30, "darkest": -2, "brightest": 2}, (-2.4, 2.4)),
        ({"shape": [32, 32], "low": -1e30, "high": 1e30, "darkest": 1, "brightest": 2}, (0.9, 2.1)),
        (DEPTH, (400, 1600)),
        (DEPTH | {"brightest": 500}, (0, 65535)),
    ],
)
def test_an_image_is_scaled_by_its_bounds_or_else_by_the_values_that_it_has(kwargs, expected):
    policy, observation = Policy(fresh_snapshot(toy_config(settings(**kwargs)))), Camera(**kwargs).reset()[0]
    assert policy.spec.spaces.image_ranges == {"camera": pytest.approx(expected)}
    seen, ends = policy.images("a", observation)["camera"], observation["camera"].ravel()[[0, -1]].astype(float)
    assert [seen.min(), seen.max()] == pytest.approx(255 * (ends - expected[0]) / np.ptp(expected), abs=0.51)


@pytest.mark.parametrize(
    ("entry", "kwargs"),
    [({}, {"shape": [4, 5, 7]}), ({}, {"shape": [32, 39], "low": -9, "darkest": -1}), ({"image_ranges": {}}, {})],
    ids=["small block", "stacked states", "said to be none"],
)
def test_other_arrays_stay_numbers(entry, kwargs):
    assert not fresh_snapshot(toy_config(settings(entry, **kwargs))).spec.layout.has_images


def test_a_depth_map_with_holes_trains_and_its_onnx_file_acts_alike(lab):
    lab.inline(settings(**DEPTH) | {"train.total_steps": 120, "eval.episodes": 1}).finish()
    policy, observation = mtsac.load_policy(lab.run, trust_imports=True), Camera(**DEPTH).reset()[0]
    assert any(name.startswith("encoder.") for name in policy.tensors)
    observation["camera"] = observation["camera"].astype("f")
    observation["camera"][0, :3] = np.nan, np.inf, 0
    inputs = {f"observation/{key}": value[None] for key, value in observation.items()} | {"task": np.zeros(1, int)}
    ((exported,),) = onnxruntime.InferenceSession(as_onnx(policy)).run(None, inputs)
    assert exported == pytest.approx(policy.episode("a")(observation), abs=1e-5)


def test_a_run_that_starts_from_a_policy_scales_its_images_alike(lab):
    short = {"train.total_steps": 10, "eval.episodes": 0}
    lab.inline(settings(**DEPTH) | short, run=lab.folder / "parent").finish()
    lab.inline(settings(**DEPTH | {"brightest": 900}) | short, "--init-from", lab.folder / "parent").finish()
    assert mtsac.load_policy(lab.final, trust_imports=True).spec.spaces.image_ranges == {"camera": (400, 1600)}


def loop(**camera):
    action = {"shape": [1], "low": -1, "high": 1}
    return {"name": "a", "external": {"observation": {"camera": camera}, "action": action, "max_steps": 5}}


def test_a_loop_states_its_images_range():
    stated = settle(mtsac.load_config({"tasks": [loop(shape=[3, 32, 32], low=0, high=1)]}))
    assert stated.spaces.image_ranges == {"camera": (0, 1)}
    with pytest.raises(mtsac.InputError, match=r"image_ranges: \{camera: \[0, 1\]\}"):
        settle(mtsac.load_config({"tasks": [loop(shape=[32, 32], dtype="uint16")]}))


@pytest.mark.parametrize(
    ("ranges", "said"),
    [
        ({"camra": [0, 1]}, "Did you mean 'camera'"),
        ({"hand": [0, 1]}, "not that of an image"),
        ({"camera": [1, 0]}, "smaller"),
    ],
)
def test_a_wrong_range_is_refused(ranges, said):
    with pytest.raises(mtsac.InputError, match=said):
        settle(toy_config(settings({"image_ranges": ranges})))
