"""Starts or resumes a run: checks first, then the workers, and torch last."""

import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from mtsac.agents.learner import fitted_replay, make_learner, policy_spec
from mtsac.config.defaults import stated_settings
from mtsac.config.loading import load_config
from mtsac.config.resuming import require_heads, with_new_reward_scale
from mtsac.config.settling import settle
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
from mtsac.service.display import display
from mtsac.service.parent import HiredTeacher, Parent
from mtsac.service.phases import TrainingPhase, score_to_the_end
from mtsac.service.run import Run, Stage
from mtsac.service.scoring import OnScore
from mtsac.service.sinks import Sinks
from mtsac.service.trainer_loop import TrainerLoop
from mtsac.service.training import Training
from mtsac.settings import keys, privacy
from mtsac.settings.schema import Config
from mtsac.store.checkpoint import BEST, FINAL, read_checkpoint
from mtsac.store.logs import METRIC_KEYS
from mtsac.store.resume import ResumeStates
from mtsac.store.run_folder import RunFolder
from mtsac.tables import counted
from mtsac.workers.clocks import Now, RunClock
from mtsac.workers.hardware import start_hardware
from mtsac.workers.pool import ProcessWorkers, WorkerPool, inline_workers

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


@dataclass(frozen=True)
class Setup:
    """How a run is carried out, as against what it trains."""

    make_workers: Callable[[Config, RunFolder], WorkerPool] = ProcessWorkers
    now: Now = time.monotonic
    began: float = field(default_factory=time.monotonic)
    live_view: bool = False
    name: str = "run"  # of a new folder
    on_score: OnScore = lambda evaluation: False
    trusted: bool = False  # what a folder's stored settings name may be imported


def run(
    config: Config,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    inline: bool = False,
    on_score: OnScore | None = None,
    trust_imports: bool = False,
) -> Result:
    """Train to the end of the budget. An existing run in `run_dir` is resumed.

    `inline` keeps everything in this process. `on_score` gets each evaluation, and ends training by returning true.
    `trust_imports` allows what the stored settings of someone else's run name beyond `config`.
    """
    pool = inline_workers if inline else ProcessWorkers
    setup = Setup(pool, on_score=on_score or (lambda evaluation: False), trusted=trust_imports)
    return start(load_config(config), None if run_dir is None else Path(run_dir), setup)


def start(config: Config, run_dir: Path | None, setup: Setup) -> Result:
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        stack.enter_context(undisturbed())
        folder = RunFolder(run_dir or _new_folder(setup.name, stack))
        stack.callback(folder.close)
        try:
            opened = Run(folder, config, setup.trusted)
            if opened.stage is Stage.DONE:
                more = (
                    "A higher 'train.stop_at', or null,"
                    if opened.ending.cause == "stop_at"
                    else "A larger 'train.total_steps' or 'train.max_minutes'"
                )
                log.info(f"{folder.shown} is finished. {more} continues it.")
            else:
                copy = code.take_copy(plugins.own_modules(opened.config))
                with code.pinned(copy), ExitStack() as hardware:
                    _carry_on(opened, copy, setup, stop, hardware)
        except (OSError, MemoryError) as error:
            raise RunError(f"the system refused something ({first_line(error)}). Earlier files are whole.") from error
        return _result(folder)


def _carry_on(opened: Run, copy: code.Copy, setup: Setup, stop: StopRequest, hardware: ExitStack) -> None:
    _require_whole(opened)
    if opened.config.external and setup.make_workers is inline_workers:
        raise InputError("external tasks reach the trainer through its socket, which an inline run does not have.")
    config, drivers = start_hardware(_with_known_key_order(opened), copy, hardware)
    settled = settle(config, opened.known_tasks, setup.make_workers is inline_workers)
    config, goal_rules = settled.config, settled.goal_rules
    spec = policy_spec(config, settled.spaces)
    if setup.make_workers is ProcessWorkers:
        _require_importable(config)
    trains = opened.stage is not Stage.SCORE
    begins = trains and not opened.folder.has_state()
    if begins:
        opened.require_same_inputs()
    if begins and not config.train.init_from:
        require_heads(config, ())
    parent = Parent(Path(config.train.init_from), config, spec) if begins and config.train.init_from else None
    hired = HiredTeacher(config, spec, opened.folder, setup.trusted) if trains and config.train.teacher else None
    changed = opened.changed_tasks(config, settled.signatures)
    shown = None
    if begins and config.demonstrations:
        shown = Demonstrations(config, spec, settled.traits, goal_rules)
    elif trains and changed:
        shown = read_again(config, spec, settled.traits, goal_rules, changed, opened.earlier_help.given)
        config = with_new_reward_scale(config, opened.record.as_asked, settled.traits)
    is_default = opened.stage is Stage.NEW and "sac.replay_size" not in stated_settings(opened.config)
    config = fitted_replay(config, spec, is_default, max(shown.rows.values(), default=0) if shown else 0)
    if opened.known_tasks and opened.known_tasks != config.task_names:
        _require_room(opened, config, spec)
    sinks = Sinks(config, opened.folder)  # now, so that a bad one is refused before anything is written
    helped = _add_help(opened.earlier_help, parent, hired, shown)
    if begins or changed or opened.tasks_changed:
        helped = replace(helped, demonstrated_seeds=find_demonstrated_seeds(TaskSet(config), spec, helped))
    opened.claim(config, copy, settled.signatures, helped)
    _introduce(opened)

    with _noting_failure(opened.folder), ExitStack() as stack:
        pool = stack.enter_context(closing(setup.make_workers(config, opened.folder)))
        clock, view = RunClock(setup.began, setup.now), stack.enter_context(display(setup.live_view))
        loop = stack.enter_context(
            closing(TrainerLoop(opened, pool, clock, stop, view, sinks, setup.on_score, drivers))
        )
        for driver in drivers:
            driver.begin(opened.folder.path)
        if trains:
            pool.hire(config.collector_role, config.workers.collectors)
        pool.hire("evaluate", config.workers.evaluators)
        if opened.stage is Stage.SCORE:
            opened.history.repair_logs(saved_at=None)
            clock.earlier = opened.ending.seconds
            loop.sinks.open(resumed_at=None)
        else:
            learner = stack.enter_context(closing(make_learner(config, spec, METRIC_KEYS)))
            if parent:
                parent.hand_to(learner)
            if hired:
                hired.hand_to(learner)
            versions = stack.enter_context(closing(opened.version_numbers()))
            training = Training(config, spec, learner, versions, clock, goal_rules)
            TrainingPhase(opened, loop, training, shown).carry_out()
        score_to_the_end(opened, loop)


