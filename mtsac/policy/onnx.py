"""A policy as one ONNX model: raw observations in, and the tasks' own actions out."""

import json
import logging
import math
import warnings

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mtsac.core import parts
from mtsac.core.spec import PolicySpec
from mtsac.policy.policy import Policy


class _Deployed(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model, self.spec = policy.model, policy.spec
        self.matrix = _feature_matrix(self.spec) if self.spec.features().uses_previous else None
        own = [self.spec.spaces.of(task) for task in range(len(self.spec.task_names))]
        self.divisor = torch.tensor([[255.0 if spaces.observation_bytes else 1.0] for spaces in own])
        self.low = pad_sequence([torch.tensor(spaces.tasks[0].low) for spaces in own], batch_first=True)
        self.high = pad_sequence([torch.tensor(spaces.tasks[0].high) for spaces in own], batch_first=True)

    def forward(self, observation: Tensor, task: Tensor, previous: Tensor | None = None) -> Tensor:
        if previous is None or self.matrix is None:
            features = observation / self.divisor[task]
        else:
            features = torch.cat([observation, previous], 1) @ self.matrix
        outputs: Tensor = self.model(features, task)
        if self.spec.spaces.choices:
            return self.low[task].long() + outputs.argmax(1, keepdim=True)
        mean = outputs[:, : self.spec.action_size]
        low, high = self.low[task], self.high[task]
        action = (high + low) / 2 + (high - low) / 2 * (mean.tanh() if self.spec.squashed else mean)
        return torch.minimum(torch.maximum(action, low), high)


def as_onnx(policy: Policy) -> bytes:
    spec, deployed = policy.spec, _Deployed(policy).eval()
    size = math.prod(spec.spaces.observation_shape)
    inputs = {"observation": torch.zeros(3, size), "task": torch.zeros(3, dtype=torch.long)}
    if deployed.matrix is not None:
        inputs["previous"] = torch.zeros(3, size)
    batch = {0: torch.export.Dim("batch")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the packages that it could also have used
    with parts.blamed("the network cannot be exported to ONNX"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            deployed,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["action"],
            dynamic_shapes=[batch] * len(inputs),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update({key: json.dumps(value) for key, value in _metadata(policy).items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return bytes(program.model_proto.SerializeToString())


def _metadata(policy: Policy) -> dict[str, object]:
    spec, own = policy.spec, [policy.spec.spaces.of(task) for task in range(len(policy.tasks))]
    return {
        "tasks": policy.tasks,
        "observation_shapes": [spaces.observation_shape for spaces in own],
        "observation_structures": [spaces.structure for spaces in own],
        "action_shapes": [spaces.action_shape for spaces in own],
        "action_repeat": spec.acting.action_repeat,
        "version": policy.version,
        "digest": policy.digest,
    }


def _feature_matrix(spec: PolicySpec) -> Tensor:
    """Features are linear in an observation and the one before it, so the code that acts can be read off."""
    rows = []
    for unit in np.eye(2 * math.prod(spec.spaces.observation_shape)):
        current, previous = (part.reshape(spec.spaces.observation_shape) for part in np.split(unit, 2))
        features = spec.features()
        features(previous)
        rows.append(features(current))
    return torch.from_numpy(np.array(rows))
