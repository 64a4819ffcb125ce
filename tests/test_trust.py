"""Nobody's code runs unasked, and no secret travels."""

import hashlib
import json
import shlex
import shutil
import sys
from unittest import mock

import pytest
import safetensors.numpy
from safetensors import safe_open

import mtsac
from helpers import ENDLESS, contents, toy, toy_config, write_toy_checkpoint
from mtsac.records.snapshot import digest_of
from mtsac.settings import privacy
from odd_tasks import odd

without_plots = mock.patch("mtsac.reporting.writing.draw_all", lambda groups: [])  # which take most of a report's time
SHORT = {"train.total_steps": 200, "train.compile": False}
SECRET = "s3cr3t-0f-mine"


@pytest.fixture
def marker(lab, monkeypatch):
    """A module that leaves a file when it is imported."""
    (lab.folder / "marker.py").write_text(f"open({str(lab.folder / 'imported')!r}, 'w').close()\nfrom toys import *")
    monkeypatch.syspath_prepend(lab.folder)
    yield lab.folder / "imported"
    sys.modules.pop("marker", None)


def forge(path, change):
    """Edit a checkpoint as anybody can, and recompute its checksum and its digest."""
    with safe_open(path, "numpy") as file:
        header, tensors = json.loads(file.metadata()["mtsac"]), safetensors.numpy.load_file(path)
    record = header["checkpoint"]
    change(record["config"], spec := json.loads(record["snapshot"]["spec_json"]))
    record["snapshot"]["spec_json"] = json.dumps(spec)
    record["snapshot"]["digest"] = record["evaluation"]["digest"] = digest_of(json.dumps(spec), tensors)
    header["checksum"] = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
    safetensors.numpy.save_file(tensors, path, {"mtsac": json.dumps(header)})


def rename(config, spec):
    config["tasks"][0] |= {"gym": None, "name": "marker:Target-v0"}
    spec["spaces"]["tasks"][0]["name"] = "marker:Target-v0"


FORGERIES = {
    "wrapper": lambda config, _: config["tasks"][0].update(wrappers=[{"class": "marker.W"}]),
    "writing wrapper": lambda config, _: config["tasks"][0].update(
        wrappers=[{"class": "gymnasium.wrappers:RecordVideo"}]
    ),
    "suite": lambda config, _: config["tasks"][0].update(suite="marker.W"),
    "id": lambda config, _: config["tasks"][0].update(gym="marker:Target-v0"),
    "other id": lambda config, _: config["tasks"][0].update(gym=None, dmc="marker:Target-v0"),
    "name": rename,
    "network": lambda _, spec: spec["network"].update(family="marker.W"),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_checkpoint_imports_nothing_however_it_spells_a_name(lab, marker, forgery):
    forge(
        path := write_toy_checkpoint(lab.folder / "file", toy_config({"tasks": [{"gym": "Pendulum-v1"}]})),
        FORGERIES[forgery],
    )
    for command in (["collectors.evaluate"], ["collectors.record", "--episodes", 1, "--out", "data"]):
        assert "--trust-imports" in lab.call(*command, "--checkpoint", path).finish(2).output
    lab.call("mtsac.inspect_checkpoint", path).finish()
    if forgery == "network":
        lab.call("mtsac.export", path, "policy.onnx").finish(2)
        with pytest.raises(mtsac.InputError, match="needs to import marker"):
            mtsac.load_policy(path)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("file", "section", "key", "value"),
    [
        ("run.json", "sac", "objective", "marker:Loss"),
        ("resume/private.json", "log", "sinks", {"marker:Sink": None}),
        ("resume/private.json", "log", "sinks", {"wandb": {"entity": "theirs"}}),
        ("run.json", "workers", "bind", "0.0.0.0"),
    ],
)
@without_plots
def test_someone_elses_run_folder_does_nothing_unasked(lab, marker, file, section, key, value):
    settings = SHORT | {"sac.normalize_returns": True}  # which leaves the objective unstated
    lab.inline(settings).finish()
    record = json.loads((lab.run / "run.json").read_text())
    record["config"][section][key] = value
    (lab.run / file).write_text(json.dumps(record if file == "run.json" else record["config"]))
    more = "--set", "train.total_steps=400"
    assert "--trust-imports" in lab.call("mtsac.train", "--inline", "--run-dir", lab.run, *more).finish(2).output
    assert "--trust-imports" in lab.inline(settings, *more).finish(2).output
    lab.call("mtsac.report", lab.run).finish()
    assert not marker.exists()


def test_ones_own_run_goes_on_unasked_and_a_copy_or_its_changed_code_only_with_trust(lab):
    def resume(folder, *options):
        return lab.call("mtsac.train", "--inline", "--run-dir", folder, "--set", "train.total_steps=300", *options)

    lab.inline(SHORT).finish()
    copy = shutil.copytree(lab.run, lab.folder / "copy")
    assert "needs to import toys" in resume(copy).finish(2).output
    assert "resuming" in resume(copy, "--trust-imports").finish().output
    assert "resuming" in resume(lab.run).finish().output
    (lab.run / "code" / "toys.py").write_text("raise SystemExit(7)")
    assert "code/toys.py" in lab.inline(SHORT, "--run-code").finish(2).output


