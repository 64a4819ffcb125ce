"""Starts or resumes a run.

The input is checked first, then the workers are started, and torch is loaded last. So bad input is refused quickly, and
the workers start up while torch loads.
"""

import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mtsac.agents.learner import Learner, ReplayLearner, fitted_replay, make_learner, policy_spec
from mtsac.config.defaults import has_default_replay_size, with_history_of
from mtsac.config.loading import load_config
from mtsac.config.resuming import require_heads, with_new_reward_scale
from mtsac.config.settling import settle
from mtsac.controller_files import assistance_from, identify, keep_copies, load_controllers
from mtsac.datasets.demonstrations import Demonstrations, read_again
from mtsac.envs.checks import undisturbed
from mtsac.envs.key_order import ordered_like
from mtsac.envs.starts import find_demonstrated_seeds
from mtsac.envs.task_set import TaskSet
from mtsac.errors import InputError, MtsacError, RunError, first_line
from mtsac.extensions import code, plugins
from mtsac.extensions.code import SCRIPT
from mtsac.processes import StopRequest
from mtsac.records.origin import Origin
from mtsac.records.scores import Evaluation
from mtsac.records.spec import PolicySpec
from mtsac.score_text import counted
from mtsac.service.coordinator import Coordinator
from mtsac.service.display import display
from mtsac.service.parent import Parent, TeacherCheckpoint
from mtsac.service.run import Run, Stage
from mtsac.service.scoring import OnScore, Scoring
from mtsac.service.sinks import Sinks
from mtsac.service.stages import ScoringStage, Trainer, TrainingStage
from mtsac.service.training import Training
from mtsac.settings import keys, privacy
from mtsac.settings.schema import Config
from mtsac.store.checkpoint import BEST, FINAL, read_checkpoint
from mtsac.store.logs import METRIC_KEYS
from mtsac.store.resume import ResumeStates
from mtsac.store.run_folder import RunFolder
from mtsac.workers.clocks import Now, RunClock
from mtsac.workers.hardware import start_hardware
from mtsac.workers.pool import WorkerPool, inline_workers, process_workers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """The files and scores of a run.

    `best` and `best_file` are None if nothing was scored. `official` and `unseen` are the best version's scores under
    those plans, and are None if the plans were not run.
    """

    run_dir: Path
    final_file: Path
    best_file: Path | None = None
    best: Evaluation | None = None
    official: Evaluation | None = None
    unseen: Evaluation | None = None


@dataclass(frozen=True)
class Setup:
    """The choices about how a run is carried out that are not in its config."""

    make_workers: Callable[[Config, RunFolder], AbstractContextManager[WorkerPool]] = process_workers
    now: Now = time.monotonic
    began: float = field(default_factory=time.monotonic)  # when the command started, by `now`
    live_view: bool = False
    name: str = "run"  # the first word of the run folder's name, if no folder is given
    on_score: OnScore = lambda evaluation: False
    trusted: bool = False  # whether the modules that a folder's stored settings name may be imported


def run(
    config: Config,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    inline: bool = False,
    on_score: OnScore | None = None,
    trust_imports: bool = False,
) -> Result:
    """Train until the budget is spent. An existing run in `run_dir` is resumed.

    With `inline`, the workers run in this process. `on_score` is called with each evaluation, and ends training by
    returning true. With `trust_imports`, someone else's run may import modules that its stored settings name and
    `config` does not.
    """
    pool = inline_workers if inline else process_workers
    setup = Setup(pool, on_score=on_score or (lambda evaluation: False), trusted=trust_imports)
    return start(load_config(config), None if run_dir is None else Path(run_dir), setup)


def start(config: Config, run_dir: Path | None, setup: Setup) -> Result:
    """Open the run folder, and carry the run on from the stage that it is at."""
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        stack.enter_context(undisturbed())
        folder = RunFolder(run_dir or _new_folder(setup.name, stack))
        stack.callback(folder.close)
        try:
            opened = Run(folder, config, setup.trusted)
            if opened.stage is Stage.DONE:
                remedy = (
                    "A higher 'train.stop_at', or null,"
                    if opened.ending.cause == "stop_at"
                    else "A larger 'train.total_steps' or 'train.max_minutes'"
                )
                if opened.config.train.is_offline:
                    remedy = "A larger 'train.offline_updates', or a 'train.total_steps' above 0,"
                log.info(f"{folder.shown} is finished. {remedy} continues it.")
            else:
                code_copy = code.take_copy(plugins.own_modules(opened.config))
                with code.pinned(code_copy), ExitStack() as hardware:
                    _run_stages(opened, code_copy, setup, stop, hardware)
        except (OSError, MemoryError) as error:
            raise RunError(f"the system refused something ({first_line(error)}). Earlier files are whole.") from error
        return _result(folder)


