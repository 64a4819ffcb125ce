"""Train a policy. The same command on the same --run-dir resumes the run.

Example: python -m mtsac.train --config mt10.yaml --set seed=1 --set train.max_minutes=5
"""

import json
import logging
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from mtsac import cli, tables

if TYPE_CHECKING:
    from mtsac.service.start import Result

log = logging.getLogger("mtsac.train")


def main() -> None:
    began = time.monotonic()
    parser = cli.parser("mtsac.train", __doc__)
    parser.add_argument("--config", help="a YAML or JSON file, or the name of a shipped config; a resume needs none")
    parser.add_argument("--run-dir", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting; repeatable"
    )
    parser.add_argument("--init-from", type=Path, metavar="FILE", help="start a new run from this checkpoint's policy")
    parser.add_argument("--inline", action="store_true", help="learn, collect and score in turns in this one process")
    arguments = parser.parse_args()

    cli.use_one_thread()
    from mtsac.config.loading import load_config
    from mtsac.service.members.crew import ProcessCrew, inline_crew
    from mtsac.service.start import Setup, start
    from mtsac.store.run_folder import RunFolder

    record = RunFolder(arguments.run_dir).record() if arguments.run_dir and not arguments.config else None
    if not (arguments.config or record):
        parser.error("--config is required, unless --run-dir holds a run")
    init = [f"train.init_from={json.dumps(str(arguments.init_from.absolute()))}"] if arguments.init_from else []
    config = load_config(record.config if record else arguments.config, [*arguments.set, *init])
    # A live view would draw over a debugger's prompt.
    crew, live_view = (inline_crew, False) if arguments.inline else (ProcessCrew, True)
    setup = Setup(crew, began=began, live_view=live_view, name=Path(arguments.config or "run").stem)
    log.info(closing_words(start(config, arguments.run_dir, setup)))


def closing_words(result: "Result") -> str:
    file, folder = shlex.quote(str(result.best_file or result.final_file)), shlex.quote(str(result.run_dir))
    from mtsac.store.checkpoint import read_checkpoint

    if (best := result.best) and result.best_file:
        scores = tables.score_lines(read_checkpoint(result.best_file))
        verdict = (
            f"Best: version {best.version}, from {best.env_steps:,} steps and {best.seconds:.0f} s, in {file}\n{scores}"
        )
    else:
        verdict = f"Nothing was scored. The last version is in {file}, marked unscored."
    return (
        f"\n{verdict}\n\nNext:\n"
        f"  python -m collectors.evaluate --checkpoint {file}\n"
        f"  python -m mtsac.inspect_checkpoint {folder}\n"
        f"  python -m mtsac.report {folder}"
    )


if __name__ == "__main__":
    cli.main(main)
