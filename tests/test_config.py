"""Loading a config: the spellings that are accepted, the mistakes that are refused, and the machine's limits."""

import json
import sys

import pytest

import mtsac
from mtsac import machine
from mtsac.config.document import MAX_BYTES, MAX_VALUES
from mtsac.config.loading import resolved_yaml, shipped_configs
from mtsac.envs.metaworld.names import MT10
from mtsac.settings.keys import flatten

PLAIN = "tasks: MT10\ntrain:\n  total_steps: 20000000\nsac:\n  tau: 0.0003\npolicy:\n  normalize: false\n"
ALIAS_BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join([f'*{last}'] * 8)}]\n" for last, name in zip("abcdefgh", "bcdefghi", strict=True)
)


def load(tmp_path, text, *overrides):
    path = tmp_path / "my cönfig.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return mtsac.load_config(path, overrides)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.replace("20000000", "2e7"),
        PLAIN.replace("20000000", "2.0E+7"),
        PLAIN.replace("20000000", "20_000_000"),
        PLAIN.replace("20000000", "'20_000_000'"),
        PLAIN.replace("0.0003", "3e-4"),
        PLAIN.replace("0.0003", ".0003"),
        PLAIN.replace("MT10", "mt10"),
        PLAIN.replace("MT10", f"[{', '.join(MT10)}]"),
        PLAIN.replace("false", "no"),
        PLAIN.replace("false", "Off"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("train:\n  total", "train.total"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        "# größe\n---\n" + PLAIN + "eval:\n",
        json.dumps({"tasks": "MT10", "train": {"total_steps": 2e7}, "sac.tau": 3e-4, "policy.normalize": False}),
        json.dumps(
            {"tasks": "MT10", "train.total_steps": 2e7, "sac.tau": 3e-4, "policy.normalize": False}, indent="\t"
        ),
    ],
)
@pytest.mark.libraries
def test_configs_work_as_people_type_and_save_them(tmp_path, text):
    config = load(tmp_path, text)
    assert (config.task_names, config.train.total_steps, config.sac.tau) == (MT10, 20_000_000, 0.0003)
    assert config.policy.normalize is False


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tasks: MT10\ntrain:\n  totl_steps: 5", r"yaml:3: unknown key 'train.totl_steps'. Did you mean 'train.total_"),
        ("tasks: MT10\nbatch_size: 5", r"yaml:2: .* Did you mean 'sac.batch_size'"),
        ("tasks: MT10\nseed: 1\nseed: 2", r"yaml:3: duplicate key 'seed', first set on line 2"),
        ("tasks: MT10\nsac.tau: 0.1\nsac: {tau: 0.2}", r"duplicate key 'sac.tau'"),
        ("tasks: MT10\ntrain:\n\ttotal_steps: 5", r"yaml:3: .*not tabs"),
        ("# pasted\nseed:\xa01\ntasks: MT10", r"Line 2 has a no-break space"),
        ("```yaml\ntasks: MT10\n```", r"Markdown fence on line 1"),
        ("tasks: MT10\nsac:\n  discount: 0,99", r"yaml:3: 'sac.discount' must be .* decimal point"),
        ("tasks: MT10\nsac: {discount: 0,99}", r"yaml:2: unknown key 'sac.99'.* decimal point"),
        ("tasks: MT10\nseed: true", r"yaml:2: 'seed' must be a whole number"),
        ("tasks: MT10\nseed: 1.5", r"'seed' must be a whole number"),
        ("tasks: MT10\ntrain.stop_at: high", r"must be a number, or null"),
        ("tasks: MT10\nsac.discount: 1.5", r"must be a number >= 0 and < 1, not 1.5"),
        ("tasks: MT10\nsac.tau: .nan", r"must be a finite number"),
        ("tasks: MT10\nsac.tau: nan", r"'sac.tau' must be a number"),
        ("tasks: MT10\nmetaworld.reward_version: v3", r"must be sparse or v1 or v2"),
        ("tasks: MT10\neval.max_steps: 501", r"yaml:2: .* ends episodes after 500"),
        ("tasks: MT10\ntrain.max_debt: 1", r"yaml:2: 'train.max_debt' would deadlock"),
        ("tasks: MT10\ntrain: 5", r"'train' is a section"),
        ("tasks:\n- push-v3\n- reach-v2", r"yaml:3: tasks\[1\]: 'reach-v2' is an old Meta-World name. Use 'reach-v3'"),
        ("tasks: [reach-v3, reach-v3]", r"listed twice"),
        ("tasks: [raech-v3]", r"Did you mean 'reach-v3'"),
        ("tasks: []", r"'tasks' is empty"),
        ("seed: 1", r"'tasks' is missing"),
        ("", r"the config is empty"),
        ("tasks: !!python/object/apply:os.getpid []", r"tag .* is not supported"),
        (b"tasks: \xe9\xff", r"UTF-8"),
        pytest.param("#" * 1_100_000, r"limit of 1 MiB", id="large"),
        pytest.param("tasks: " + "[" * 5000, r"deeper than the limit of 16", id="deep"),
        pytest.param(ALIAS_BOMB, r"aliases expanded, this passes the limit", id="alias bomb"),
        pytest.param(f"a: &a {'x' * 30_000}\nb: [{'*a, ' * 50}]", r"aliases expanded", id="long aliases"),
        pytest.param(f"a: &a {{{'x' * 1000}: 1}}\nb: [{'*a, ' * 1100}]", r"aliases expanded", id="long keys"),
        ('tasks: "\\ud83d"', r"half of an escaped character"),
        ("tasks: &a [*a]", r"aliases expanded"),
    ],
)
@pytest.mark.libraries
def test_a_bad_config_is_refused_with_place_cause_and_advice(tmp_path, text, words):
    with pytest.raises(mtsac.InputError, match=words):
        load(tmp_path, text)


