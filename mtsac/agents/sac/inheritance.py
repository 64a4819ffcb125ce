"""Starting from another run's critics and temperatures."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from mtsac.agents.sac.adam import weights_of
from mtsac.agents.sac.flat import FlatNetwork
from mtsac.agents.sac.update import State
from mtsac.errors import InputError
from mtsac.policy.inheritance import inherit, is_by_task


def take_over(state: State, critic: FlatNetwork, theirs: Mapping[str, np.ndarray], matched: Mapping[int, int]) -> None:
    """Adam's moments start afresh."""
    critics, temperatures = (weights_of(torch.from_numpy(theirs[name])) for name in ("critics", "log_temperature"))
    ours = weights_of(state["critics"])
    shapes = {
        name: (len(temperatures), *part.shape[1:]) if is_by_task(name) else part.shape
        for name, part in critic.named(ours[0]).items()
    }
    sizes = [math.prod(shape) for shape in shapes.values()]
    if critics.shape != (len(ours), sum(sizes)):
        raise InputError("'train.init_critics': that run has other critics. Use the settings that it was trained with.")
    for own, other in zip(ours, critics, strict=True):
        old = {
            name: part.view(shape).numpy()
            for (name, shape), part in zip(shapes.items(), other.split(sizes), strict=True)
        }
        fresh = {name: part.cpu().numpy() for name, part in critic.named(own).items()}
        own.copy_(torch.from_numpy(np.concatenate(list(inherit(old, fresh, matched).values()), axis=None)))
    state["targets"].copy_(ours)
    for task, source in matched.items():
        weights_of(state["log_temperature"])[task] = temperatures[source]
