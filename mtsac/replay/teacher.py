"""A checkpoint as a teacher: it labels a student's features with the actions that it would take there.

It runs in the trainer, so it can also label the rows that hindsight makes. Any other teacher needs raw observations,
and is asked by the actor (`acting/controllers.py`).
"""

from collections.abc import Collection, Iterator

import numpy as np

from mtsac.acting.policy import Policy
from mtsac.acting.saved_controllers import require_same_actions
from mtsac.records.experience import Trajectories
from mtsac.records.spec import PolicySpec
from mtsac.replay.links import Observations
from mtsac.spaces.features import Floats
from mtsac.spaces.task_spaces import WHOLE, WHOLE_IMAGE


class Teacher:
    """Reads the observation keys that it knows from the student's features. A ValueError says why it cannot."""

    def __init__(self, policy: Policy, student: PolicySpec, held_out: Collection[str] = ()) -> None:
        self._policy, spec = policy, policy.spec
        for key in ("action_repeat", "features"):
            if (theirs := getattr(spec.acting, key)) != getattr(student.acting, key):
                raise ValueError(f"it has 'policy.{key}: {theirs}'. Set that here too")
        if spec.acting.history > student.acting.history:
            raise ValueError(f"it has 'policy.history: {spec.acting.history}'. Set at least that here too")
        if spec.base:
            raise ValueError("it has a base policy. Wrap it in a callable, and name that as the teacher")
        taught = [name for name in student.task_names if name not in held_out]
        if unknown := [name for name in taught if name not in policy.tasks]:
            raise ValueError(f"it has no task '{unknown[0]}', only {', '.join(policy.tasks)}")
        self._tasks = {student.task_names.index(name): policy.task_index(name) for name in taught}
        self._columns = {task: list(_matched(spec, own, student, task)) for task, own in self._tasks.items()}
        self._actions = student.action_size

    def labels(self, chunk: Trajectories, observations: Observations) -> Floats:
        """Return the teacher's decision for each of the chunk's own observations."""
        spec, (numbers, pixels, actions, behind) = self._policy.spec, observations
        owners = np.repeat(chunk.tasks * 2, [*np.add(chunk.lengths, 1), *chunk.lead_lengths])
        features, heads = np.zeros((len(owners), spec.feature_size), np.float32), np.zeros_like(owners)
        width = numbers.shape[1]
        for task in set(chunk.tasks):
            heads[rows := owners == task] = self._tasks[task]
            for own, theirs in self._columns[task]:
                features[rows, own.start : own.stop] = (
                    numbers[rows, theirs.start : theirs.stop]
                    if theirs.start < width
                    else pixels[rows, theirs.start - width : theirs.stop - width] / np.float32(255)
                )
        labelled = slice(len(chunk.numbers))
        if not spec.inputs.is_just_features:
            actions = np.pad(actions, [(0, 0), (0, spec.action_size)])[:, : spec.action_size]
            features = Observations(features, pixels[:, :0], actions, behind).inputs(spec, labelled)
        decisions = self._policy.decide(features[labelled], heads[labelled].tolist())
        labels: Floats = decisions[:, : self._actions].clip(-1, 1)
        return labels


def _matched(teacher: PolicySpec, own: int, student: PolicySpec, task: int) -> Iterator[tuple[range, range]]:
    """Yield the columns of each key that the teacher sees, with the columns of that key in the student's rows."""
    teachers, students, name = teacher.spaces.of(own), student.spaces.of(task), student.task_names[task]
    require_same_actions(teachers.action_tree, student, task)
    seen, stored = {field.name for field in teacher.layout.actor}, student.layout.places(task)
    for key_name, columns in teacher.layout.places(own).items():
        if teacher.layout.by_keys and key_name not in seen:
            continue
        shape, is_image = teachers.observation_keys[key_name].shape, key_name in teachers.images
        alike = [
            other
            for other, key in students.observation_keys.items()
            if (key.shape, other in students.images) == (shape, is_image)
        ]
        if key_name not in alike and not (
            key_name in (WHOLE, WHOLE_IMAGE) and len(alike) == 1
        ):  # a lone array has no name
            has = ", ".join(f"{other} {list(key.shape)}" for other, key in students.observation_keys.items())
            raise ValueError(
                f"it sees '{key_name}' {list(shape)}, and task '{name}' has no single key like it: it has {has}"
            )
        if len(theirs := stored.get(key_name if key_name in alike else alike[0], range(0))) != len(columns):
            raise ValueError(f"it sees the image '{key_name}', which the policy or its critics must see too, as large")
        if teachers.image_ranges.get(key_name) != students.image_ranges.get(
            key_name if key_name in alike else alike[0]
        ):
            raise ValueError(f"it has 'image_ranges: {teachers.image_ranges}' for task '{name}'. Set that here too")
        yield columns, theirs
