"""A run's folder, whatever people do to it: nothing that it held is lost, and no message is false."""

import json
import shutil
import signal

import pytest

import mtsac
from helpers import assert_earns_its_score, contents, toy_config, toy_settings
from mtsac.config import defaults
from mtsac.service.training import Training
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.logs import read_rows
from mtsac.wire.messages import Evaluate
from simulation import simulate

SHORT = {"train.total_steps": 300, "eval.every_steps": 100, "train.compile": False}
LONGER = SHORT | {"train.total_steps": 600}
ENDLESS = SHORT | {"train.total_steps": 10**9}
BENCHMARK = {"eval.final_scores": True, "tasks": [{"suite": "own_parts:Targets"}]}


def test_a_finished_run_stays_as_it_is_until_the_budget_grows(lab):
    lab.inline(SHORT).finish()
    before = contents(lab.run)
    assert "is finished" in lab.inline(SHORT).finish().output
    refusal = lab.inline(LONGER | {"eval.episodes": 3, "network.hidden": [8]}).finish(2).output
    assert "'eval.episodes' (was 2, is 3)" in refusal
    assert "'network.hidden'" in refusal
    assert contents(lab.run) == before

    lab.call("mtsac.train", "--inline", "--run-dir", lab.run, "--set", "train.total_steps=600").finish()
    assert read_checkpoint(lab.final).snapshot.env_steps == 600
    lab.call("mtsac.inspect_checkpoint", lab.run).finish()


def test_a_given_setting_wins_on_a_resume_and_any_other_keeps_its_first_value(lab, monkeypatch):
    lab.inline(SHORT | {"sac.tau": 0.3, "sac.discount": 0.5}).finish()
    usual = defaults.defaults_for
    new_defaults = {"sac.n_step": 3, "sac.actor_every": 1, "sac.critic_learning_rate": 0.5}
    monkeypatch.setattr("mtsac.config.loading.defaults_for", lambda *given: usual(*given) | new_defaults)
    result = mtsac.run(toy_config(LONGER | {"sac.tau": 0.4, "sac.critic_learning_rate": 0.5}), lab.run, inline=True)
    sac = read_checkpoint(result.final_file).config.sac
    assert (sac.tau, sac.critic_learning_rate) == (0.4, 0.5)
    assert (sac.discount, sac.n_step, sac.actor_every) == (0.5, 1, 2)


@pytest.mark.parametrize("damage", ["remove", "garble"])
@pytest.mark.parametrize(
    ("name", "statuses"),
    [
        ("resume", (2, 2)),
        ("resume/next-version", (0, 0)),
        ("run.json", (2, 2)),
        ("config.yaml", (0, 0)),
        ("best.safetensors", (2, 2)),
        ("final.safetensors", (0, 2)),
        ("evaluations.jsonl", (0, 2)),
        ("metrics.jsonl", (0, 2)),
    ],
)
def test_with_any_file_lost_a_run_goes_on_whole_or_is_left_as_it_is(lab, name, statuses, damage):
    lab.inline(SHORT).finish()
    best, used, path = read_checkpoint(lab.best).evaluation, lab.latest("version"), lab.run / name
    if damage == "remove":
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    else:
        for file in path.glob("state-*") if path.is_dir() else [path]:
            file.write_text("garbled\n")
    before, status = contents(lab.run), statuses[damage == "garble"]
    output = lab.inline(LONGER).finish(status).output
    if status:
        assert contents(lab.run) == before
        assert name in output
        assert "--init-from" in output or damage == "garble"
    else:
        rows = lab.evaluations()
        assert "resuming from 300 steps" in output
        assert best.version in [row["version"] for row in rows]
        assert min(row["version"] for row in rows if row["env_steps"] > 300) > used
        lab.call("mtsac.inspect_checkpoint", lab.run).finish()


def test_a_shared_run_without_its_resume_folder_still_gives_its_result(lab):
    result = mtsac.run(toy_config(SHORT), lab.run, inline=True)
    shutil.rmtree(lab.run / "resume")
    assert mtsac.run(toy_config(SHORT), lab.run) == result
    assert not (lab.run / "resume").exists()


def test_a_folder_with_someone_elses_files_is_not_taken_over(lab):
    lab.run.mkdir()
    lab.best.write_text("precious")
    assert "is in the way" in lab.inline().finish(2).output
    assert contents(lab.run) == {lab.best: b"precious"}


def test_a_live_run_keeps_a_second_trainer_out_and_saves_and_stops_when_its_folder_is_moved(lab):
    moved, second = lab.folder / "moved", {}

    def script(world):
        yield lab.evaluations
        assert "another trainer is running" in lab.inline(SHORT).finish(2).output
        lab.run.rename(moved)
        lab.inline(SHORT | {"seed": 1}).finish()
        second.update(contents(lab.run))

    with pytest.raises(
        mtsac.RunError, match=f"was moved, so the run saves and stops. Resume it with --run-dir {moved}"
    ):
        simulate(lab, {"log.tensorboard": True}, script)
    assert contents(lab.run) == second
    lab.run = moved
    assert f"resuming from {lab.latest('env_steps'):,} steps" in lab.inline().finish().output
    assert read_checkpoint(moved / lab.final.name).evaluation.env_steps == 1500


