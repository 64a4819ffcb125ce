"""A saved policy that says what it would do in a student's place, from the parts of the observation that it knows."""

from collections.abc import Collection, Iterator

import numpy as np

from mtsac.acting.policy import Policy
from mtsac.records.experience import Trajectories
from mtsac.records.spec import PolicySpec
from mtsac.spaces.features import Floats
from mtsac.spaces.task_spaces import WHOLE, WHOLE_IMAGE


class Teacher:
    """A ValueError says why it cannot teach this student."""

    def __init__(self, policy: Policy, student: PolicySpec, held_out: Collection[str] = ()) -> None:
        self._policy, spec = policy, policy.spec
        for key in ("action_repeat", "features"):
            if (theirs := getattr(spec.acting, key)) != getattr(student.acting, key):
                raise ValueError(f"it has 'policy.{key}: {theirs}'. Set that here too")
        taught = [name for name in student.task_names if name not in held_out]
        if unknown := [name for name in taught if name not in policy.tasks]:
            raise ValueError(f"it has no task '{unknown[0]}', only {', '.join(policy.tasks)}")
        self._tasks = {student.task_names.index(name): policy.task_index(name) for name in taught}
        self._columns = {task: list(_matched(spec, own, student, task)) for task, own in self._tasks.items()}
        self._actions = student.action_size

    def labels(self, chunk: Trajectories) -> Floats:
        """A decision for each of the chunk's observations."""
        owners, width = np.repeat(chunk.tasks, np.add(chunk.lengths, 1)), chunk.numbers.shape[1]
        features, heads = np.zeros((len(owners), self._policy.spec.feature_size), np.float32), np.zeros_like(owners)
        for task in set(chunk.tasks):
            heads[rows := owners == task] = self._tasks[task]
            for own, theirs in self._columns[task]:
                features[rows, own.start : own.stop] = (
                    chunk.numbers[rows, theirs.start : theirs.stop]
                    if theirs.start < width
                    else chunk.pixels[rows, theirs.start - width : theirs.stop - width] / np.float32(255)
                )
        decisions = self._policy.decide(features, heads.tolist())
        labels: Floats = decisions[:, : self._actions].clip(-1, 1)
        return labels


def _matched(teacher: PolicySpec, own: int, student: PolicySpec, task: int) -> Iterator[tuple[range, range]]:
    """The columns of each part that the teacher sees, and those of the same part in the student's rows."""
    known, met, name = teacher.spaces.of(own), student.spaces.of(task), student.task_names[task]
    if (known.choices, known.tasks[0].low, known.tasks[0].high) != (met.choices, met.tasks[0].low, met.tasks[0].high):
        raise ValueError(f"its task '{name}' has other actions")
    seen, stored = {slot.name for slot in teacher.layout.actor}, student.layout.places(task)
    for part, columns in teacher.layout.places(own).items():
        if teacher.layout.by_parts and part not in seen:
            continue
        shape, is_image = known.leaves[part].shape, part in known.images
        alike = [one for one, leaf in met.leaves.items() if (leaf.shape, one in met.images) == (shape, is_image)]
        if part not in alike and not (part in (WHOLE, WHOLE_IMAGE) and len(alike) == 1):  # which has no name to go by
            has = ", ".join(f"{one} {list(leaf.shape)}" for one, leaf in met.leaves.items())
            raise ValueError(f"it sees '{part}' {list(shape)}, and task '{name}' has no one such part: it has {has}")
        if len(theirs := stored.get(part if part in alike else alike[0], range(0))) != len(columns):
            raise ValueError(f"it sees the image '{part}', which the policy or its critics must see too, as large")
        yield columns, theirs
