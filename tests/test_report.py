"""Reports: grouping, statistics, and output files that take any name."""

import csv
import io
import re
import shutil
import subprocess
import textwrap
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure

from helpers import SMALL_FILES, contents, fresh_snapshot, toy, toy_config
from mtsac.envs.task_set import TaskSet
from mtsac.records.scores import Outcome, summarise
from mtsac.reporting import statistics, tables
from mtsac.reporting.groups import find_cautions, group_runs
from mtsac.reporting.latex import tabular
from mtsac.reporting.plots import fonts_for
from mtsac.reporting.runs import read_runs
from mtsac.store.checkpoint import Checkpoint, write_checkpoint
from mtsac.store.logs import append_row
from mtsac.store.run_folder import Ending, Record, RunFolder
from mtsac.table import Table

without_plots = mock.patch("mtsac.reporting.writing.draw_all", lambda groups: [])  # which take most of a report's time
HOSTILE = ("<script>alert(1)</script>", '=SUM(A1), "$\\broken{$" 振り子')


def write_fake_run(path, successes, finished=True, last=None, **settings):
    """Write a run of two tasks, with `successes` in four episodes at step 100, and as many or `last` at step 200."""
    config, folder = toy_config({"tasks": [toy(name) for name in HOSTILE], **settings}), RunFolder(path)
    path.mkdir(parents=True)
    folder.write_record(Record(config, Ending(100, 10.0) if finished else None))
    for version, file, counts in ((1, folder.best, successes), (2, folder.final, last or successes)):
        snapshot = fresh_snapshot(config, version)
        outcomes = {
            name: [Outcome(0, 1, 1.0, i < count) for i in range(4)] for name, count in zip(HOSTILE, counts, strict=True)
        }
        evaluation = summarise(version, snapshot.digest, 100 * version, 10.0 * version, outcomes)
        write_checkpoint(file, Checkpoint(snapshot, evaluation, TaskSet(config).selection_plan(), config, {}))
        append_row(folder.evaluations, evaluation)
    append_row(
        folder.metrics,
        {"env_steps": 100, "seconds": 10.0, "policy_lag": 1.0, "policy_lag_updates": None, "updates": 1, "own": 2.0},
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 3), (5, 10), (7, 5)])
def test_the_iqm_is_scipys_trimmed_mean(shape):
    scores = np.random.default_rng(0).exponential(size=shape)
    assert statistics.iqm(scores).value == pytest.approx(scipy.stats.trim_mean(scores, 0.25, axis=None))


@pytest.mark.parametrize("runs", [3, 5, 10])
@pytest.mark.parametrize("tasks", [1, 10])
def test_intervals_cover_what_they_claim(runs, tasks):
    """A run's tasks rise and fall together. All is symmetric about zero, which is therefore both statistics' truth."""
    rng, levels = np.random.default_rng(0), np.linspace(-1, 1, tasks) * (tasks > 1)
    studies = levels + rng.normal(size=(1000, runs, 1)) + 0.5 * rng.normal(size=(1000, runs, tasks))
    for statistic, most in ((statistics.mean, 0.97), (statistics.iqm, 0.995)):
        assert 0.93 <= np.mean([low < 0 < high for _, low, high in map(statistic, studies)]) <= most


@pytest.mark.libraries
def test_the_interval_is_over_whole_runs_and_the_plot_ends_on_it():
    scores = np.array([732.0, 793, 799])
    assert statistics.mean(scores[:, None] + [-300, 0, 300]) == pytest.approx((774.7, 682.6, 866.8), abs=0.1)
    runs = [statistics.curve([0, 10 + index], [0, last]) for index, last in enumerate(scores)]
    assert [line[-1] for line in statistics.mean_and_band(runs, hold=True)[1:]] == pytest.approx(
        (774.7, 682.6, 866.8), abs=0.1
    )


