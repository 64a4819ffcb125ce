"""Controllers that come from a file: an mtsac checkpoint, an ONNX export of mtsac's, or any other ONNX model.

Their inputs are matched to the task's observation keys by name. A ValueError from a constructor says why a file cannot
control this run's tasks.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtsac.acting.actor import PolicyActor
from mtsac.acting.controllers import Ask, Controller, Question
from mtsac.acting.policy import Policy
from mtsac.errors import require_extra
from mtsac.records.spec import PolicySpec
from mtsac.spaces.action_tree import ActionTree
from mtsac.spaces.task_spaces import WHOLE, WHOLE_IMAGE, Shape, Spaces, keys_of

_KEY_PREFIXES = "observation/", "observations/", "obs/", "observation.images.", "observation."
_DTYPES = {"float": "float32", "double": "float64"}  # ONNX's names, where they are not numpy's


class CheckpointController(Controller):
    """A saved policy of mtsac's."""

    def __init__(self, policy: Policy, spec: PolicySpec, held_out: Collection[str] = ()) -> None:
        if policy.spec.base:
            raise ValueError("it has a base itself. Name that base, and start from the policy with --init-from")
        self._policy, self._spec = policy, spec
        self._heads = _match_tasks(policy.tasks, policy.spec.acting.action_repeat, spec, held_out)
        seen = {field.name for field in policy.spec.layout.actor} if policy.spec.layout.by_keys else None
        self._sources = []
        for task, head in enumerate(self._heads):
            theirs = policy.spec.spaces.of(head)
            require_same_actions(theirs.action_tree, spec, task)
            shapes = {name: key.shape for name, key in theirs.observation_keys.items() if not seen or name in seen}
            self._sources.append(_match_keys(shapes, spec, task))

    def open(self, slots: int) -> Ask:
        policy = self._policy
        actor = PolicyActor(policy, [0] * slots)

        def ask(question: Question) -> NDArray[Any]:
            which = np.isin(np.arange(slots), question.slots)
            if question.is_first.any():
                heads = actor.tasks.copy()
                heads[question.slots] = [policy.task_index(policy.tasks[self._heads[task]]) for task in question.tasks]
                actor.assign(heads.tolist())
                actor.restart(np.isin(np.arange(slots), question.slots[question.is_first]))
            observations: list[Any] = [None] * slots
            for slot, row, executed in zip(question.slots, self._translate(question), question.executed, strict=True):
                observations[slot] = row
                actor.correct(slot, [executed] * actor.repeat)
            actor.observe(observations, which)
            actor.decide(which)
            actor.steps[which] += actor.repeat
            return np.array([actor.actions[slot] for slot in question.slots])

        return ask

    def _translate(self, question: Question) -> NDArray[Any]:
        """Return the observations as the saved policy's task would give them, flattened if they have keys."""
        task = int(question.tasks[0])
        theirs, count = self._policy.spec.spaces.of(self._heads[task]), len(question.slots)
        values = _values(self._sources[task], self._spec, task, question.observations)
        columns = [values.get(name, np.zeros((count, key.size))) for name, key in theirs.observation_keys.items()]
        return np.concatenate(columns, axis=1).reshape(count, *theirs.observation_shape)


class _OnnxModel(Controller):
    """An ONNX model, which runs on one thread of the CPU."""

    def __init__(self, session: Any, spec: PolicySpec) -> None:
        self._session, self._spec = session, spec
        self._inputs = {tensor.name: tensor for tensor in session.get_inputs()}

    def _typed(self, name: str, values: Any) -> NDArray[Any]:
        kind = self._inputs[name].type.removeprefix("tensor(").removesuffix(")")
        return np.asarray(values, _DTYPES.get(kind, kind))