def test_overrides_are_read_as_the_file_is(tmp_path):
    config = load(tmp_path, PLAIN, "train.total_steps=1_000", "network.hidden=[8, 1e2]", "metaworld.lean=no")
    assert (config.train.total_steps, config.network.hidden, config.metaworld.lean) == (1000, (8, 100), False)
    with pytest.raises(mtsac.InputError, match="--set seed: expected KEY=VALUE"):
        load(tmp_path, PLAIN, "seed")


def test_a_resolved_config_reads_back_unchanged(tmp_path):
    config = load(tmp_path, "tasks: [{name: 振り子, gym: Pendulum-v1, kwargs: {g: 1e-7, mode: 'no', n: '010'}}]")
    assert config.tasks[0].kwargs == {"g": 1e-7, "mode": "no", "n": "010"}
    assert flatten(load(tmp_path, resolved_yaml(config))) == flatten(config)


@pytest.mark.libraries
def test_the_resolved_config_of_many_tasks_and_json_with_emoji_read_back(tmp_path):
    tasks = [{"name": f"🤖 {n}", "gym": "Pendulum-v1", "kwargs": {"g": n, "🔧": "x" * 100}} for n in range(20)]
    config = load(tmp_path, json.dumps({"tasks": tasks}))
    assert (config.task_names[7], list(config.tasks[7].kwargs)) == ("🤖 7", ["g", "🔧"])
    assert flatten(load(tmp_path, resolved_yaml(config))) == flatten(config)
    # The file of a run with 500 tasks would fit the limits too. A line has at most three values.
    larger = resolved_yaml(config).encode() * 25
    assert len(larger) < MAX_BYTES
    assert 3 * larger.count(b"\n") < MAX_VALUES


def test_memory_and_cpus_obey_the_tightest_limit_of_the_nested_cgroups(tmp_path, monkeypatch):
    (job := tmp_path / "slurm" / "job" / "step").mkdir(parents=True)
    (job / "memory.max").write_text("max\n")
    (job.parent / "memory.max").write_text("4000\n")
    (job.parent / "cpu.max").write_text("100000 100000\n")
    (tmp_path / "own").write_text("0::/slurm/job/step\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert (machine.usable_memory(), machine.usable_cpus()) == (4000, 1)


def test_a_limit_on_address_space_gives_a_refusal_that_names_the_setting(lab):
    limited = ("sh", "-c", 'ulimit -v 3000000; exec "$@"', "sh")
    assert "'sac.replay_size'" in lab.train({"sac.replay_size": 10**8}, prefix=limited).finish(2).output


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_by_name_from_anywhere(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert mtsac.load_config(name) == mtsac.load_config(name.removesuffix(".yaml"))
    (tmp_path / name).write_text("tasks: [dial-turn-v3]")
    assert mtsac.load_config(name).task_names == ("dial-turn-v3",)


def test_defaults_follow_the_tasks_and_the_cpus(monkeypatch):
    arm, pendulum = (mtsac.load_config({"tasks": tasks}) for tasks in ("reach-v3", [{"gym": "Pendulum-v1"}]))
    assert (arm.policy.action_repeat, arm.policy.features, arm.policy.normalize) == (4, "motion", False)
    assert (pendulum.policy.action_repeat, pendulum.policy.features, pendulum.policy.normalize) == (1, "raw", True)
    for cpus, collectors, threads in ((1, 1, 1), (2, 2, 1), (4, 2, 2), (16, 8, 4)):
        monkeypatch.setattr(machine, "usable_cpus", lambda cpus=cpus: cpus)
        config = mtsac.load_config({"tasks": "MT10"})
        assert (config.workers.collectors, config.train.threads) == (collectors, threads)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("sac.replay_size=1e12", "GB of memory"),
        (f"network.hidden={[16384] * 16}", "'network.hidden'"),
        ("network.hidden=[16384] and sac.batch_size=1e6", "'sac.batch_size'"),
        ("train.totl_steps=1", "Did you mean"),
        ("train.device=cuda:99", "CUDA"),
    ],
)
def test_a_bad_setting_ends_training_with_status_2_and_no_traceback(lab, setting, words):
    output = lab.inline(None, *(f"--set={override}" for override in setting.split(" and "))).finish(2).output
    assert words in output
    assert "Traceback" not in output


def test_every_public_name_loads_and_only_on_first_use(lab):
    assert all(getattr(mtsac, name).__name__ == name for name in mtsac.__all__)
    assert {"Episode", "InputError", "load_config", "run"} <= set(dir(mtsac))
    assert not hasattr(mtsac, "no_such_name")
    program = "import sys, mtsac; print([name for name in sys.modules if name.startswith(('mtsac.', 'numpy'))])"
    assert lab.start(sys.executable, "-c", program).finish().output.strip() == "[]"
