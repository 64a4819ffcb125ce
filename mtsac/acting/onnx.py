"""Exports a policy as one ONNX model, which takes raw observations and gives the tasks' own actions."""

import json
import logging
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mtsac.acting.in_torch import features_of
from mtsac.acting.policy import Policy
from mtsac.extensions import plugins
from mtsac.records.spec import PolicySpec
from mtsac.spaces.layout import Field


class _Deployed(nn.Module):
    """The whole policy as one module: features, network, action head and bounds."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model, self.spec = policy.model, policy.spec
        self.features, self.head = features_of(self.spec, self.spec.layout.actor), policy.head
        self.names = list(_example(self.spec))
        own = [self.spec.spaces.of(task) for task in range(len(self.spec.task_names))]
        self.heads = torch.tensor(list(map(self.spec.head_index, self.spec.task_names)))
        self.low = pad_sequence([torch.tensor(spaces.tasks[0].low) for spaces in own], batch_first=True)
        self.high = pad_sequence([torch.tensor(spaces.tasks[0].high) for spaces in own], batch_first=True)

    def forward(self, *inputs: Tensor) -> Any:
        given = dict(zip(self.names, inputs, strict=True))
        if self.spec.layout.by_keys:
            observation: Any = {name.removeprefix("observation/"): tensor for name, tensor in given.items()}
            previous: Any = {name.removeprefix("previous/"): tensor for name, tensor in given.items()}
        else:
            observation, previous = given["observation"], given.get("previous")
        task = self.heads[given["task"]]
        decision = self.head.greedy(self.model(self.features(observation, previous, task), task))
        if self.spec.spaces.choices:
            return self.low[task].long() + decision.argmax(1, keepdim=True)
        low, high = self.low[task], self.high[task]
        action = (high + low) / 2 + (high - low) / 2 * decision
        return torch.minimum(torch.maximum(action, low), high)


def _example(spec: PolicySpec) -> dict[str, Tensor]:
    """Return dummy inputs, by name. Numbers are flat, and an image is as its camera gives it."""
    layout, rows = spec.layout, 3
    fields = {f"/{field.name}": field for field in layout.actor}
    if not layout.by_keys:
        fields = {"": Field("", spec.spaces.observation_shape, layout.size)}
    scaled = {name for task in range(len(spec.task_names)) for name in spec.spaces.of(task).image_ranges}
    inputs = {
        f"observation{name}": torch.zeros(
            rows, *field.raw, dtype=torch.float32 if field.name in scaled else torch.uint8
        )
        if field.image_format
        else torch.zeros(rows, math.prod(field.raw))
        for name, field in fields.items()
    }
    earlier = [
        name for name, field in fields.items() if not field.image_format and layout.derivation(field.raw).uses_previous
    ]
    previous = {f"previous{name}": inputs[f"observation{name}"].clone() for name in earlier}
    return inputs | {"task": torch.zeros(rows, dtype=torch.long)} | previous


def as_onnx(policy: Policy) -> bytes:
    inputs, deployed = _example(policy.spec), _Deployed(policy).eval()
    batch = {0: torch.export.Dim("batch")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the packages that it could also have used
    with plugins.blamed("the network cannot be exported to ONNX"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            deployed,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["action"],
            dynamic_shapes=[(batch,) * len(inputs)],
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
