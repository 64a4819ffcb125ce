"""The A3C learner: a single optimiser, which applies the gradients that the workers push."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mtsac.acting.inheritance import grown, inherit
from mtsac.acting.model import Model, blueprints
from mtsac.agents.a3c.loss import trained
from mtsac.errors import BadMessage
from mtsac.networks.building import prepare
from mtsac.networks.checks import check_network, check_size, within_memory
from mtsac.records.experience import Gradients
from mtsac.records.snapshot import Tensors
from mtsac.records.spec import PolicySpec
from mtsac.settings.schema import Config
from mtsac.spaces.statistics import FeatureStatistics

log = logging.getLogger(__name__)

_PUSH_FATES = ("applied", "too_stale", "wrong_shape", "not_finite")  # what can become of a pushed gradient


class A3c:
    """Applies each gradient as it arrives. It keeps no experience.

    It runs on the CPU whatever `train.device` says, because an optimiser step is all that it computes.
    """

    def __init__(self, config: Config, spec: PolicySpec, reserved_keys: frozenset[str] = frozenset()) -> None:
        self.updates = 0
        self.pushes = dict.fromkeys(_PUSH_FATES, 0)
        self._settings = settings = config.a3c
        self._rate_share = config.train.learning_rate_share
        check_size(list(blueprints(spec).values()), rows=0)
        with within_memory():
            for layout in blueprints(spec).values():
                check_network(layout, acts=True)
            self._model = Model(spec, config.seed)
        prepare(self._model.children(), spec.task_names)
        # The model's weights become views of one vector, so an optimiser step takes only a few operations.
        self._weights = torch.nn.utils.parameters_to_vector(trained(self._model)).detach()
        torch.nn.utils.vector_to_parameters(self._weights, trained(self._model))
        self._tensors = self._model.tensors()
        optimizer_class = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.RMSprop
        self._optimizer = optimizer_class([self._weights], lr=settings.learning_rate, eps=1e-5)
        self._gradient_sum = torch.zeros_like(self._weights)
        self._gradient_count = 0
        self._gradient_norm = 0.0
        seen = slice(spec.inputs.actor_number_size)
        floor, weights = spec.inputs.deviation_floor()[seen], spec.inputs.weights()[seen]
        self._statistics = FeatureStatistics(len(config.tasks), floor, any_units=True, weights=weights)

    def take(self, experience: Gradients, lag: int) -> None:
        """Add a pushed gradient to the sum, and step the optimiser once `a3c.pushes_per_step` gradients are in."""
        if (gradient := experience.gradient) is None:
            return
        if gradient.shape != self._weights.shape or gradient.dtype != np.float32:
            self.pushes["wrong_shape"] += 1
            raise BadMessage(f"a gradient is {gradient.dtype}{gradient.shape}, not float32{tuple(self._weights.shape)}")
        if not np.abs(gradient).max() < 1e15:  # the bound keeps its square finite in float32
            self.pushes["not_finite"] += 1
            raise BadMessage("a gradient is not finite")
        if lag > self._settings.max_staleness:
            self.pushes["too_stale"] += 1
            if self.pushes["too_stale"] == 1:
                log.warning(
                    f"dropped a gradient from {lag} steps ago ('a3c.max_staleness'). The metrics count the rest."
                )
            return
        self._take_moments(experience)
        self.pushes["applied"] += 1
        self._gradient_sum += torch.tensor(gradient)
        self._gradient_count += 1
        if self._gradient_count >= self._settings.pushes_per_step:
            self._step()

    def _take_moments(self, experience: Gradients) -> None:
        """Update the statistics that normalise the policy's inputs."""
        if (moments := experience.feature_moments) is None:
            return
        if moments.shape != (3, self._model.task_mean.shape[1]) or not (
            np.isfinite(moments).all() and experience.step_counts
        ):
            raise BadMessage("the features' moments have the wrong shape, or are not finite")
        self._statistics.add(experience.step_counts[0].task, moments)
        self._tensors["task_mean"][:], self._tensors["task_scale"][:] = self._statistics.mean_and_scale()

    def _step(self) -> None:
        self._weights.grad = self._gradient_sum / (self._gradient_count if self._settings.combine == "mean" else 1)
        limit = self._settings.max_grad_norm or float("inf")
        self._gradient_norm = float(torch.nn.utils.clip_grad_norm_(self._weights, limit))
        self._optimizer.step()
        self._gradient_sum = torch.zeros_like(self._weights)
        self._gradient_count = 0
        self.updates += 1

    def schedule(self, task_weights: Sequence[float], progress: float) -> None:
        """Set the learning rate. The task weights do not matter here, because A3C samples no batches."""
        self._optimizer.param_groups[0]["lr"] = self._settings.learning_rate * self._rate_share(progress)

    def not_finite(self) -> str | None:
        return None if self._weights.isfinite().all() else "a weight"

    def tensors(self) -> Tensors:
        return self._tensors

    def start_from(self, tensors: Tensors) -> None:
        self._model.load(tensors)
        self._statistics.inherit(tensors["task_mean"], tensors["task_scale"])

    def metrics(self) -> dict[str, Any]:
        rate = self._optimizer.param_groups[0]["lr"]
        return {"learning_rate": rate, "gradient_norm": self._gradient_norm, "pushes": dict(self.pushes)}

    def state(self) -> dict[str, np.ndarray]:
        moments = {f"optimizer.{name}": value.numpy() for name, value in self._optimizer.state[self._weights].items()}
        counts = np.array([self.updates, self._gradient_count, *self.pushes.values()])
        model = {f"model.{name}": array for name, array in self._tensors.items()}
        return {"pending": self._gradient_sum.numpy(), "counts": counts, **model, **moments, **self._statistics.state()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        saved = {name: arrays[f"model.{name}"] for name in self._tensors}
        saved_tasks = len(saved["task_mean"])
        self._model.load(inherit(saved, self._tensors, {task: task for task in range(saved_tasks)}))
        self._statistics.restore(arrays)
        self.updates, self._gradient_count, *pushes = arrays["counts"].tolist()
        self.pushes = dict(zip(_PUSH_FATES, pushes, strict=True))
        parameters = sorted(self._model.named_parameters())
        zeros = {name: np.zeros_like(self._tensors[name]) for name, parameter in parameters if parameter.requires_grad}

        def load_vector(name: str) -> torch.Tensor:
            """Load an array that is laid out like the weights, with zeros for the tasks that have been added."""
            array = arrays[name]
            if array.ndim:  # the optimiser's step count is a scalar
                array = grown(array, self._gradient_sum.numpy() * 0, lambda _: zeros, saved_tasks)
            return torch.tensor(array)

        names = [name for name in arrays if name.startswith("optimizer.")]
        self._optimizer.state[self._weights] = {name.removeprefix("optimizer."): load_vector(name) for name in names}
        self._gradient_sum = load_vector("pending")
