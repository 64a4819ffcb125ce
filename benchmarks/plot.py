"""Draw the curve files that benchmarks.learning writes: the evaluations' success rate against wall time."""

import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mtsac.cli import common
from mtsac.errors import InputError
from mtsac.store.files import replacing


def draw(files: list[Path]) -> Figure:
    """Return a figure with one line for each curve file."""
    figure = Figure((7, 3.6), dpi=150, layout="constrained")
    axes = figure.subplots()
    for file in files:
        try:
            _, seconds, success = zip(*json.loads(file.read_text())["curve"], strict=True)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is not a curve file of benchmarks.learning: {error!r}") from error
        axes.plot([second / 60 for second in seconds], success, marker=".", linewidth=1.2, label=file.stem)
    axes.set(xlabel="wall time (minutes)", ylabel="selection success", xlim=(0, None), ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right")
    return figure


def main() -> None:
    parser = common.parser("benchmarks.plot", __doc__)
    parser.add_argument("curves", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--out", type=Path, required=True, metavar="PNG")
    arguments = parser.parse_args()
    figure = draw(arguments.curves)
    with replacing(arguments.out) as file:
        figure.savefig(file, format="png")


if __name__ == "__main__":
    common.main(main)
