"""The A3C learner: the one optimiser, which applies the gradients that workers push."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mtsac.acting.inheritance import grown, inherit
from mtsac.acting.model import Model, layouts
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

_COUNTS = ("applied", "too_stale", "wrong_shape", "not_finite")


class A3c:
    """Runs on the CPU whatever `train.device` says: an optimiser step is all that it computes."""

    def __init__(self, config: Config, spec: PolicySpec, reserved_keys: frozenset[str] = frozenset()) -> None:
        self.updates = 0
        self.pushes = dict.fromkeys(_COUNTS, 0)
        self._settings = settings = config.a3c
        self._rate_share = config.train.learning_rate_share
        check_size(list(layouts(spec).values()), rows=0)
        with within_memory():
            for layout in layouts(spec).values():
                check_network(layout, acts=True)
            self._model = Model(spec, config.seed)
        prepare(self._model.children(), spec.task_names)
        # The model's weights become views of one vector, so a step is a few operations.
        self._weights = torch.nn.utils.parameters_to_vector(trained(self._model)).detach()
        torch.nn.utils.vector_to_parameters(self._weights, trained(self._model))
        self._tensors = self._model.tensors()
        kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.RMSprop
        self._optimizer = kind([self._weights], lr=settings.learning_rate, eps=1e-5)
        self._pending, self._pending_count = torch.zeros_like(self._weights), 0
        self._gradient_norm = 0.0
        floor = spec.layout.deviation_floor()[: spec.layout.actor_number_size]
        self._statistics = FeatureStatistics(len(config.tasks), floor, any_units=True)

    def take(self, experience: Gradients, lag: int) -> None:
        if (gradient := experience.gradient) is None:
            return
        if gradient.shape != self._weights.shape or gradient.dtype != np.float32:
            self.pushes["wrong_shape"] += 1
            raise BadMessage(f"a gradient is {gradient.dtype}{gradient.shape}, not float32{tuple(self._weights.shape)}")
        if not np.abs(gradient).max() < 1e15:  # so that its square is finite too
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
        self._pending += torch.tensor(gradient)
        self._pending_count += 1
        if self._pending_count >= self._settings.pushes_per_step:
            self._step()

    def demonstrate(self, chunks: object) -> None:
        raise TypeError("A3C takes no demonstrations")

    def learn_from(self, teacher: object) -> None:
        raise TypeError("A3C takes no teacher")

    def forget(self, tasks: Sequence[int], only_relabelled: bool = False) -> None:
        """It keeps no experience."""

    def retain(self, are_over: Sequence[bool]) -> None:
        """It has nothing to keep it with."""

    def _take_moments(self, experience: Gradients) -> None:
        if (moments := experience.feature_moments) is None:
            return
        if moments.shape != (3, self._model.task_mean.shape[1]) or not (
            np.isfinite(moments).all() and experience.step_counts
        ):
            raise BadMessage("the features' moments have the wrong shape, or are not finite")
        self._statistics.add(experience.step_counts[0].task, moments)
        self._tensors["task_mean"][:], self._tensors["task_scale"][:] = self._statistics.mean_and_scale()

    def _step(self) -> None:
        self._weights.grad = self._pending / (self._pending_count if self._settings.combine == "mean" else 1)
        limit = self._settings.max_grad_norm or float("inf")
        self._gradient_norm = float(torch.nn.utils.clip_grad_norm_(self._weights, limit))
        self._optimizer.step()
        self._pending, self._pending_count = torch.zeros_like(self._weights), 0
        self.updates += 1

    def schedule(self, task_weights: Sequence[float], progress: float) -> None:
        self._optimizer.param_groups[0]["lr"] = self._settings.learning_rate * self._rate_share(progress)

    def can_learn(self, debt: float) -> bool:
        return False

    def learn(self, debt: float) -> int:
        return 0

    def not_finite(self) -> str | None:
        return None if self._weights.isfinite().all() else "a weight"

    def tensors(self) -> Tensors:
        return self._tensors

    def start_from(self, tensors: Tensors) -> None:
        self._model.load(tensors)
        self._statistics.inherit(tensors["task_mean"], tensors["task_scale"])

    def take_critics(
        self, state: Mapping[str, np.ndarray], matched: Mapping[int, int], same_rewards: Mapping[int, int]
    ) -> None:
        """Its snapshots have brought the critic already."""

    def metrics(self) -> dict[str, Any]:
        rate = self._optimizer.param_groups[0]["lr"]
        return {"learning_rate": rate, "gradient_norm": self._gradient_norm, "pushes": dict(self.pushes)}

    def state(self) -> dict[str, np.ndarray]:
        moments = {f"optimizer.{name}": value.numpy() for name, value in self._optimizer.state[self._weights].items()}
        counts = np.array([self.updates, self._pending_count, *self.pushes.values()])
        model = {f"model.{name}": array for name, array in self._tensors.items()}
        return {"pending": self._pending.numpy(), "counts": counts, **model, **moments, **self._statistics.state()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        saved = {name: arrays[f"model.{name}"] for name in self._tensors}
        tasks, names = len(saved["task_mean"]), [name for name in arrays if name.startswith("optimizer.")]
        self._model.load(inherit(saved, self._tensors, {task: task for task in range(tasks)}))
        self._statistics.restore(arrays)
        self.updates, self._pending_count, *pushes = arrays["counts"].tolist()
        self.pushes = dict(zip(_COUNTS, pushes, strict=True))
        named = {name: self._tensors[name] for name, one in sorted(self._model.named_parameters()) if one.requires_grad}
        zeros = {name: np.zeros_like(array) for name, array in named.items()}

        def like_weights(name: str) -> torch.Tensor:
            array = arrays[name]
            return torch.tensor(
                grown(array, self._pending.numpy() * 0, lambda _: zeros, tasks) if array.ndim else array
            )

        self._optimizer.state[self._weights] = {name.partition(".")[2]: like_weights(name) for name in names}
        self._pending = like_weights("pending")

    def close(self) -> None:
        pass
