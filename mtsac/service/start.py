"""Starts or resumes a run: checks first, then the socket and the workers, and torch last."""

import itertools
import logging
import os
import pkgutil
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from mtsac.agents.learner import ALGORITHMS, Learner, policy_spec
from mtsac.config.loading import load_config, to_yaml
from mtsac.config.rules import incomparable_changes
from mtsac.core.scores import Evaluation
from mtsac.core.settings import Config
from mtsac.core.spec import PolicySpec
from mtsac.errors import InputError, RunError
from mtsac.policy.inheritance import check_inheritable, inherit
from mtsac.service.clocks import RunClock
from mtsac.service.collection.training import Training
from mtsac.service.display import display
from mtsac.service.loop import Trainer
from mtsac.service.members.launchers import make_launcher
from mtsac.service.members.listening import listening, mark_finished
from mtsac.service.members.supervisor import Supervisor
from mtsac.service.signals import StopRequest
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.files import write_file
from mtsac.store.resume import VersionNumbers
from mtsac.store.run_folder import CONFIG, Record, RunFolder
from mtsac.store.tensorboard import TensorBoard
from mtsac.suites.spaces import shared_spaces
from mtsac.tables import counted
from mtsac.wire.connection import FILE_NAME

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """`best` and `best_file` are None if nothing was scored; `official` and `unseen` if they were not run."""

    run_dir: Path
    final_file: Path
    best_file: Path | None = None
    best: Evaluation | None = None
    official: Evaluation | None = None
    unseen: Evaluation | None = None


def run(config: Config, run_dir: str | os.PathLike[str] | None = None) -> Result:
    """Train to the end of the budget. An existing run in `run_dir` is resumed."""
    return launch(load_config(config), None if run_dir is None else Path(run_dir), "run", time.monotonic(), live=False)


def launch(config: Config, run_dir: Path | None, name: str, began: float, live: bool) -> Result:
    with StopRequest() as stop:
        spec = policy_spec(config, shared_spaces(config.tasks))
        folder = RunFolder(run_dir or _new_folder(name))
        with folder.claim():
            record = folder.record()
            if record and (changes := incomparable_changes(record.config, config)) and folder.has_progress():
                raise InputError(
                    f"{folder.path} holds a run with other settings, and its state or scores depend on "
                    f"{'; '.join(changes)}. Put them back, or choose another --run-dir."
                )
            if record and record.is_done_under(config):
                log.info(
                    f"{folder.path} is finished. A larger 'train.total_steps' or 'train.max_minutes' continues it."
                )
            else:
                _train(config, spec, folder, RunClock(began), stop, live)
            return _result(folder)


def _train(config: Config, spec: PolicySpec, folder: RunFolder, clock: RunClock, stop: StopRequest, live: bool) -> None:
    algorithm, workers = ALGORITHMS[config.algorithm], config.workers
    parent = None
    if config.train.init_from and not folder.has_state():
        parent = read_checkpoint(Path(config.train.init_from)).snapshot
        check_inheritable(parent.spec, spec, config.train.init_from)
    folder.write_record(Record(config))
    write_file(folder.path / CONFIG, to_yaml(config).encode())
    log.info(f"{config.algorithm} on {counted(len(config.tasks), 'task')}, in {folder.path}")
    if config.train.warmup_steps >= config.train.total_steps:
        log.warning("'train.warmup_steps' takes the whole of 'train.total_steps', so nothing will be learned")

    with ExitStack() as stack:
        server = stack.enter_context(listening(workers, folder))
        supervisor = Supervisor(make_launcher(config, folder.path / FILE_NAME), workers.timeout_seconds)
        stack.callback(supervisor.close)
        supervisor.add(algorithm.role, workers.collectors)
        supervisor.add("evaluate", workers.evaluators)
        counts = f"collectors: {workers.collectors}, evaluators: {workers.evaluators}"
        log.info(f"waiting for torch to load and workers to start ({counts})")

        learner: Learner = stack.enter_context(closing(pkgutil.resolve_name(algorithm.learner)(config, spec)))
        if parent:
            learner.start_from(inherit(parent, spec, learner.tensors()))
        versions = VersionNumbers(folder.resume / "next-version")
        stack.callback(_release, versions)
        board = stack.enter_context(closing(TensorBoard(folder.path / "tensorboard", config.log.tensorboard)))
        view = stack.enter_context(display(live))
        trainer = Trainer(
            Training(config, spec, learner, versions, clock), clock, folder, server, supervisor, board, view, stop
        )
        folder.write_record(Record(config, trainer.run()))
        mark_finished(folder)
        trainer.say_goodbye()


def _release(versions: VersionNumbers) -> None:
    with suppress(RunError):  # on a full disk the next start only skips some numbers
        versions.release_unused()


def _new_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot make {path}: {error.strerror}. Choose a --run-dir.") from None
        break
    return path


def _result(folder: RunFolder) -> Result:
    if not folder.best.exists():
        return Result(folder.path, folder.final)
    scores = read_checkpoint(folder.best).scores
    return Result(folder.path, folder.final, folder.best, *map(scores.get, ("selected", "official", "unseen")))
