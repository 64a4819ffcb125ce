"""What `--init-from` names: checked before the run starts, and handed to its learner."""

import logging
from pathlib import Path

from mtsac.agents.learner import Learner
from mtsac.core.settings import Config
from mtsac.core.spec import PolicySpec
from mtsac.errors import InputError
from mtsac.policy.inheritance import check_inheritable, inherit, matched_tasks
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.resume import ResumeStates
from mtsac.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Parent:
    def __init__(self, path: Path, config: Config, spec: PolicySpec) -> None:
        checkpoint, self._names = read_checkpoint(path), spec.task_names
        self._snapshot, self._config = checkpoint.snapshot, checkpoint.config
        check_inheritable(self._snapshot.spec, spec, str(path))
        self._matched = matched_tasks(self._snapshot.spec, spec, config.train.init_tasks)
        self._folder = RunFolder(path) if config.train.init_critics else None
        if self._folder and not self._folder.has_state():
            raise InputError(f"'train.init_critics' needs a run folder with its resume/, and {path} is none.")

    def hand_to(self, learner: Learner) -> None:
        new = ", ".join(name for task, name in enumerate(self._names) if task not in self._matched)
        log.info(f"starting from a saved policy: tasks matched by name: {len(self._matched)}; new: {new or 'none'}")
        learner.start_from(inherit(self._snapshot.tensors, learner.tensors(), self._matched))
        if self._folder:
            ResumeStates(self._folder.resume).restore(
                lambda _, arrays: learner.take_critics(arrays, self._matched), self._config, tidy=False
            )
