"""Write a Minari dataset for each task of a checkpoint, from whole episodes of its policy.

To load one, set MINARI_DATASETS_PATH to DIR, and call minari.load_dataset("TASK/mtsac-v0").
"""

from pathlib import Path

from mtsac.cli import common


def main() -> None:
    common.use_one_thread()
    from collectors import chosen_tasks

    parser = common.parser("mtsac record", __doc__)
    add = parser.add_argument
    add("--checkpoint", type=Path, required=True, metavar="FILE", help="a checkpoint, or a run folder for its best")
    add("--episodes", type=common.positive_int, required=True, metavar="N", help="for each task")
    add("--out", type=Path, required=True, metavar="DIR", help="the root of the datasets")
    add("--noise", type=float, default=0.0, metavar="SIGMA", help="Gaussian, on actions scaled to run from -1 to 1")
    add("--seed", type=int, help="of the noise and the starts, which no score uses (default: the run's)")
    add("--task", action="append", default=[], metavar="TASK", help=chosen_tasks.TASK_HELP)
    add("--trust-imports", action="store_true", help="import the modules that the file names")
    arguments = parser.parse_args()
    if not 0 <= arguments.noise < 100:
        parser.error(f"--noise must be from 0 to 100, not {arguments.noise}")

    from collectors.recording import record_datasets

    record_datasets(arguments)


if __name__ == "__main__":
    common.main(main)
