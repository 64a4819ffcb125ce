"""Train a policy. The same command on the same --run-dir resumes the run.

Example: python -m mtsac.train --config mt10.yaml --set seed=1 --set train.max_minutes=5
"""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from mtsac import cli, tables

if TYPE_CHECKING:
    from mtsac.service.start import Result


def main() -> None:
    began = time.monotonic()
    parser = cli.parser("mtsac.train", __doc__)
    parser.add_argument("--config", required=True, help="a YAML or JSON file, or the name of a shipped config")
    parser.add_argument("--run-dir", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting; repeatable"
    )
    parser.add_argument("--init-from", type=Path, metavar="FILE", help="start a new run from this checkpoint's policy")
    arguments = parser.parse_args()

    cli.use_one_thread()
    from mtsac.config.loading import load_config

    config = load_config(arguments.config, arguments.set)
    if arguments.init_from:
        config = load_config(config, {"train.init_from": arguments.init_from.absolute()})

    from mtsac.service.start import launch

    print(closing_words(launch(config, arguments.run_dir, Path(arguments.config).stem, began, live=True)))


def closing_words(result: "Result") -> str:
    file, folder = shlex.quote(str(result.best_file or result.final_file)), shlex.quote(str(result.run_dir))
    if best := result.best:
        scores = tables.score_lines({"selected": best, "official": result.official, "unseen": result.unseen})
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
