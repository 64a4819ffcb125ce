"""Exports a policy as one ONNX model, which takes raw observations and gives the tasks' own actions."""

import json
import logging
import math
import warnings
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mtsac.acting.in_torch import features_of
from mtsac.acting.policy import Policy
from mtsac.acting.saved_controllers import port_name
from mtsac.extensions import plugins
from mtsac.records.spec import PolicySpec
from mtsac.spaces.action_tree import ActionPart
from mtsac.spaces.layout import Field

_ROWS = 3  # of the dummy inputs
# What the metadata says about the inputs that a caller cannot guess.
_HOW_TO_FILL = {
    "previous": "the observation of the previous call, or the current one at an episode's first call",
    "history": "zeros at an episode's first call, and then the output next_history of the previous call",
    "executed": "the action that was executed after the previous call. It is ignored at an episode's first call",
    "base": "the base policy's action for this observation",
}


class _ActionPorts(nn.Module):
    """Converts between decisions and the model's inputs and outputs, of which there is one for each part of an action.

    `ActionFormat` does the same job in numpy.
    """

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        trees = [spec.action_format(task).tree for task in range(len(spec.task_names))]
        self.tree = max(trees, key=lambda tree: len(tree.low))  # a narrower task's actions are padded
        self.low = pad_sequence([torch.tensor(tree.low, dtype=torch.float32) for tree in trees], batch_first=True)
        self.high = pad_sequence([torch.tensor(tree.high, dtype=torch.float32) for tree in trees], batch_first=True)
        # In a decision, the parts that are choices come first.
        self.parts = sorted(self.tree.parts, key=lambda part: not part.is_choice)

    def dummy(self, role: str, rows: int) -> dict[str, Tensor]:
        """Return dummy values of the ports for one action, by name."""
        return {
            port_name(role, part.name): torch.zeros(
                rows, math.prod(part.shape), dtype=torch.long if part.is_choice else torch.float32
            )
            for part in self.tree.parts
        }

    def to_decision(self, given: dict[str, Tensor], role: str, task: Tensor) -> Tensor:
        pieces = []
        for part in self.parts:
            values, low, high = given[port_name(role, part.name)], *self._bounds(part, task)
            if part.is_choice:
                options = (values - low.long()).split(1, dim=1)  # type: ignore[no-untyped-call]
                counts = self._option_counts(part)
                pieces += [
                    (option == torch.arange(count)).float() for option, count in zip(options, counts, strict=True)
                ]
            else:
                pieces.append(((2 * values - high - low) / torch.where(high > low, high - low, math.inf)).clamp(-1, 1))
        return torch.cat(pieces, 1)

    def to_actions(self, decision: Tensor, task: Tensor) -> list[Tensor]:
        actions, start = {}, 0
        for part in self.parts:
            low, high = self._bounds(part, task)
            widths = self._option_counts(part) if part.is_choice else [math.prod(part.shape)]
            pieces = torch.split(decision[:, start : start + sum(widths)], widths, 1)
            start += sum(widths)
            if part.is_choice:
                actions[part] = low.long() + torch.cat([piece.argmax(1, keepdim=True) for piece in pieces], 1)
            else:
                actions[part] = torch.minimum(torch.maximum((high + low) / 2 + (high - low) / 2 * pieces[0], low), high)
        return [actions[part] for part in self.tree.parts]

    def _bounds(self, part: ActionPart, task: Tensor) -> tuple[Tensor, Tensor]:
        return self.low[task][:, part.columns], self.high[task][:, part.columns]

    def _option_counts(self, part: ActionPart) -> list[int]:
        return [int(count) for count in (self.tree.high - self.tree.low + 1)[part.columns]]


class _Deployed(nn.Module):
    """The whole policy as one module: features, history, network, action head and bounds."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model, self.spec = policy.model, policy.spec
        self.features, self.head = features_of(self.spec, self.spec.layout.actor), policy.head
        self.ports = _ActionPorts(self.spec)
        self.heads = torch.tensor(list(map(self.spec.head_index, self.spec.task_names)))
        self.example = _example(self.spec)
        self.output_names = list(self.ports.dummy("action", _ROWS))
        if self.spec.base:
            self.example |= self.ports.dummy("base", _ROWS)
        if (history := self.spec.acting.history) > 1:
            # The state that goes from call to call: 1 once the episode has begun, the features, and the decisions.
            self.state_sizes = [1, (history - 1) * self.spec.feature_size, (history - 2) * self.spec.action_size]
            self.example |= {"history": torch.zeros(_ROWS, sum(self.state_sizes))} | self.ports.dummy("executed", _ROWS)
            self.output_names.append("next_history")

    def forward(self, *tensors: Tensor) -> Any:
        spec, given = self.spec, dict(zip(self.example, tensors, strict=True))
        if spec.layout.by_keys:
            observation: Any = {name.removeprefix("observation/"): tensor for name, tensor in given.items()}
            previous: Any = {name.removeprefix("previous/"): tensor for name, tensor in given.items()}
        else:
            observation, previous = given["observation"], given.get("previous")
        task = self.heads[given["task"]]
        features = self.features(observation, previous, task)
        if spec.base:
            base = self.ports.to_decision(given, "base", task)
            features = torch.cat([features[:, : spec.layout.base.start], base, features[:, spec.layout.base.stop :]], 1)
        state: list[Tensor] = []
        if spec.acting.history > 1:
            executed = self.ports.to_decision(given, "executed", task)
            features, *state = self._with_history(features, executed, given["history"])
        elif not spec.inputs.is_just_features:
            features = spec.inputs.join(features[:, None], None)
        return *self.ports.to_actions(self.head.greedy(self.model(features, task)), task), *state

    def _with_history(self, features: Tensor, executed: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's inputs, and the next state."""
        history = self.spec.acting.history
        has_begun, earlier_features, earlier_decisions = torch.split(state, self.state_sizes, 1)
        earlier_features = torch.where(has_begun > 0, earlier_features, features.repeat(1, history - 1))
        all_features = torch.cat([features, earlier_features], 1)
        decisions = torch.cat([executed * has_begun, earlier_decisions], 1)
        inputs = self.spec.inputs.join(torch.unflatten(all_features, 1, (history, -1)), decisions)
        kept = all_features[:, : self.state_sizes[1]], decisions[:, : self.state_sizes[2]]
        return inputs, torch.cat([torch.ones_like(has_begun), *kept], 1)


def _example(spec: PolicySpec) -> dict[str, Tensor]:
    """Return dummy inputs, by name. Numbers are flat, and an image is as its camera gives it."""
    layout, rows = spec.layout, _ROWS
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
    deployed = _Deployed(policy).eval()
    inputs = deployed.example
    batch = {0: torch.export.Dim("batch")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the packages that it could also have used
    with plugins.blamed("the network cannot be exported to ONNX"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            deployed,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=deployed.output_names,
            dynamic_shapes=[(batch,) * len(inputs)],
            verbose=False,
        )
    assert program is not None
    hints = {name: _HOW_TO_FILL[role] for name in inputs if (role := name.partition("/")[0]) in _HOW_TO_FILL}
    metadata = _metadata(policy) | {"how_to_fill": hints}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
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
        "action_structure": spec.spaces.action_structure,
        "history": spec.acting.history,
        "base": msgspec.to_builtins(spec.base),
        "version": policy.version,
        "digest": policy.digest,
    }
