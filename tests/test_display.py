"""The live view and the plain progress lines."""

import io
import logging
import sys

import pytest
from msgspec.structs import replace
from rich.console import Console
from rich.live import Live

from helpers import toy_config
from mtsac.records.scores import Outcome, summarise
from mtsac.service import display
from mtsac.service.forecast import Forecast, TimeLeft


def status(step, tasks=("a",)):
    task = {"return": float(step), "episodes": 5, "stuck_seconds": 9e4}
    row = {"updates": 9, "critic_loss": 8.0 - step, "steps_per_second": 1e4, "updates_per_second": 1, "policy_lag": 1}
    best = summarise(123_456, "", 0, 0.0, {name: [Outcome(0, 1, 0.0, True, void=True, cut=True)] for name in tasks})
    row |= {"eval_backlog": 0, "tasks": dict.fromkeys(tasks, task)}
    return display.Status("training", 0.5, 1e5 + 20 * step, TimeLeft(1e5), 10**8, row, best, best)


def test_the_live_view_shows_the_return_and_the_losses_with_their_trend():
    with Live(console=Console(file=(screen := io.StringIO()), force_terminal=True), auto_refresh=False) as live:
        view = display.LiveView(live)
        for step in range(8):
            view.show(status(step))
    assert "return                 7  ▁▂▃▄▅▆▇█" in screen.getvalue()
    assert "critic loss            1  █▇▆▅▄▃▂▁" in screen.getvalue()


def test_a_plain_line_shows_the_return_and_a_loss_within_120_columns(caplog):
    with caplog.at_level(logging.INFO, "mtsac"):
        display.Lines().show(status(3, [f"button-press-topdown-wall-v{number}" for number in range(50)]))
    assert "return 3  critic loss 5" in caplog.messages[0]
    assert max(map(len, caplog.messages)) == 120


def test_the_live_view_stops_at_a_breakpoint(monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys, "breakpointhook", lambda: running.append(view._live.is_started))
    with display.display(live=True) as view:
        running = [view._live.is_started]
        breakpoint()
    assert running == [True, False]


@pytest.mark.parametrize(
    ("stop_at", "successes", "expected"),
    [
        (None, [0.2, 0.6], (800, "")),
        (0.9, [0.2, 0.6], (20, "about")),  # the failure rate halves in 10 s, and has to halve twice more
        (0.9, [0.2, 0.2], (800, "at most")),
        (0.9, [None, None], (800, "at most")),
    ],
)
def test_the_time_left_follows_the_trend_towards_the_score_that_ends_the_run(stop_at, successes, expected):
    forecast = Forecast(toy_config({"train.stop_at": stop_at, "train.total_steps": 82_000, "eval.every_steps": 100}))
    for steps, success in zip((1000, 2000), successes, strict=True):
        tasks = {"a": {"success": success, "episodes": 9}}
        forecast.add({"env_steps": steps, "steps_per_second": 100, "tasks": tasks}, None)
    assert forecast.time_left(2000, 20, debt=0) == pytest.approx(expected)


def test_a_score_that_reaches_the_goal_leaves_no_time():
    forecast = Forecast(toy_config({"train.stop_at": 0.9, "train.total_steps": 82_000, "eval.every_steps": 100}))
    for steps, score in ((1000, None), (2000, status(0).best)):
        row = {"env_steps": steps, "steps_per_second": 100, "tasks": {"a": {"success": 0.2, "episodes": 9}}}
        forecast.add(row, score and replace(score, success=1.0))
    assert forecast.time_left(2000, 20, debt=0) == (0, "about")
