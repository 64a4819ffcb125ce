"""Score versions for a live run, or score a checkpoint from the file alone.

With --checkpoint and no other option, it runs the recorded plan, and on the same machine repeats the recorded score.
"""

import argparse
import re
from pathlib import Path

from mtsac.cli import common


def main() -> None:
    common.use_one_thread()
    from collectors import chosen_tasks, options

    parser = common.parser("mtsac evaluate", __doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--connect", metavar="RUN_DIR", help=options.CONNECT_HELP)
    source.add_argument("--checkpoint", type=Path, metavar="FILE", help="a checkpoint, or a run folder for its best")
    group = parser.add_argument_group("with --checkpoint")
    alone = [
        group.add_argument(
            "--episodes",
            type=common.positive_int,
            metavar="N",
            help="for each task; past 50, Meta-World goals are unseen ones",
        ),
        group.add_argument("--seed", type=int, metavar="SEED", help="draw goals or start states from this seed"),
        group.add_argument("--full-episodes", action="store_true", help="do not end episodes at their first success"),
        group.add_argument("--stock", action="store_true", help="step unmodified Meta-World"),
        group.add_argument("--video", type=Path, metavar="DIR", help="also write a clip of each task's first episode"),
        group.add_argument("--camera", metavar="NAME", help="for --video, on MuJoCo tasks"),
        group.add_argument("--size", type=_size, metavar="WxH", help="of the clips, as in 640x480"),
        group.add_argument("--task", action="append", metavar="TASK", help=chosen_tasks.TASK_HELP),
        group.add_argument("--trust-imports", action="store_true", help="import the modules that the file names"),
        group.add_argument("--run-code", action="store_true", help="use the run's own copy of those modules"),
        group.add_argument(
            "--strict", action="store_true", help="exit with 1 for rounding too, or if nothing is recorded"
        ),
        group.add_argument("--json", action="store_true", help="print one JSON object and nothing else"),
    ]
    options.add_worker_options(parser)
    arguments = parser.parse_args()

    if (arguments.camera or arguments.size) and not arguments.video:
        parser.error("--camera and --size are for --video")
    if arguments.checkpoint:
        from collectors.checkpoint_scoring import score_checkpoint

        score_checkpoint(arguments)
        return
    for option in alone:
        if option.dest != "trust_imports" and getattr(arguments, option.dest) is not option.default:
            parser.error(f"{option.option_strings[0]} needs --checkpoint: in a live run, the trainer sets the plan")
    options.run_worker("evaluate", arguments)


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{1,3})[xX×]([1-9]\d{1,3})", text)) or (int(match[1]) | int(match[2])) % 2:
        raise argparse.ArgumentTypeError(f"must be two even numbers, as in 640x480, not '{text}'")
    return int(match[1]), int(match[2])


if __name__ == "__main__":
    common.main(main)
