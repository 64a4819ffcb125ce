"""Train a policy. To resume a run, repeat the command with the same --run-dir.

Examples:
  mtsac train --task Pendulum-v1 --minutes 1
  mtsac train --config mt10.yaml --seed 1 --set sac.batch_size=512
"""

import argparse
import importlib.util
import json
import logging
import shlex
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtsac import score_text
from mtsac.cli import common

if TYPE_CHECKING:
    from mtsac.service.start import Result

log = logging.getLogger("mtsac.train")


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("mtsac train", __doc__)
    parser.add_argument("--config", help="a YAML or JSON file, or the name of a shipped config; optional for a resume")
    parser.add_argument(
        "--task",
        action="append",
        metavar="NAME",
        help="a Gymnasium id, a Meta-World name, or a name like dmc:walker-walk, in place of a config; may be repeated",
    )
    parser.add_argument("--minutes", type=float, metavar="N", help="the same as --set train.max_minutes=N")
    parser.add_argument("--run-dir", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    common.add_set_option(parser)
    parser.add_argument("--seed", type=int, metavar="N", help="the same as --set seed=N")
    parser.add_argument("--init-from", type=Path, metavar="FILE", help="start a new run from this checkpoint's policy")
    parser.add_argument(
        "--inline", action="store_true", help="collect, learn and score in this one process, so that breakpoints work"
    )
    parser.add_argument(
        "--run-code", action="store_true", help="import your modules from the copy that the run has saved, if any"
    )
    parser.add_argument(
        "--trust-imports", action="store_true", help="resume someone else's run, and import the modules that it names"
    )
    return parser


def _overrides(arguments: argparse.Namespace) -> list[str]:
    """List the settings that the command line overrides, as "KEY=VALUE"."""
    overrides = list(arguments.set)
    if arguments.minutes is not None:
        overrides.append(f"train.max_minutes={arguments.minutes}")
    if arguments.seed is not None:
        overrides.append(f"seed={arguments.seed}")
    if arguments.init_from:
        overrides.append(f"train.init_from={json.dumps(str(arguments.init_from.absolute()))}")
    return overrides


def main() -> None:
    began = time.monotonic()
    parser = _parser()
    arguments = parser.parse_args()
    common.use_one_thread()  # before the imports below load numpy and torch
    from mtsac.config.loading import load_with_places
    from mtsac.config.task_list import entry_for
    from mtsac.service import provenance
    from mtsac.service.start import Setup, start
    from mtsac.settings.schema import OwnRecipe
    from mtsac.store.files import file_name
    from mtsac.store.run_folder import RunFolder
    from mtsac.workers.pool import inline_workers, process_workers

    trusted = arguments.trust_imports
    folder = arguments.run_dir and RunFolder(arguments.run_dir)
    record = folder and folder.record()
    stored_recipe = record.config.recipe if record and isinstance(record.config.recipe, OwnRecipe) else None
    source: Any = arguments.config
    if arguments.task and source:
        parser.error("give --task or --config, and not both. To change a config's tasks, use --set tasks=...")
    if arguments.task:
        source = {"tasks": list(map(entry_for, arguments.task))}
    elif not source:
        if not record:
            parser.error("--task or --config is required, unless --run-dir holds a run")
        provenance.require_trusted(folder, record.config, None, trusted)
        # A run that stopped before it trained starts afresh, from the settings that it was given.
        source = record.config if folder.has_state() or record.trained else record.as_asked
    workers = inline_workers if arguments.inline else process_workers
    name = file_name(arguments.task[0]) if arguments.task else Path(arguments.config or "run").stem
    setup = Setup(workers, began=began, live_view=True, name=name, trusted=trusted)
    with provenance.using_the_runs_code(folder, trusted) if folder and arguments.run_code else nullcontext():
        config, _ = load_with_places(source, _overrides(arguments), stored_recipe)
        result = start(config, arguments.run_dir, setup)
    log.info(closing_words(result))


def closing_words(result: "Result") -> str:
    """Return the text that ends a run: its best score, and the commands that the user may run next."""
    from mtsac.extensions import plugins
    from mtsac.store.checkpoint import read_checkpoint

    path = result.best_file or result.final_file
    checkpoint = read_checkpoint(path)
    file, folder = _quoted(path), _quoted(result.run_dir)
    if best := result.best:
        source = "offline training" if checkpoint.config.train.is_offline else f"{best.env_steps:,} steps"
        summary = f"Best: version {best.version}, from {source} and {best.seconds:.0f} s, in {file}\n"
        summary += score_text.score_lines(checkpoint)
    else:
        summary = f"Nothing was scored. The last version is in {file}, marked unscored."

    options = ""
    if plugins.task_modules(checkpoint.config) or checkpoint.snapshot.spec.imports:
        options = " --trust-imports"
        if checkpoint.origin.code_differences(checkpoint.origin.here()):
            options += " --run-code"
    commands = []
    if checkpoint.config.simulated:
        commands.append(f"evaluate --checkpoint {file}{options}")
    commands.append(f"inspect {folder}")
    if importlib.util.find_spec("matplotlib"):
        commands.append(f"report {folder}")
    return f"\n{summary}\n\nNext:" + "".join(f"\n  {_mtsac_command()} {command}" for command in commands)


def _mtsac_command() -> str:
    """Return "mtsac" if that starts this installation. Otherwise spell it out, as when no virtualenv is active."""
    is_on_path = Path(shutil.which("mtsac") or "").parent == Path(sys.executable).parent
    return "mtsac" if is_on_path else f"{_quoted(sys.executable)} -m mtsac"


def _quoted(path: Path | str) -> str:
    """Quote a path for the shell, in a form that cannot be mistaken for an option."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
