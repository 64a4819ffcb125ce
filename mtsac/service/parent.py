"""What `--init-from` and `train.teacher` name: checked before the run starts, and handed to its learner."""

import logging
from pathlib import Path

from mtsac.acting.inheritance import check_inheritable, inherit, matched_tasks, require_same_keys
from mtsac.acting.teacher import Teacher
from mtsac.agents.learner import Learner
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.policy_files import policy_of
from mtsac.records.origin import Assistance
from mtsac.records.spec import PolicySpec
from mtsac.settings import privacy
from mtsac.settings.schema import Config
from mtsac.store.checkpoint import Checkpoint, read_checkpoint, with_private_settings, write_checkpoint
from mtsac.store.resume import ResumeStates
from mtsac.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Parent:
    def __init__(self, path: Path, config: Config, spec: PolicySpec) -> None:
        checkpoint, self._names = read_checkpoint(path), spec.task_names
        self._snapshot, self._config = checkpoint.snapshot, checkpoint.config
        self.origin = checkpoint.origin.with_given(
            [Assistance("policy", 0, self._snapshot.env_steps, self._snapshot.digest)]
        )
        check_inheritable(self._snapshot.spec, spec, str(path))
        borrowed = {name: head for name, head in config.held_out.items() if name not in spec.stand_ins}
        if unknown := [name for name, head in borrowed.items() if head not in self._snapshot.spec.task_names]:
            raise InputError(
                f"task '{unknown[0]}' is not collected, and {path} has no head '{borrowed[unknown[0]]}' for it. "
                f"Give it one of {', '.join(self._snapshot.spec.task_names)} with 'as'."
            )
        self._matched = matched_tasks(self._snapshot.spec, spec, config.train.init_tasks | borrowed)
        require_same_keys(self._snapshot.spec, spec, self._matched, str(path))
        self._same_rewards = {
            ours: theirs for ours, theirs in self._matched.items() if _is_same_task(checkpoint, theirs, config, ours)
        }
        self._folder = RunFolder(path) if config.train.init_critics else None
        if self._folder and not self._folder.has_state():
            raise InputError(f"'train.init_critics' needs a run folder with its resume/, and {path} is none.")

    def hand_to(self, learner: Learner) -> None:
        new = ", ".join(name for task, name in enumerate(self._names) if task not in self._matched)
        log.info(f"starting from a saved policy: tasks matched by name: {len(self._matched)}; new: {new or 'none'}")
        old, kept = self._snapshot.spec, set(self._matched.values())
        if dropped := [name for name in old.task_names if old.head_index(name) not in kept]:
            log.warning(
                f"this run drops the heads of {', '.join(dropped)}. To keep one, and see what becomes of it, "
                f"list its task, as in {{name: {dropped[0]}, collect: false}}."
            )
        learner.start_from(inherit(self._snapshot.tensors, learner.tensors(), self._matched))
        if self._folder:
            ResumeStates(self._folder.resume).restore(
                lambda _, arrays: learner.take_critics(arrays, self._matched, self._same_rewards),
                self._config,
                tidy=False,
            )


def _is_same_task(parent: Checkpoint, theirs: int, config: Config, ours: int) -> bool:
    """Return whether a task is made by the same code and settings as in the parent, and so pays the same."""
    old, new = parent.config.tasks[theirs], privacy.shareable(config).tasks[ours]
    same_entry = (old.suite, old.id, old.kwargs, old.wrappers) == (new.suite, new.id, new.kwargs, new.wrappers)
    then, now = parent.origin.code, parent.origin.here().code
    same_code = all(then.get(module) == now.get(module) for module in plugins.modules_of_task(new))
    return same_entry and same_code and parent.config.metaworld.reward_version == config.metaworld.reward_version


class HiredTeacher:
    """A run keeps a copy, so that a resume has the same one, whatever has become of the file."""

    def __init__(self, config: Config, spec: PolicySpec, folder: RunFolder, trusted: bool) -> None:
        begins = not folder.has_state()
        self._copy, self._begins = folder.resume / "teacher.safetensors", begins
        path = Path(str(config.train.teacher)).expanduser() if begins else self._copy
        if begins and not path.exists():
            raise InputError(f"'train.teacher' is {path}, and there is no such checkpoint or run. Train it first.")
        self._checkpoint = with_private_settings(read_checkpoint(path), path)
        snapshot = self._checkpoint.snapshot
        trusted = trusted or set(snapshot.spec.imports) <= set(plugins.own_modules(config))
        try:
            self._teacher = Teacher(policy_of(self._checkpoint, path, trusted), spec, config.held_out)
        except ValueError as error:
            raise InputError(f"{path} cannot be this run's teacher: {error}.") from None
        self.origin = self._checkpoint.origin.with_given(
            [Assistance("teacher", 0, snapshot.env_steps, snapshot.digest)]
        )

    def hand_to(self, learner: Learner) -> None:
        if self._begins:
            write_checkpoint(self._copy, self._checkpoint)
        learner.learn_from(self._teacher)
