"""Train a policy. The same command on the same --run-dir resumes the run.

Example: python -m mtsac.train --config mt10.yaml --seed 1 --set train.max_minutes=5
"""

import importlib.util
import json
import logging
import shlex
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from mtsac import tables
from mtsac.cli import common

if TYPE_CHECKING:
    from mtsac.service.start import Result

log = logging.getLogger("mtsac.train")


def main() -> None:
    began = time.monotonic()
    parser = common.parser("mtsac.train", __doc__)
    parser.add_argument("--config", help="a YAML or JSON file, or the name of a shipped config; a resume needs none")
    parser.add_argument("--run-dir", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting; repeatable"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the same as --set seed=N")
    parser.add_argument("--init-from", type=Path, metavar="FILE", help="start a new run from this checkpoint's policy")
    parser.add_argument("--inline", action="store_true", help="learn, collect and score in turns in this one process")
    parser.add_argument("--run-code", action="store_true", help="use the run's own copy of your modules, if it has one")
    parser.add_argument("--trust-imports", action="store_true", help="go on with a run that someone else has started")
    arguments = parser.parse_args()
    common.use_one_thread()
    from mtsac.config.loading import load_with_places
    from mtsac.service import provenance
    from mtsac.service.start import Setup, start
    from mtsac.settings.schema import OwnRecipe
    from mtsac.store.run_folder import RunFolder
    from mtsac.workers.pool import ProcessWorkers, inline_workers

    folder, trusted = arguments.run_dir and RunFolder(arguments.run_dir), arguments.trust_imports
    record = folder and folder.record()
    stored_recipe = record.config.recipe if record and isinstance(record.config.recipe, OwnRecipe) else None
    if not (source := arguments.config):
        if not record:
            parser.error("--config is required, unless --run-dir holds a run")
        provenance.require_own(folder, record.config, None, trusted)
        source = record.config if folder.has_state() or record.trained else record.as_asked
    init = [f"train.init_from={json.dumps(str(arguments.init_from.absolute()))}"] if arguments.init_from else []
    seed = [] if arguments.seed is None else [f"seed={arguments.seed}"]
    workers, name = inline_workers if arguments.inline else ProcessWorkers, Path(arguments.config or "run").stem
    setup = Setup(workers, began=began, live_view=True, name=name, trusted=trusted)
    with provenance.on_the_runs_code(folder, trusted) if folder and arguments.run_code else nullcontext():
        config, _ = load_with_places(source, [*arguments.set, *seed, *init], stored_recipe)
        result = start(config, arguments.run_dir, setup)
    log.info(closing_words(result))


def closing_words(result: "Result") -> str:
    from mtsac.extensions import plugins
    from mtsac.store.checkpoint import read_checkpoint

    checkpoint = read_checkpoint(path := result.best_file or result.final_file)
    file, folder = _word(path), _word(result.run_dir)
    if best := result.best:
        verdict = f"Best: version {best.version}, from {best.env_steps:,} steps and {best.seconds:.0f} s, in {file}\n"
        verdict += tables.score_lines(checkpoint)
    else:
        verdict = f"Nothing was scored. The last version is in {file}, marked unscored."
    options = " --trust-imports" * bool(plugins.task_modules(checkpoint.config) or checkpoint.snapshot.spec.imports)
    options += " --run-code" * bool(options and checkpoint.origin.code_differences(checkpoint.origin.here()))
    commands = [f"collectors.evaluate --checkpoint {file}{options}"] * bool(checkpoint.config.simulated)
    commands.append(f"mtsac.inspect_checkpoint {folder}")
    commands += [f"mtsac.report {folder}"] * bool(importlib.util.find_spec("matplotlib"))
    # `./run` does not activate its environment.
    python = (
        "python" if Path(shutil.which("python") or "").parent == Path(sys.executable).parent else _word(sys.executable)
    )
    return f"\n{verdict}\n\nNext:" + "".join(f"\n  {python} -m {command}" for command in commands)


def _word(path: Path | str) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