def _run_stages(opened: Run, code_copy: code.Copy, setup: Setup, stop: StopRequest, hardware: ExitStack) -> None:
    """Check the input, claim the folder, start the workers, train, and wait for the last scores."""
    _require_no_withheld_settings(opened)
    is_offline = opened.config.train.is_offline
    if opened.config.external and setup.make_workers is inline_workers and not is_offline:
        raise InputError("external tasks reach the trainer through its socket, which an inline run does not have.")
    config, drivers = start_hardware(_with_known_key_order(opened), code_copy, hardware)
    settled = settle(config, opened.known_tasks, setup.make_workers is inline_workers)
    config = settled.config
    goal_rules = settled.goal_rules
    has_copies = opened.stage is not Stage.NEW and (opened.folder.has_state() or opened.stage is Stage.SCORE)
    copies = opened.folder.path if has_copies else None
    spec = policy_spec(config, settled.spaces, identify(config, "base", copies), identify(config, "teacher", copies))
    plugins.require_trust(
        f"the base {config.policy.base}", set(spec.imports) - set(plugins.own_modules(config)), setup.trusted
    )
    controllers = load_controllers(spec, config, copies, with_teacher=True)
    if setup.make_workers is process_workers:
        _require_importable(config)

    trains = opened.stage is not Stage.SCORE
    is_first_start = trains and not opened.folder.has_state()
    if is_first_start:
        opened.require_same_inputs()
    if is_first_start and not config.train.init_from:
        require_heads(config, ())
    parent = Parent(Path(config.train.init_from), config, spec) if is_first_start and config.train.init_from else None
    has_checkpoint_teacher = trains and config.train.teacher and not spec.teacher
    teacher = TeacherCheckpoint(config, spec, opened.folder, setup.trusted) if has_checkpoint_teacher else None

    changed_tasks = opened.changed_tasks(config, settled.signatures)
    demonstrations = None
    if is_first_start and config.demonstrations:
        demonstrations = Demonstrations(config, spec, settled.traits, goal_rules, controllers)
    elif trains and changed_tasks:
        demonstrations = read_again(
            config, spec, settled.traits, goal_rules, changed_tasks, opened.earlier_assistance.given, controllers
        )
        config = with_new_reward_scale(config, opened.record.as_asked, settled.traits)
    may_resize = opened.stage is Stage.NEW and has_default_replay_size(opened.config)
    demonstration_rows = max(demonstrations.rows.values(), default=0) if demonstrations else 0
    config = fitted_replay(config, spec, may_resize, demonstration_rows)
    if opened.known_tasks and opened.known_tasks != config.task_names:
        _require_state_fits_new_tasks(opened, config, spec)

    sinks = Sinks(config, opened.folder)  # made now, so that a bad sink is refused before anything is written
    origin = _with_assistance(opened.earlier_assistance, parent, teacher, demonstrations)
    origin = origin.with_given(assistance_from(spec))
    if is_first_start or changed_tasks or opened.tasks_changed:
        origin = replace(origin, demonstrated_seeds=find_demonstrated_seeds(TaskSet(config), spec, origin))
    opened.claim(config, code_copy, settled.signatures, origin)
    if not has_copies:
        keep_copies(config, spec, opened.folder.path)
    _log_start(opened)

    with _noting_failure(opened.folder), ExitStack() as stack:
        pool = stack.enter_context(setup.make_workers(config, opened.folder))
        clock = RunClock(setup.began, setup.now)
        view = stack.enter_context(display(setup.live_view))
        stack.callback(sinks.close)
        scoring = _make_scoring(opened, sinks, setup.on_score)
        coordinator = Coordinator(opened, pool, scoring, setup.now)
        if coordinator.clients:
            stack.callback(coordinator.clients.close)
        trainer = Trainer(opened, coordinator, scoring, sinks, view, clock, stop, drivers)
        for driver in () if is_offline else drivers:
            driver.begin(opened.folder.path)
        if trains and not is_offline:
            pool.start(config.collector_role, config.workers.collectors)
        if config.is_scored:
            pool.start("evaluate", config.workers.evaluators)
        if opened.stage is Stage.SCORE:
            opened.history.repair_logs(saved_at=None)
            clock.earlier_seconds = opened.ending.seconds
            sinks.open(resumed_at=None)
        else:
            without_spares = {"train.spare_threads": 0} if pool.is_inline else {}  # an inline run keeps to one core
            learner = stack.enter_context(_open_learner(keys.amended(config, without_spares), spec))
            if parent:
                parent.hand_to(learner)
            if teacher:
                teacher.hand_to(learner)
            versions = stack.enter_context(closing(opened.version_numbers()))
            training = Training(config, spec, learner, versions, clock, goal_rules, controllers)
            TrainingStage(trainer, training, demonstrations).run()
        ScoringStage(trainer).run()


def _make_scoring(opened: Run, sinks: Sinks, on_score: OnScore) -> Scoring:
    """Set up the run's scoring, so that each score goes to the sinks and to `on_score`."""

    def announce(evaluation: Evaluation) -> object:
        sinks.add("eval", msgspec.to_builtins(evaluation))
        return on_score(evaluation)

    return Scoring(opened.tasks, opened.repeatable_tasks, opened.folder, opened.history, announce)


