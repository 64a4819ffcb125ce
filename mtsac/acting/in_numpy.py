"""Runs the default actor networks in numpy. Torch takes seconds to load, and its overhead dwarfs their arithmetic."""

import importlib.util

import numpy as np

from mtsac.errors import InputError
from mtsac.networks.patches import PatchPlan
from mtsac.records.snapshot import Tensors
from mtsac.records.spec import PolicySpec
from mtsac.settings.schema import NetworkSettings
from mtsac.spaces.layout import Field


def actor(tensors: Tensors, spec: PolicySpec) -> "Perceptron | None":
    """Return the snapshot's actor network, or None if only torch can run it."""
    network = spec.network
    if not can_run(network, has_images=any(field.image_format for field in spec.inputs.actor)):
        return None
    return Perceptron(tensors, network.kwargs.get("layer_norm", network.layer_norm))


def can_run(network: NetworkSettings, has_images: bool) -> bool:
    """Return whether such an actor needs no torch."""
    return network.family in ("mlp", "multihead") and (network.encoder == "conv" or not has_images)


def require_torch(network: NetworkSettings, has_images: bool) -> None:
    """Refuse an actor that needs torch, if that is not installed."""
    if not (can_run(network, has_images) or importlib.util.find_spec("torch")):
        raise InputError(
            "only the default networks act without torch, which is not installed here. Install all of mtsac, or "
            "train with 'network.family: multihead' and 'network.encoder: conv'."
        )


def image_encoders(tensors: Tensors, spec: PolicySpec) -> list["ImageEncoder"]:
    """Return the default encoder of each image that the actor sees."""
    images = [field for field in spec.inputs.actor if field.image_format]
    return [ImageEncoder(tensors, f"encoder.towers.{index}.layers.", field) for index, field in enumerate(images)]


class ImageEncoder:
    """One tower of `networks/encoder.py`, on views of a snapshot's tensors."""

    def __init__(self, tensors: Tensors, prefix: str, field: Field) -> None:
        assert field.image_format
        height, width, self._channels = field.image_format.shape
        plan = PatchPlan.of(height, width)
        y, x = plan.line_starts()
        starts = y.clip(max=height - 1) * width + x.clip(max=width - plan.patch)
        self._pixel_order, self._columns = (starts[:, None] + np.arange(plan.patch)).ravel(), field.columns
        layers = range(plan.halvings + 2)
        self._layers = [(tensors[f"{prefix}{index}.weight"], tensors[f"{prefix}{index}.bias"]) for index in layers]

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        x = inputs[:, self._columns].reshape(len(inputs), -1, self._channels).take(self._pixel_order, axis=1)
        x -= 0.5
        for index, (weight, bias) in enumerate(self._layers):
            x = (np.maximum(x, 0) if index else x).reshape(-1, weight.shape[1]) @ weight.T + bias
        x -= x.mean(1, keepdims=True)
        embeddings: np.ndarray = np.tanh(x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-5))
        return embeddings


class Perceptron:
    """The actor of `networks/perceptron.py`, on views of a snapshot's tensors."""

    def __init__(self, tensors: Tensors, layer_norm: bool) -> None:
        depth = sum(name.startswith("actor.trunk.") for name in tensors) // 2
        names = [f"trunk.layers.{index}." for index in range(depth)]
        names.append("head.task_" if "actor.head.task_bias" in tensors else "head.")
        *self._trunk, self._head = ((tensors[f"actor.{name}weight"], tensors[f"actor.{name}bias"]) for name in names)
        self._task_input, self._layer_norm = tensors["actor.task_input"], layer_norm

    def __call__(self, features: np.ndarray, tasks: list[int] | int) -> np.ndarray:
        if not isinstance(tasks, int) and len(tasks) == 1:
            return self._run_row(features[0], tasks[0])[None]
        x = features
        for index, (weight, bias) in enumerate(self._trunk):
            x = x @ weight.T
            x += bias if index else bias + self._task_input.take(tasks, 0)
            if self._layer_norm:
                x -= x.sum(1, keepdims=True) / x.shape[1]
                x *= (np.vecdot(x, x) / x.shape[1] + 1e-5)[:, None] ** -0.5
            np.maximum(x, 0, out=x)
        weight, bias = (array.take(tasks, 0) if self._head[0].ndim == 3 else array for array in self._head)
        outputs: np.ndarray = (x @ weight.T if isinstance(tasks, int) else np.matvec(weight, x)) + bias
        return outputs

    def _run_row(self, x: np.ndarray, task: int) -> np.ndarray:
        """Run a single row. This is twice as fast as a batch of one, and every single environment is scored on it."""
        for index, (weight, bias) in enumerate(self._trunk):
            x = weight.dot(x) + bias
            if not index:
                x += self._task_input[task]
            if self._layer_norm:
                x -= x.sum() / len(x)
                x *= (float(x.dot(x)) / len(x) + 1e-5) ** -0.5
            np.maximum(x, 0, out=x)
        head, bias = self._head
        outputs: np.ndarray = head[task].dot(x) + bias[task] if head.ndim == 3 else head.dot(x) + bias
        return outputs