def _with_known_key_order(opened: Run) -> Config:
    """Match observations by name with those of the policy that the run starts from, or has stored."""
    config, stored = opened.config, opened.history.best or opened.history.final
    if stored:  # a run of format 3 has the order only there
        return ordered_like(config, stored.snapshot.spec, {})
    if config.train.init_from and not opened.folder.has_state():
        parent = read_checkpoint(Path(config.train.init_from)).snapshot.spec
        return ordered_like(config, parent, config.train.init_tasks | config.held_out)
    return config


def _add_help(
    origin: Origin, parent: Parent | None, hired: HiredTeacher | None, shown: Demonstrations | None
) -> Origin:
    """Add what this start is given. A parent or a teacher passes on all that it was given itself."""
    seeds = set(origin.demonstrated_seeds)
    for earlier in (source.origin for source in (parent, hired) if source):
        origin, seeds = origin.with_given(earlier.given), seeds | set(earlier.demonstrated_seeds)
    return replace(origin.with_given(shown.given if shown else ()), demonstrated_seeds=tuple(sorted(seeds)))


@contextmanager
def _noting_failure(folder: RunFolder) -> Iterator[None]:
    """So that a report can name it."""
    try:
        yield
    except RunError as error:
        with suppress(MtsacError, OSError):
            folder.note_failure(str(error))
        raise


def _require_whole(opened: Run) -> None:
    settings = keys.flatten(opened.config)
    del settings["recipe"]  # the values that the run takes from it are among the other settings
    if opened.stage is not Stage.NEW:
        del settings["train.init_from"], settings["train.teacher"], settings["demonstrations"]  # they have been read
    if place := next(privacy.marked(settings), None):
        raise InputError(f"'{place}' was withheld from the files of the run that it comes from. Give it with --set.")


def _require_importable(config: Config) -> None:
    if SCRIPT in plugins.own_modules(config):
        raise InputError(
            f"a part or task named '{SCRIPT}:...' lives only in this process, and workers are others. "
            "Move it into a module, or train with inline=True."
        )
    for suite in TaskSet(config).suites:
        if refusal := next(suite.unknown_to_workers(), None):
            raise InputError(refusal)


def _require_room(opened: Run, config: Config, spec: PolicySpec) -> None:
    """Try the saved state in a learner that has the added tasks, while nothing has been changed."""
    with closing(make_learner(keys.amended(config, {"train.compile": False}), spec)) as learner:
        try:
            ResumeStates(opened.folder.resume).restore(lambda _, arrays: learner.restore(arrays), config, tidy=False)
        except (InputError, ValueError):
            raise InputError(
                f"{opened.folder.shown} cannot take these tasks: they have larger observations or actions than its "
                "own, or its networks keep tasks' weights under names that do not start with 'task_'. Nothing was "
                "changed. Start a new run with all the tasks."
            ) from None


def _introduce(opened: Run) -> None:
    config = opened.config
    doing = "scoring the end of " if opened.stage is Stage.SCORE else ""
    log.info(f"{doing}{config.algorithm} on {counted(len(config.tasks), 'task')}, in {opened.folder.shown}")
    if len({task.served_by for task in config.tasks}) > 1 and config.recipe == "general":
        log.info("the tasks are from several suites, so the general defaults apply, and no suite's recipe")
    if config.train.warmup_steps >= config.train.total_steps:
        log.warning("'train.warmup_steps' takes the whole of 'train.total_steps', so nothing will be learned")


def _new_folder(name: str, stack: ExitStack) -> Path:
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