@contextmanager
def _open_learner(config: Config, spec: PolicySpec) -> Iterator[Learner]:
    learner = make_learner(config, spec, METRIC_KEYS)
    try:
        yield learner
    finally:
        if isinstance(learner, ReplayLearner):
            learner.close()


def _with_known_key_order(opened: Run) -> Config:
    """Return the config with the observation keys in the order of the run's stored policy, or of its parent."""
    config = opened.config
    stored = opened.history.best or opened.history.final
    if stored:  # a run of format 3 records the order only in its checkpoints
        return ordered_like(config, stored.snapshot.spec, {})
    if config.train.init_from and not opened.folder.has_state():
        parent = read_checkpoint(Path(config.train.init_from)).snapshot.spec
        return ordered_like(with_history_of(parent, config), parent, config.train.init_tasks | config.held_out)
    return config


def _with_assistance(
    origin: Origin, parent: Parent | None, teacher: TeacherCheckpoint | None, demonstrations: Demonstrations | None
) -> Origin:
    """Add the help that this start is given to `origin`. A parent or a teacher passes on the help that it was given."""
    seeds = set(origin.demonstrated_seeds)
    for source in (parent, teacher):
        if source:
            origin = origin.with_given(source.origin.given)
            seeds.update(source.origin.demonstrated_seeds)
    origin = origin.with_given(demonstrations.given if demonstrations else ())
    return replace(origin, demonstrated_seeds=tuple(sorted(seeds)))


@contextmanager
def _noting_failure(folder: RunFolder) -> Iterator[None]:
    """Write a `RunError` into the run folder, so that a report can say why the run failed."""
    try:
        yield
    except RunError as error:
        with suppress(MtsacError, OSError):
            folder.note_failure(str(error))
        raise


def _require_no_withheld_settings(opened: Run) -> None:
    """Refuse a config that was copied from a shared file, in which private values are blanked out."""
    settings = keys.flatten(opened.config)
    del settings["recipe"]  # the values that the run takes from it are among the other settings
    if opened.stage is not Stage.NEW:
        # Only a new run reads these.
        del settings["train.init_from"], settings["train.teacher"], settings["policy.base"], settings["demonstrations"]
    if key := next(privacy.marked(settings), None):
        raise InputError(f"'{key}' was withheld from the files of the run that it comes from. Give it with --set.")


def _require_importable(config: Config) -> None:
    """Refuse plug-ins and tasks that a worker process could not import."""
    if SCRIPT in plugins.own_modules(config):
        raise InputError(
            f"a plug-in or task named '{SCRIPT}:...' lives only in this process, and workers are others. "
            "Move it into a module, or train with inline=True."
        )
    for suite in TaskSet(config).suites:
        if refusal := next(suite.unknown_to_workers(), None):
            raise InputError(refusal)


def _require_state_fits_new_tasks(opened: Run, config: Config, spec: PolicySpec) -> None:
    """Try to load the saved state into a learner that has the added tasks, before the folder is changed."""
    with _open_learner(keys.amended(config, {"train.compile": False}), spec) as learner:
        try:
            ResumeStates(opened.folder.resume).restore(lambda _, arrays: learner.restore(arrays), config, tidy=False)
        except (InputError, ValueError):
            raise InputError(
                f"{opened.folder.shown} cannot take these tasks: they have larger observations or actions than its "
                "own, or its networks keep tasks' weights under names that do not start with 'task_'. Nothing was "
                "changed. Start a new run with all the tasks."
            ) from None


def _log_start(opened: Run) -> None:
    config = opened.config
    doing = "scoring the end of " if opened.stage is Stage.SCORE else ""
    log.info(f"{doing}{config.algorithm} on {counted(len(config.tasks), 'task')}, in {opened.folder.shown}")
    if len({task.served_by for task in config.tasks}) > 1 and config.recipe == "general":
        log.info("the tasks are from several suites, so the general defaults apply, and no suite's recipe")
    if config.train.is_offline:
        scores = "" if config.is_scored else ", and no score"
        log.info(f"training offline: {config.train.offline_updates:,} updates on the demonstrations{scores}")
    elif config.train.warmup_steps >= config.train.total_steps:
        log.warning("'train.warmup_steps' takes the whole of 'train.total_steps', so nothing will be learned")


def _new_folder(name: str, stack: ExitStack) -> Path:
    """Make a new run folder under runs/. It is removed on exit if nothing was written to it."""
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
    stack.callback(_remove_if_empty, path.absolute())
    return path


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _result(folder: RunFolder) -> Result:
    if not folder.best.exists():
        return Result(folder.shown, folder.shown / FINAL)
    scores = map(read_checkpoint(folder.best).scores.get, ("selected", "official", "unseen"))
    return Result(folder.shown, folder.shown / FINAL, folder.shown / BEST, *scores)