def test_a_live_run_whose_folder_is_deleted_leaves_the_next_one_there_alone(lab):
    second = {}

    def script(world):
        yield lab.evaluations
        shutil.rmtree(lab.run)
        lab.inline(SHORT).finish()
        second.update(contents(lab.run))

    with pytest.raises(mtsac.RunError, match="was deleted"):
        simulate(lab, None, script)
    assert contents(lab.run) == second


def test_a_live_run_makes_its_resume_folder_again(lab):
    def script(world):
        yield lab.evaluations
        shutil.rmtree(lab.run / "resume")

    simulate(lab, LONGER, script)
    assert "resuming from 600 steps" in lab.inline({"train.total_steps": 700}).finish().output


def test_extending_a_run_keeps_its_final_scores_and_says_what_the_rates_do(lab):
    settings = BENCHMARK | {"train.final_learning_rate": 0.1}
    lab.inline(SHORT | settings).finish()
    ended = lab.best.read_bytes(), lab.final.read_bytes()
    assert read_checkpoint(lab.best).checks.keys() == {"official", "unseen"}
    assert "from 10% to 55%" in lab.inline(LONGER | settings).finish().output
    kept = lab.run / "earlier" / "at-300-steps"
    assert ((kept / lab.best.name).read_bytes(), (kept / lab.final.name).read_bytes()) == ended
    assert read_checkpoint(lab.best).checks.keys() == {"official", "unseen"}


def test_a_stop_during_the_final_scores_keeps_the_version_and_the_scores_that_are_done(lab):
    def script(world):
        yield lambda: lab.best.exists() and "official" in read_checkpoint(lab.best).checks
        world.stop(signal.SIGINT)

    assert isinstance(simulate(lab, SHORT | BENCHMARK, script), mtsac.Interrupted)
    before, rows, plans = read_checkpoint(lab.best), lab.evaluations(), set()
    assert before.checks.keys() == {"official"}

    def watch(world):
        def all_scored():
            plans.update(answer.work.plan for answer in world.answers.values() if isinstance(answer.work, Evaluate))
            return "unseen" in read_checkpoint(lab.best).checks

        yield all_scored

    result = simulate(lab, SHORT | BENCHMARK, watch)
    assert (result.best, result.official, lab.evaluations()) == (before.evaluation, before.scores["official"], rows)
    assert plans == {read_checkpoint(lab.best).checks["unseen"].plan}
    assert json.loads((lab.run / "run.json").read_text())["finished"]


def test_each_signal_saves_everything_and_the_same_command_goes_on(lab, caplog, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):

        def script(world, number=number):
            scored = len(lab.evaluations())
            yield lambda: len(lab.evaluations()) > scored + 1
            world.stop(number)

        steps = lab.latest("env_steps")
        interruption = simulate(lab, ENDLESS, script)
        assert (interruption.exit_status, "resumes it" in str(interruption)) == (128 + number, True)
        assert not steps or f"resuming from {steps:,} steps" in caplog.text
    for row in lab.metrics():  # no second warm-up, and no burst to catch up
        assert row["updates"] + row["debt"] == pytest.approx(0.05 * max(row["env_steps"] - 100, 0), abs=0.1)
    assert not read_rows(lab.run / "metrics-undone.jsonl")
    assert_earns_its_score(lab.best)


@pytest.mark.parametrize(("error", "raised"), [(OSError(24, "Too many"), mtsac.RunError), (KeyError(), KeyError)])
def test_any_error_in_the_main_loop_saves_first(lab, monkeypatch, error, raised):
    def learn(self, usual=Training.learn, **options):
        if self.pacing.steps >= 200:
            raise error
        return usual(self, **options)

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(Training, "learn", learn)
        simulate(lab, SHORT)
    assert "resuming from 200 steps" in lab.inline(SHORT).finish().output


def test_divergence_ends_the_run_and_the_last_good_state_stays(lab):
    lab.inline(SHORT).finish()
    good = sorted((lab.run / "resume").glob("state-*"))
    rates = {"sac.critic_learning_rate": 1e15, "sac.actor_learning_rate": 1e15, "sac.temperature_learning_rate": 1e15}
    assert "training diverged" in lab.inline(ENDLESS | rates).finish(1).output
    assert sorted((lab.run / "resume").glob("state-*")) == good
    assert_earns_its_score(lab.best)


def test_a_goal_seed_follows_the_seed_unless_it_is_pinned(lab):
    lab.inline(SHORT | {"seed": 5}).finish()
    for source in (lab.run / "config.yaml", toy_config({"seed": 5})):
        assert mtsac.load_config(source, {"seed": 1}).metaworld.goal_seed == 1
    pinned = toy_settings({"metaworld.goal_seed": 0})
    for source in (pinned, mtsac.load_config(pinned)):
        assert mtsac.load_config(source, {"seed": 1}).metaworld.goal_seed == 0


def test_a_file_system_without_locks_gets_a_warning(lab, monkeypatch):
    def flock(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert "has no locks" in lab.inline(SHORT).finish().output


def test_a_copy_that_only_lacks_its_last_scores_gets_them_from_its_own_workers(lab):
    lab.inline({"train.total_steps": 200}).finish()
    copy = shutil.copytree(lab.run, lab.folder / "copy")
    assert "is a copy of" in lab.train({"train.total_steps": 200, "eval.final_scores": True}, run=copy).finish().output
    assert "unseen" in read_checkpoint(copy).checks
