import csv
import io
import re
import warnings

import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont

from helpers import fresh_snapshot, toy, toy_config
from mtsac.core.scores import Outcome, summarise
from mtsac.reporting import curves, layouts, sheets, statistics
from mtsac.reporting.fonts import fonts_for
from mtsac.reporting.groups import cautions, group_runs
from mtsac.reporting.latex import tabular
from mtsac.reporting.runs import read_runs
from mtsac.store.checkpoint import Checkpoint, write_checkpoint
from mtsac.store.logs import append_row
from mtsac.store.run_folder import Ending, Record, RunFolder
from mtsac.suites.task_set import TaskSet

HOSTILE = ("<script>alert(1)</script>", '=SUM(A1), "$\\broken{$" 振り子')


def made_up_run(path, successes, finished=True, last=None, **settings):
    """Of two tasks, with so many successes in four episodes at step 100, and as many or `last` at step 200."""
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
    append_row(folder.metrics, {"env_steps": 100, "seconds": 10.0, "policy_lag": 1.0, "policy_lag_updates": None})


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 3), (5, 10), (7, 5)])
def test_the_iqm_is_scipys_trimmed_mean(shape):
    scores = np.random.default_rng(0).exponential(size=shape)
    assert statistics.iqm(scores) == pytest.approx(scipy.stats.trim_mean(scores, 0.25, axis=None))


def test_the_bootstrap_draws_runs_within_each_task():
    assert statistics.estimate(statistics.mean, np.tile([0.0, 1.0], (5, 1))) == (0.5, 0.5, 0.5)
    scores = np.random.default_rng(1).random((8, 4))
    reference = scipy.stats.bootstrap(list(scores.T), lambda *tasks: np.mean(tasks), method="percentile", rng=0)
    assert statistics.estimate(statistics.mean, scores)[1:] == pytest.approx(reference.confidence_interval, abs=0.01)


def test_seeds_are_grouped_and_unfinished_or_unlike_runs_are_set_apart(tmp_path):
    for seed, successes in enumerate([(4, 0), (4, 2), (4, 1)]):
        made_up_run(tmp_path / f"seed-{seed}", successes, seed=seed)
    made_up_run(tmp_path / "seed-3", (0, 0), finished=False, seed=3)
    made_up_run(tmp_path / "v1", (0, 0), **{"metaworld.reward_version": "v1"})
    groups = group_runs(read_runs([tmp_path, tmp_path / "seed-0"]))

    seeds, alone = sheets.summary(groups)
    assert (seeds["runs"], seeds["mean"], seeds["iqm"]) == (3, 15 / 24, 11 / 16)
    assert seeds["mean_low"] < seeds["mean"] < seeds["mean_high"]
    assert (alone["runs"], alone["mean_low"]) == (1, None)
    protocol, unfinished = cautions(groups)
    assert "metaworld.reward_version" in protocol
    assert unfinished.endswith("aggregates: seed-3.")


def test_the_main_table_is_of_the_last_version_or_a_named_step_and_groups_are_named_by_what_differs(tmp_path):
    for seed in range(2):
        made_up_run(tmp_path / "a" / "x" / f"{seed}", (4, 4), last=(1, 0), seed=seed, **{"eval.every_steps": 100})
        made_up_run(tmp_path / "b" / f"{seed}", (3, 3), seed=seed, algorithm="a3c", **{"eval.every_steps": 100})

    def table(layout, **options):
        return [
            [cell.partition(" [")[0] for cell in row] for row in layout(group_runs(read_runs([tmp_path], **options)))
        ]

    header, collapses, steady = table(layouts.summary)
    assert (header[3], header[5]) == ("last: mean", "best: mean")
    assert (collapses[0], collapses[3], collapses[5]) == ("algorithm=sac", "12.5%", "100.0%")
    assert (steady[0], steady[3]) == ("algorithm=a3c", "75.0%")
    assert [row[1:] for row in table(layouts.tasks_by_method)[1:]] == [["25.0%", "75.0%"], ["0.0%", "75.0%"]]
    header, collapses, _ = table(layouts.summary, at_steps=100, labels={tmp_path / "a": "Mine"})
    assert (header[3], collapses[0], collapses[3]) == ("at 100 steps: mean", "Mine", "100.0%")
    assert table(layouts.summary, at_steps=900)[1][3] == "-"
    assert "No score at the step" in next(cautions(group_runs(read_runs([tmp_path], at_steps=900))))


def test_a_band_lies_around_the_mean_and_score_curves_end_at_the_mean_of_the_last_versions():
    runs = [curves.curve([4, 0, 2], [4, 0, None]), curves.curve([0, 2], [0, 6])]
    grid, mean, low, high = curves.mean_and_band(runs)
    assert (grid[-1], low[-1], mean[-1], high[-1], low[0], high[0]) == (2, 2, 4, 6, 0, 0)
    grid, mean, *_ = curves.mean_and_band(runs, hold=True)
    assert (grid[-1], mean[-1]) == (4, 5)


def test_names_stay_text_in_latex():
    row = tabular([["a", "b"], [r"[x] 5% & \input{y}_^", "$"]]).splitlines()[4]
    assert row == r"{[}x] 5\% \& \textbackslash{}input\{y\}\_\textasciicircum{} & \$ \\"


def test_names_get_a_font_that_has_their_characters_or_a_warning(caplog, monkeypatch):
    shipped = findfont("STIXGeneral")  # it has script letters, which the usual font lacks, and no kanji
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: [shipped])
    figure, name = Figure(), "a \N{MATHEMATICAL SCRIPT CAPITAL A}"
    figure.text(0, 0, name, family=fonts_for(name))
    with warnings.catch_warnings(action="error"):  # of a missing glyph
        figure.savefig(io.BytesIO(), format="pdf")
    assert "no installed font" not in caplog.text
    fonts_for("a 振")
    assert "no installed font has 振," in caplog.text


def test_the_page_needs_no_other_file_and_names_stay_text(lab):
    made_up_run(lab.folder / "@<b>run", (4, 1))
    made_up_run(lab.folder / "_other", (3, 1), seed=1)
    (just_started := lab.folder / "empty").mkdir()
    RunFolder(just_started).write_record(Record(toy_config()))
    with (lab.folder / "_other" / "metrics.jsonl").open("a") as live:
        live.write('{"env_st')
    lab.call("mtsac.report", lab.folder, "--out", "out").finish()

    out = lab.folder / "out"
    page = (out / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search(r'<script|<b>run|(src|href)="(?!data:image/png)', page)
    for stem in ("success_by_steps", "success_by_time", "task_success_by_steps", "tasks_by_time", "policy_lag"):
        assert (out / f"{stem}.png").read_bytes()[1:4] + (out / f"{stem}.pdf").read_bytes()[1:4] == b"PNGPDF"
    with (out / "tasks.csv").open(encoding="utf-8") as file:
        rows = [(row["run"], row["task"], row["success"]) for row in csv.DictReader(file)]
    assert rows[:2] == [("'@<b>run", HOSTILE[0], "1.0"), ("'@<b>run", f"'{HOSTILE[1]}", "0.25")]
    assert "is not a run folder" in lab.call("mtsac.report", out).finish(2).output