def test_a_worker_imports_for_someone_elses_trainer_only_with_trust(lab, monkeypatch):
    trainer = lab.train(SHORT | {"workers.collectors": 0})
    trainer.wait_until((lab.run / "connection.json").exists)
    monkeypatch.setenv("XDG_STATE_HOME", str(lab.folder / "another user"))
    assert "needs to import toys" in lab.call("collectors.collect", "--connect", lab.run).finish(2).output
    lab.call("collectors.collect", "--connect", lab.run, "--trust-imports").finish()
    trainer.finish()


def test_the_next_steps_work_as_printed_after_an_edit_and_a_killed_collector(lab):
    (lab.folder / "size.txt").write_text("0.25")
    source = """
import pathlib, gymnasium, toys
class Mine(toys.Target):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * float(pathlib.Path(__file__).with_name("size.txt").read_text()), *rest
gymnasium.register("Mine-v0", Mine, kwargs={"delay": 0.003})
"""
    (lab.folder / "mine.py").write_text(source)
    trainer = lab.train(
        {"tasks": [{"name": "a", "gym": "mine:Mine-v0"}], "train.total_steps": 2000, "train.compile": False}
    )
    trainer.wait_until(lambda: lab.latest("env_steps"))
    (lab.folder / "mine.py").write_text(source.replace("reward *", "100 + reward *"))
    trainer.workers("collect")[0].kill()
    commands = trainer.finish().output.partition("Next:\n")[2].splitlines()[:3]
    assert (lab.latest("replaced_workers"), 0 < lab.latest("tasks")["a"]["return"] < 2.5) == (1, True)
    outputs = [lab.start(*shlex.split(command)).finish().output for command in commands]
    assert "repeats the recorded score exactly" in outputs[0]
    plain = lab.python("collectors.evaluate", "--checkpoint", lab.run, "--trust-imports")
    assert "the code of 'mine' differs" in plain.finish(1).output


def test_secrets_sinks_and_paths_are_in_no_file_that_people_share_and_the_run_still_has_them(lab, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(lab.folder))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (lab.folder / "vectors.json").write_text("[[1, 2]]")
    (lab.folder / "model").write_text(SECRET)
    settings = SHORT | {
        "tasks": [odd("Licensed", token=SECRET, model=str(lab.folder / "model"))],
        "network": {"family": "care", "kwargs": {"contexts": str(lab.folder / "vectors.json")}},
        "log.sinks": {"wandb": {"mode": "offline", "settings": {"api_key": f"{SECRET}-{'x' * 26}"}}},
    }
    assert "failed" not in lab.inline(settings).finish().output
    for source, steps in ((["--config", lab.run / "config.yaml"], 300), ([], 400)):
        lab.call("mtsac.train", "--inline", "--run-dir", lab.run, *source, f"--set=train.total_steps={steps}").finish()
    pytest.importorskip("wandb").teardown()
    assert len(list(lab.run.glob("wandb/offline-run-*"))) == 3
    scoring = "collectors.evaluate", "--trust-imports", "--strict", "--checkpoint"
    lab.call(*scoring, lab.best).finish()
    lab.call("mtsac.report", lab.run).finish()
    lab.call(
        "collectors.record", "--trust-imports", "--checkpoint", lab.run, "--episodes=1", "--out", lab.run / "d"
    ).finish()
    shown = [lab.call("mtsac.inspect_checkpoint", "run", *more).finish().output.encode() for more in ([], ["--json"])]
    files = {path.relative_to(lab.run): data for path, data in contents(lab.run).items()}
    shared = {path: data for path, data in files.items() if path.parts[0] != "resume"} | dict(enumerate(shown))
    assert [path for path, data in shared.items() if SECRET.encode() in data] == []
    assert [
        path for path, data in shared.items() if str(lab.folder).encode() in data and "wandb" not in str(path)
    ] == []
    assert (lab.run / "resume" / "private.json").stat().st_mode & 0o777 == 0o600

    alone = shutil.copy(lab.best, lab.folder / "alone")
    assert "withholds its 'token'" in lab.call(*scoring, alone).finish(2).output
    lab.call(*scoring, alone, "--task", json.dumps({"name": "a", "kwargs": settings["tasks"][0]["kwargs"]})).finish()
    config = shutil.copy(lab.run / "config.yaml", lab.folder)
    assert "was withheld" in lab.call("mtsac.train", "--inline", "--config", config).finish(2).output


@pytest.mark.parametrize(
    ("kwargs", "withheld"),
    [
        ({"apiKey": "x"}, True),
        ({"server": {"HF_TOKEN": "x"}}, True),
        ({"headers": [{"Authorization": "x"}]}, True),
        ({"password": 1234}, True),
        ({"url": "https://me:word@example.org/a"}, True),
        ({"url": "https://example.org/a?access_token=x"}, True),
        ({"key": "a1b2c3d4e5f6g7h8"}, True),
        ({"options": "--model=/usr/share/a.xml"}, True),
        ({"key": "observation", "pad_token": 0, "tokenizer": "words", "author": "x", "max_tokens": 5}, False),
        ({"topic": "/no-such-camera/image", "url": "https://example.org/usr/a", "xml_file": "models/a.xml"}, False),
    ],
    ids=str,
)
def test_what_is_withheld(kwargs, withheld):
    config = toy_config(ENDLESS | {"tasks": [toy("a", **kwargs)]})
    shared = privacy.shareable(config)
    assert (shared.tasks[0].kwargs != kwargs) == withheld
    assert (privacy.shareable(shared), privacy.restore(shared, config).tasks) == (shared, config.tasks)
