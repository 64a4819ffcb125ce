"""The saved policies that a run can build on: its parent, from `--init-from`, and its teacher, from `train.teacher`.

Each is checked before the run starts, and then handed to the run's learner.
"""

import logging
from pathlib import Path

from mtsac.acting.inheritance import check_inheritable, inherit, matched_tasks, require_same_keys
from mtsac.agents.learner import Learner, ReplayLearner
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.policy_files import build_policy
from mtsac.records.origin import Assistance
from mtsac.records.spec import PolicySpec
from mtsac.replay.teacher import Teacher
from mtsac.settings import privacy
from mtsac.settings.schema import Config
from mtsac.store.checkpoint import Checkpoint, read_checkpoint, with_private_settings, write_checkpoint
from mtsac.store.resume import ResumeStates
from mtsac.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Parent:
    """The checkpoint whose weights a new run starts from. The constructor refuses a checkpoint that does not fit."""

    def __init__(self, path: Path, config: Config, spec: PolicySpec) -> None:
        checkpoint = read_checkpoint(path)
        self._task_names = spec.task_names
        self._snapshot = checkpoint.snapshot
        self._config = checkpoint.config
        self.origin = checkpoint.origin.with_given(
            [Assistance("policy", 0, self._snapshot.env_steps, self._snapshot.digest)]
        )
        check_inheritable(self._snapshot.spec, spec, str(path))
        borrowed_heads = {name: head for name, head in config.held_out.items() if name not in spec.stand_ins}
        if unknown := [name for name, head in borrowed_heads.items() if head not in self._snapshot.spec.task_names]:
            raise InputError(
                f"task '{unknown[0]}' is not collected, and {path} has no head '{borrowed_heads[unknown[0]]}' for it. "
                f"Give it one of {', '.join(self._snapshot.spec.task_names)} with 'as'."
            )
        self._matched = matched_tasks(self._snapshot.spec, spec, config.train.init_tasks | borrowed_heads)
        require_same_keys(self._snapshot.spec, spec, self._matched, str(path))
        self._same_rewards = {
            task: parent_task
            for task, parent_task in self._matched.items()
            if _is_same_task(checkpoint, parent_task, config, task)
        }
        self._critics_folder = RunFolder(path) if config.train.init_critics else None
        if self._critics_folder and not self._critics_folder.has_state():
            raise InputError(f"'train.init_critics' needs a run folder with its resume/, and {path} is none.")

    def hand_to(self, learner: Learner) -> None:
        """Load the parent's policy into the learner, and its critics too if `train.init_critics` is set."""
        new_tasks = ", ".join(name for task, name in enumerate(self._task_names) if task not in self._matched)
        log.info(
            f"starting from a saved policy: tasks matched by name: {len(self._matched)}; new: {new_tasks or 'none'}"
        )
        parent_spec = self._snapshot.spec
        kept_heads = set(self._matched.values())
        if dropped := [name for name in parent_spec.task_names if parent_spec.head_index(name) not in kept_heads]:
            log.warning(
                f"this run drops the heads of {', '.join(dropped)}. To keep one, and see what becomes of it, "
                f"list its task, as in {{name: {dropped[0]}, collect: false}}."
            )
        learner.start_from(inherit(self._snapshot.tensors, learner.tensors(), self._matched))
        if self._critics_folder and isinstance(learner, ReplayLearner):  # A3C's critic came with the snapshot
            ResumeStates(self._critics_folder.resume).restore(
                lambda _, arrays: learner.take_critics(arrays, self._matched, self._same_rewards),
                self._config,
                tidy=False,
            )


def _is_same_task(parent: Checkpoint, parent_task: int, config: Config, task: int) -> bool:
    """Return whether a task has the same code and settings as in the parent, and so gives the same rewards."""
    old = parent.config.tasks[parent_task]
    new = privacy.shareable(config).tasks[task]
    same_entry = (old.suite, old.id, old.kwargs, old.wrappers) == (new.suite, new.id, new.kwargs, new.wrappers)
    old_code = parent.origin.code
    new_code = parent.origin.here().code
    same_code = all(old_code.get(module) == new_code.get(module) for module in plugins.modules_of_task(new))
    return same_entry and same_code and parent.config.metaworld.reward_version == config.metaworld.reward_version


class TeacherCheckpoint:
    """The checkpoint whose actions a run imitates.

    The run keeps a copy, so that a resumed run has the same teacher whatever has become of the original file.
    """

    def __init__(self, config: Config, spec: PolicySpec, folder: RunFolder, trusted: bool) -> None:
        is_first_start = not folder.has_state()
        self._copy_path = folder.resume / "teacher.safetensors"
        self._is_first_start = is_first_start
        path = Path(str(config.train.teacher)).expanduser() if is_first_start else self._copy_path
        if is_first_start and not path.exists():
            raise InputError(f"'train.teacher' is {path}, and there is no such checkpoint or run. Train it first.")
        self._checkpoint = with_private_settings(read_checkpoint(path), path)
        snapshot = self._checkpoint.snapshot
        trusted = trusted or set(snapshot.spec.imports) <= set(plugins.own_modules(config))
        try:
            self._teacher = Teacher(build_policy(self._checkpoint, path, trusted), spec, config.held_out)
        except ValueError as error:
            raise InputError(f"{path} cannot be this run's teacher: {error}.") from None
        self.origin = self._checkpoint.origin.with_given(
            [Assistance("teacher", 0, snapshot.env_steps, snapshot.digest)]
        )

    def hand_to(self, learner: Learner) -> None:
        if self._is_first_start:
            write_checkpoint(self._copy_path, self._checkpoint)
        assert isinstance(learner, ReplayLearner)  # the config's checks refuse a teacher for A3C
        learner.learn_from(self._teacher)