class ExportController(_OnnxModel):
    """A policy that `mtsac export` has written. docs/guides/using-a-policy.md describes its inputs."""

    def __init__(self, session: Any, spec: PolicySpec, held_out: Collection[str]) -> None:
        super().__init__(session, spec)
        facts = session.get_modelmeta().custom_metadata_map
        if any(name.partition("/")[0] == "base" for name in self._inputs):
            raise ValueError("it has a base itself. Name that base, and start from the policy with --init-from")
        self._heads = _match_tasks(json.loads(facts["tasks"]), json.loads(facts["action_repeat"]), spec, held_out)
        shapes, structures = (json.loads(facts[f"observation_{what}"]) for what in ("shapes", "structures"))
        by_key = {name.removeprefix("observation/") for name in self._inputs if name.startswith("observation/")}
        self._sources = []
        for task, head in enumerate(self._heads):
            keys = keys_of(structures[head], tuple(shapes[head]), is_image=WHOLE_IMAGE in by_key)
            wanted = {name: key.shape for name, key in keys.items() if not by_key or name in by_key}
            self._sources.append(_match_keys(wanted, spec, task))
            if (shape := tuple(json.loads(facts["action_shapes"])[head])) != spec.spaces.of(task).action_shape:
                raise ValueError(f"its task '{spec.task_names[task]}' has other actions, of shape {list(shape)}")

    def open(self, slots: int) -> Ask:
        # What each slot's last call has left for its next: the observations for `previous`, and `next_history`.
        memory: dict[str, NDArray[Any]] = {}

        def remembered(name: str, question: Question, at_first: NDArray[Any]) -> NDArray[Any]:
            stored = memory.setdefault(name, np.zeros((slots, *at_first.shape[1:]), at_first.dtype))
            stored[question.slots[question.is_first]] = at_first[question.is_first]
            return np.array(stored[question.slots])

        def ask(question: Question) -> NDArray[Any]:
            task, count = int(question.tasks[0]), len(question.slots)
            tree = self._spec.action_format(task).tree
            feed = self._observation_inputs(question) | {"task": np.array(self._heads)[question.tasks]}
            for name in self._inputs:
                if name.partition("/")[0] == "previous":
                    current = feed[name.replace("previous", "observation", 1)]
                    feed[name] = remembered(name, question, current)
                    memory[name][question.slots] = current
            if "history" in self._inputs:
                at_first = np.zeros((count, self._inputs["history"].shape[1]), np.float32)
                feed["history"] = remembered("history", question, at_first)
                for part in tree.parts:
                    name = port_name("executed", part.name)
                    feed[name] = self._padded(name, question.executed.reshape(count, -1)[:, part.columns])
            names = [port_name("action", part.name) for part in tree.parts]
            outputs = self._session.run([*names, *["next_history"] * ("history" in feed)], feed)
            if "history" in feed:
                memory["history"][question.slots] = outputs.pop()
            return np.concatenate([array.reshape(count, -1) for array in outputs], 1)[:, : len(tree.low)]

        return ask

    def _observation_inputs(self, question: Question) -> dict[str, NDArray[Any]]:
        task = int(question.tasks[0])
        values = _values(self._sources[task], self._spec, task, question.observations)
        if "observation" in self._inputs:
            return {"observation": self._padded("observation", np.concatenate(list(values.values()), 1))}
        names = [name for name in self._inputs if name.startswith("observation/")]
        absent = np.zeros((len(question.slots), 0))  # a key of another task
        return {name: self._padded(name, values.get(name.removeprefix("observation/"), absent)) for name in names}

    def _padded(self, name: str, rows: NDArray[Any]) -> NDArray[Any]:
        """Fit flat rows to an input, which is as wide as the widest task needs."""
        shape = self._inputs[name].shape[1:]
        padded = np.zeros((len(rows), math.prod(shape)), rows.dtype)
        padded[:, : rows.shape[1]] = rows
        return self._typed(name, padded.reshape(len(rows), *shape))


class ForeignController(_OnnxModel):
    """Any other ONNX model. It takes the observation, or some of its keys by name, and gives a flat action."""

    def __init__(self, session: Any, spec: PolicySpec) -> None:
        super().__init__(session, spec)
        outputs = [tensor.name for tensor in session.get_outputs()]
        named = [name for name in outputs if name in ("action", "actions")] or outputs
        if len(named) > 1:
            raise ValueError(f"it has the outputs {', '.join(outputs)}. Call the one with the actions 'action'")
        self._output = named[0]
        self._shapes = {name: _row_shape(tensor.shape) for name, tensor in self._inputs.items() if name != "task"}
        self._takes_batches = all(_has_free_batch_axis(tensor.shape) for tensor in self._inputs.values())
        width = math.prod(_row_shape(session.get_outputs()[outputs.index(self._output)].shape))
        self._sources = []
        for task, name in enumerate(spec.task_names):
            if width != (needed := len(spec.action_format(task).tree.low)):
                raise ValueError(f"it gives {width} numbers, and an action of task '{name}' has {needed}")
            self._sources.append(self._match_inputs(spec.spaces.of(task), task))

    def open(self, slots: int) -> Ask:
        def ask(question: Question) -> NDArray[Any]:
            task, count = int(question.tasks[0]), len(question.slots)
            values = _values(self._sources[task], self._spec, task, question.observations)
            values |= {"task": question.tasks[:, None]} if "task" in self._inputs else {}
            pieces = [slice(None)] if self._takes_batches else [slice(row, row + 1) for row in range(count)]
            answers = [self._run({name: array[rows] for name, array in values.items()}) for rows in pieces]
            return np.concatenate(answers, axis=None).reshape(count, -1)

        return ask

    def _run(self, values: Mapping[str, NDArray[Any]]) -> Any:
        feed = {}
        for name, array in values.items():
            shape = [size if isinstance(size, int) else -1 for size in self._inputs[name].shape]
            feed[name] = self._typed(name, array.reshape(shape))
        return self._session.run([self._output], feed)[0]

    def _match_inputs(self, spaces: Spaces, task: int) -> dict[str, list[str]]:
        sources = {}
        for name, shape in self._shapes.items():
            key = next((name.removeprefix(prefix) for prefix in _KEY_PREFIXES if name.startswith(prefix)), name)
            if len(self._shapes) == 1 and key not in spaces.observation_keys:
                key = WHOLE
            sources[name] = _match_keys({key: shape}, self._spec, task)[key]
            for image in set(spaces.images) - spaces.image_ranges.keys():
                is_raw = "uint8" in self._inputs[name].type and shape == spaces.observation_keys[image].shape
                if image in sources[name] and not is_raw:
                    raise ValueError(
                        f"its input '{name}' is not the image '{image}' as the camera gives it, and the file does not "
                        "say how to convert that. Wrap the model in a callable that does"
                    )
        return sources