@without_plots
def test_runs_that_differ_in_a_wrapper_get_two_names_and_a_failed_run_is_in_every_table(lab):
    for name, count, steps in (("a", 4, 5), ("b", 1, 6)):
        wrappers = [{"class": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": steps}}]
        write_fake_run(
            lab.folder / name, (count, count), tasks=[toy(task) | {"wrappers": wrappers} for task in HOSTILE]
        )
    assert tables.tasks_by_method(group_runs(read_runs([lab.folder]))).cells()[1][1:] == ["100.0%", "25.0%"]
    rates = {"sac.critic_learning_rate": 1e15, "sac.actor_learning_rate": 1e15, "sac.temperature_learning_rate": 1e15}
    lab.inline(rates | {"log.label": "Bold"}).finish(1)
    assert (
        "run failed, and is left out of the aggregates: training diverged"
        in lab.call("mtsac.report", ".").finish().output
    )
    for name in ("summary.csv", "methods.csv", "runs.csv", "summary.tex", "methods.tex"):
        assert re.search("Bold.*failed", (lab.folder / "report" / name).read_text()), name


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.libraries
def test_latex_compiles_with_any_label_and_fits_its_pages(tmp_path):
    labels = [
        "λ ≤ 0.5, Größe",
        "Метод 振り子 🤖",
        r"[x] 5% & \input{y}_^ #$~",
        "network.critic_hidden=" * 5,
        "*«þ»\x07\n\nο",
    ]
    header = ["task (official)", *labels, *(f"Soft Modularization {number}" for number in range(8))]
    rows = [[f"button-press-topdown-wall-v{task}", *["-11428.0 [-10912.5, 11943.5]"] * 13] for task in range(50)]
    summary = [
        [
            label,
            "official success, standard protocol",
            "4 (failed: seed 3)",
            *["100.0% [100.0%, 100.0%]"] * 3,
            "1,990,000",
            "11.9",
        ]
        for label in header
    ]
    # Latin, Greek, Cyrillic, punctuation and mathematics: many have a macro that plain pdflatex lacks.
    characters = "".join(map(chr, [*range(0x530), *range(0x1E00, 0x2300)]))
    words = [[word] for word in textwrap.wrap(characters, 40)]
    body = tabular(Table.of_text(header, rows)) + tabular(Table.of_text(summary[0], summary[1:], key_columns=2))
    body += tabular(Table.of_text(["name"], words))
    (tmp_path / "a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "a"], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert (done.returncode, b"Overfull" in done.stdout) == (0, False), done.stdout.decode(errors="replace")[-1500:]
    assert body.isascii()
    assert r"\ensuremath{\lambda} \ensuremath{\leq} 0.5, Gr\"o{\ss}e" in body


ONE_LARGE_PLOT = """
from mtsac.reporting import plots, writing
writing.draw_all = lambda groups: [plots.Plot("curves", "large", "", png=bytes(10_000), pdf=b"")]
"""


@without_plots
def test_a_report_replaces_only_its_own_files_and_a_full_disk_leaves_those_whole(lab):
    write_fake_run(lab.run, (4, 1))
    (paper := lab.folder / "paper").mkdir()
    (paper / "methods.tex").write_text("mine")
    for _ in range(2):
        assert "The new one is methods-2.tex" in lab.call("mtsac.report", lab.run, "--out", paper).finish().output
    assert ((paper / "methods.tex").read_text(), len(list(paper.glob("*-[23].*")))) == ("mine", 1)
    before = contents(paper)
    output = (
        lab.python("mtsac.report", lab.run, "--out", paper, prefix=SMALL_FILES, preamble=ONE_LARGE_PLOT)
        .finish(1)
        .output
    )
    assert (output.partition("error: ")[2].count("\n"), "cannot write" in output, contents(paper)) == (1, True, before)


def test_seeds_are_grouped_and_unfinished_or_unlike_runs_are_set_apart(tmp_path):
    for seed, successes in enumerate([(4, 0), (4, 2), (4, 1)]):
        write_fake_run(tmp_path / f"seed-{seed}", successes, seed=seed)
    write_fake_run(tmp_path / "seed-3", (0, 0), finished=False, seed=3)
    write_fake_run(tmp_path / "v1", (0, 0), **{"eval.max_steps": 5})
    groups = group_runs(read_runs([tmp_path, tmp_path / "seed-0"]))

    seeds, alone = tables.summary(groups).rows
    assert (seeds["runs"], seeds["mean"], seeds["iqm"]) == (3, 15 / 24, 11 / 16)
    assert seeds["mean_low"] < seeds["mean"] < seeds["mean_high"]
    assert (alone["runs"], alone["mean_low"]) == (1, None)
    protocol, unfinished = find_cautions(groups)
    assert "eval.max_steps" in protocol
    assert unfinished.endswith("aggregates: seed-3.")


def test_the_main_table_is_of_the_last_version_or_a_named_step_and_groups_are_named_by_what_differs(tmp_path):
    for seed in range(2):
        write_fake_run(tmp_path / "a" / "x" / f"{seed}", (4, 4), last=(1, 0), seed=seed, **{"eval.every_steps": 100})
        write_fake_run(tmp_path / "b" / f"{seed}", (3, 3), seed=seed, algorithm="a3c", **{"eval.every_steps": 100})

    def table(make_table, **options):
        """Return the table's cells without their intervals."""
        cells = make_table(group_runs(read_runs([tmp_path], **options))).cells()
        return [[cell.partition(" [")[0] for cell in row] for row in cells]

    header, collapses, steady = table(tables.summary)
    assert (header[3], header[5]) == ("last: mean", "best: mean")
    assert (collapses[0], collapses[3], collapses[5]) == ("algorithm=sac", "12.5%", "100.0%")
    assert (steady[0], steady[3]) == ("algorithm=a3c", "75.0%")
    assert [row[1:] for row in table(tables.tasks_by_method)[1:]] == [["25.0%", "75.0%"], ["0.0%", "75.0%"]]
    header, collapses, _ = table(tables.summary, at_steps=100, labels={tmp_path / "a": "Mine"})
    assert (header[3], collapses[0], collapses[3]) == ("at 100 steps: mean", "Mine", "100.0%")
    assert table(tables.summary, at_steps=900)[1][3] == "-"
    assert "No score at the step" in next(find_cautions(group_runs(read_runs([tmp_path], at_steps=900))))


def test_a_band_lies_around_the_mean_and_score_curves_end_at_the_mean_of_the_last_versions():
    runs = [statistics.curve([4, 0, 2], [4, 0, None]), statistics.curve([0, 2], [0, 6])]
    grid, mean, low, high = statistics.mean_and_band(runs)
    assert (grid[-1], low[-1], mean[-1], high[-1], low[0], high[0]) == pytest.approx(
        (2, 4 - 25.41, 4, 4 + 25.41, 0, 0), abs=0.01
    )
    grid, mean, *_ = statistics.mean_and_band(runs, hold=True)
    assert (grid[-1], mean[-1]) == (4, 5)


def test_names_stay_text_in_latex():
    latex = tabular(Table.of_text(["a", "b"], [[r"[x] 5% & \input{y}_", "$|"]]))
    assert r"\raggedright [x] 5\% \& {\textbackslash}input\{y\}\_ & \raggedright \$\textbar{}" in latex


def test_names_get_a_font_that_has_their_characters():
    figure, name = Figure(), "a \N{MATHEMATICAL SCRIPT CAPITAL A}"
    figure.text(0, 0, name, family=fonts_for(name))
    with warnings.catch_warnings(action="error"):  # of a missing glyph
        figure.savefig(io.BytesIO(), format="pdf")


@pytest.mark.libraries
def test_the_page_needs_no_other_file_and_names_stay_text(lab):
    write_fake_run(lab.folder / "@<b>run", (4, 1))
    write_fake_run(lab.folder / "_other", (3, 1), seed=1)
    (just_started := lab.folder / "empty").mkdir()
    RunFolder(just_started).write_record(Record(toy_config()))
    with (lab.folder / "_other" / "metrics.jsonl").open("a") as live:
        live.write('{"env_st')
    lab.call("mtsac.report", lab.folder, "--out", "out").finish()

    out = lab.folder / "out"
    page = (out / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search(r'<script|<b>run|(src|href)="(?!data:image/png)', page)
    for stem in ("success_by_steps", "success_by_time", "task_success_by_steps", "tasks_by_time", "logged"):
        assert (out / f"{stem}.png").read_bytes()[1:4] + (out / f"{stem}.pdf").read_bytes()[1:4] == b"PNGPDF"
    with (out / "tasks.csv").open(encoding="utf-8") as file:
        rows = [(row["run"], row["task"], row["success"]) for row in csv.DictReader(file)]
    assert rows[:2] == [("'@<b>run", HOSTILE[0], "1.0"), ("'@<b>run", f"'{HOSTILE[1]}", "0.25")]
    assert "is not a run folder" in lab.call("mtsac.report", out).finish(2).output


def test_a_task_that_some_runs_lack_is_one_difference_and_not_one_for_each_of_its_details(tmp_path):
    both = [toy(name) for name in HOSTILE]
    for seed, tasks in enumerate((both, [*both, toy("third")], [*both, toy("third")])):
        write_fake_run(tmp_path / str(seed), (1, 2), tasks=tasks, **{"sac.tau": 0.1 + seed / 10})
    assert list(group_runs(read_runs([tmp_path]))[0].differences) == ["tasks", "sac.tau"]


def test_an_iqm_has_no_interval_where_clipping_hides_all_spread():
    assert statistics.iqm(np.array([[0.0, 9.0], [1.0, 5.0]]))[1:] == (None, None)