def onnx_controller(content: bytes, spec: PolicySpec, held_out: Collection[str] = ()) -> Controller:
    """Load an ONNX file."""
    require_extra("an .onnx base or teacher", "onnxruntime", "onnx")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no common class
        raise ValueError(f"ONNX Runtime cannot load it as one file ({str(error)[:200]})") from None
    is_export = {"tasks", "observation_structures"} <= session.get_modelmeta().custom_metadata_map.keys()
    return ExportController(session, spec, held_out) if is_export else ForeignController(session, spec)


def port_name(role: str, part: str) -> str:
    """Name an export's input or output for one part of an action."""
    return f"{role}/{part}" if part else role


def require_same_actions(theirs: ActionTree, spec: PolicySpec, task: int) -> None:
    ours = spec.action_format(task).tree
    same_parts = [(part.path, part.is_choice) for part in theirs.parts] == [(p.path, p.is_choice) for p in ours.parts]
    if not (same_parts and np.array_equal(theirs.low, ours.low) and np.array_equal(theirs.high, ours.high)):
        raise ValueError(f"its task '{spec.task_names[task]}' has other actions")


def _match_tasks(tasks: Sequence[str], action_repeat: int, spec: PolicySpec, held_out: Collection[str]) -> list[int]:
    """Return the saved policy's index for each of the run's tasks."""
    if action_repeat != spec.acting.action_repeat:
        raise ValueError(f"it has 'policy.action_repeat: {action_repeat}'. Set that here too")
    if len(tasks) == len(spec.task_names) == 1:
        return [0]
    names = [spec.task_names[spec.head_index(name)] if name in held_out else name for name in spec.task_names]
    if unknown := [name for name in names if name not in tasks]:
        raise ValueError(f"it has no task '{unknown[0]}', only {', '.join(tasks)}")
    return [list(tasks).index(name) for name in names]


def _match_keys(shapes: Mapping[str, Shape], spec: PolicySpec, task: int) -> dict[str, list[str]]:
    """Return, for each array that a controller takes, the task's observation keys that are joined to give it.

    A lone array has no name. It is the whole observation if that has its size, or else the one key of that size.
    """
    ours = spec.spaces.of(task).observation_keys
    sources = {}
    for name, shape in shapes.items():
        alike = [other for other, key in ours.items() if key.size == math.prod(shape)]
        is_lone = name in (WHOLE, WHOLE_IMAGE)
        if name in alike:
            sources[name] = [name]
        elif is_lone and sum(key.size for key in ours.values()) == math.prod(shape):
            sources[name] = list(ours)
        elif is_lone and len(alike) == 1:
            sources[name] = alike
        else:
            has = ", ".join(f"{other} {list(key.shape)}" for other, key in ours.items())
            raise ValueError(
                f"it sees '{name}' {list(shape)}, and task '{spec.task_names[task]}' has no single key like it: "
                f"it has {has}"
            )
    return sources


def _values(
    sources: Mapping[str, list[str]], spec: PolicySpec, task: int, observations: Any
) -> dict[str, NDArray[Any]]:
    """Return the flat rows of each array that a controller takes."""
    reader, values = spec.reader(task), {}
    for name, keys in sources.items():
        arrays = [reader.values_of(key, observations) for key in keys]
        values[name] = np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
    return values


def _has_free_batch_axis(shape: Sequence[Any]) -> bool:
    return bool(shape) and not isinstance(shape[0], int)


def _row_shape(shape: Sequence[Any]) -> Shape:
    """Return the shape of one row of an input or an output. Its first axis is the batch's if that is free, or 1."""
    sizes = shape[1:] if _has_free_batch_axis(shape) or (len(shape) > 1 and shape[0] == 1) else shape
    if not all(isinstance(size, int) for size in sizes):
        raise ValueError(f"it has a tensor of shape {list(shape)}, and only the first axis may have a free size")
    return tuple(sizes)
