"""`policy.base`: a frozen policy whose actions a run improves. A callable or an ONNX file can also be a teacher."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import hardware_tasks
import mtsac
from collectors.client import CollectorClient
from helpers import break_bootstrapping, toy_config, train, write_toy_checkpoint
from loops import OWN, SEEN, started
from mtsac.errors import InputError
from mtsac.store.checkpoint import read_checkpoint

ID = "hardware_tasks:Aim-v0"
AIM = {"tasks": [{"name": "a", "gym": ID}], "train.compile": False, "train.warmup_steps": 0}
BATCH = {"name": "a", "vector": "gymnasium:make_vec", "kwargs": {"id": ID, "num_envs": 3}}
QUICK = {"sac.actor_learning_rate": 5e-3, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.6}
QUICK |= {"train.total_steps": 700, "sac.initial_temperature": 0.01}
RESIDUAL = {"sac.residual_updates": 100}
BRIEF = {"train.total_steps": 20}
GOALS = [1.6, 2.0, 2.4]


def seen(goal):
    return {"goal": np.float32([goal]), "miss": np.float32([-1])}


def offsets(policy):
    return np.array([policy.episode()(seen(goal))[0] - goal for goal in GOALS])


def write_onnx(path, inputs, offset=0.4):
    """Write a model whose action is the first number of its first input, plus `offset`."""
    helper, name, shape = onnx.helper, *next(iter(inputs.items()))
    constants = {"weight": np.eye(shape[-1], 1, dtype="f"), "offset": np.float32([offset])}
    graph = helper.make_graph(
        [helper.make_node("MatMul", [name, "weight"], ["goal_"]), helper.make_node("Add", ["goal_", "offset"], ["y"])],
        "base",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [*shape[:-1], 1])],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return str(path)


@pytest.mark.parametrize("bootstraps", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_scores_its_base_first_and_then_improves_on_it(lab, monkeypatch, bootstraps):
    if not bootstraps:
        break_bootstrapping(monkeypatch)
    output = lab.inline(AIM | QUICK | RESIDUAL | {"policy.base": "hardware_tasks:too_high"}).finish().output
    first, *later = lab.evaluations()
    assert (first["env_steps"], first["return"]) == (0, pytest.approx(0.6, abs=1e-6))
    assert all(row["base"] == first["base"] for row in later) and "[the base alone: 0.0%]" in output
    assert "given    the base hardware_tasks:too_high" in output
    assert (np.abs(offsets(mtsac.load_policy(lab.final, trust_imports=True))).max() < 0.2) == bootstraps
    with pytest.raises(InputError, match="needs to import hardware_tasks"):
        mtsac.load_policy(lab.final)


def test_no_action_differs_from_the_bases_by_more_than_the_residual(tmp_path):
    settings = {"policy.base": "hardware_tasks:far_too_high", "policy.residual": 0.2, "train.total_steps": 400}
    policy, learner = train(tmp_path, AIM | QUICK | RESIDUAL | settings)
    ring = learner.replay.rings[0].state()
    changes = ring["steps"][:, 0] - ring["numbers"][:, -1]
    assert (changes[0], np.abs(changes).max()) == (0, pytest.approx(0.2, abs=0.02))
    assert np.abs(changes).max() <= 0.2 + 1e-6
    assert ((offsets(policy) >= 1 - 1e-5) & (offsets(policy) < 1.2)).all()


def test_a_choice_starts_as_the_bases_and_can_be_improved(lab):
    settings = {"tasks": [{"gym": "hardware_tasks:Switchboard-v0"}], "policy.base": "hardware_tasks:wrong_grip"}
    lab.inline(AIM | QUICK | RESIDUAL | settings | {"train.total_steps": 1200, "eval.episodes": 10}).finish()
    assert 0.7 < lab.evaluations()[0]["return"] < 1
    policy = mtsac.load_policy(lab.final, trust_imports=True)
    assert [policy.episode()([side, 0])["grip"] for side in (0, 1)] == [1, 3]


def test_a_base_with_a_memory_is_reset_for_each_episode_and_called_once_for_each_decision(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware_tasks, "counter", counter := hardware_tasks.Counter())
    _, learner = train(tmp_path, AIM | BRIEF | {"policy.base": "hardware_tasks:counter", "eval.episodes": 0})
    assert (counter.resets, counter.calls) == (10, 20)
    assert learner.replay.rings[0].state()["numbers"][:, -1].tolist() == [-0.5, 0] * 10


def test_each_sub_environment_has_its_own_copy_of_such_a_base(tmp_path):
    policy, learner = train(
        tmp_path, AIM | {"tasks": [BATCH], "policy.base": "hardware_tasks:Counter", "train.total_steps": 60}
    )
    _, miss, base = learner.replay.rings[0].state()["numbers"].T
    assert (base == np.where(miss < 0, -0.5, 0)).all()
    first, second = policy.episode(), policy.episode()
    first(seen(2)), second(seen(2))
    with pytest.raises(ValueError, match="another episode has begun"):
        first(seen(2))


@pytest.mark.parametrize("inputs", [{"x": ["batch", 2]}, {"x": [2]}, {"goal": [1, 1], "miss": [1, 1]}], ids=str)
def test_an_onnx_base_stays_with_the_run_when_its_file_is_gone(lab, inputs):
    settings = AIM | BRIEF | {"policy.base": write_onnx(lab.folder / "mine.onnx", inputs)}
    lab.inline(settings).finish()
    assert lab.evaluations()[0]["return"] == pytest.approx(0.6, abs=1e-6)
    write_onnx(lab.folder / "mine.onnx", inputs, offset=-1)
    lab.inline(settings | {"train.total_steps": 40}).finish()
    assert offsets(mtsac.load_policy(lab.final)) == pytest.approx(0.4, abs=0.01)
    assert str(lab.folder).encode() not in lab.final.read_bytes()
    with pytest.raises(InputError, match=r"needs its base, mine.onnx \(SHA-256 .*Copy base.onnx"):
        mtsac.load_policy(shutil.copy(lab.final, lab.folder))


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_a_saved_policy_with_a_history_earns_its_own_score_as_a_base(lab, suffix):
    first = lab.folder / "first"
    lab.inline(AIM | QUICK | {"train.total_steps": 100, "policy.history": 2, "eval.episodes": 4}, run=first).finish()
    if suffix == ".onnx":
        lab.call("mtsac.export", first, "base.onnx").finish()
    settings = {"policy.base": "base.onnx" if suffix == ".onnx" else str(first), "eval.episodes": 4}
    lab.inline(AIM | BRIEF | settings).finish()
    assert lab.evaluations()[0]["return"] == pytest.approx(read_checkpoint(first).evaluation.mean_return, abs=1e-5)


def test_a_given_base_comes_from_the_loop_and_from_whoever_uses_the_policy(lab):
    settings = OWN | {"policy.base": "given", "train.total_steps": 8, "eval.episodes": 1}
    trainer, actions = started(lab, settings), []
    with CollectorClient(lab.run) as client:
        for episode in client.episodes(demonstrations=1):
            with pytest.raises(ValueError, match="pass the base's action"):
                episode.act(SEEN)
            actions.append([episode.act(SEEN, base=[step])[0] for step in range(4)])
            episode.end(SEEN, success=True)
    assert "given    a base policy that the caller ran" in trainer.finish().output
    assert actions[1] == [0, 1, 2, 3]
    assert [episode.base_actions[:, 0].tolist() for episode in mtsac.read_episodes(lab.run)] == [[0, 1, 2, 3]] * len(
        actions
    )
    policy = mtsac.load_policy(lab.final)
    expected = policy.episode()(SEEN, base=[3])
    assert expected == pytest.approx(3, abs=0.01)
    assert policy.batch(["arm"])([SEEN], base=np.array([[3]]))[0] == pytest.approx(expected)
    lab.call("mtsac.export", lab.final, "policy.onnx").finish()
    session = onnxruntime.InferenceSession(lab.folder / "policy.onnx")
    feed = {port.name: np.zeros((1, *port.shape[1:]), "f") for port in session.get_inputs()}
    feed |= {"observation": np.float32([[0.5, 1, 3]]), "task": np.array([0]), "base": np.float32([[3]])}
    assert session.run(["action"], feed)[0][0] == pytest.approx(expected)


def test_a_loop_runs_a_named_base_itself_and_the_trainer_asks_it_about_demonstrations(lab, monkeypatch):
    monkeypatch.setattr(hardware_tasks, "counter", counter := hardware_tasks.Counter())
    trainer = started(lab, OWN | {"policy.base": "hardware_tasks:counter", "train.total_steps": 4, "eval.episodes": 0})
    with CollectorClient(lab.run) as client:
        for episode in client.episodes(demonstrations=1):
            actions = [episode.act(SEEN)[0] for _ in range(4)]
            episode.end(SEEN, success=True)
    trainer.finish()
    assert (counter.resets, counter.calls, actions) == (1, 4, pytest.approx([1, 2, 3, 4], abs=0.01))


@pytest.mark.parametrize("kind", ["callable", "onnx"])
def test_a_callable_or_an_onnx_file_can_be_the_teacher(tmp_path, kind):
    teacher = write_onnx(tmp_path / "t.onnx", {"x": ["batch", 2]}) if kind == "onnx" else "hardware_tasks:too_high"
    settings = {"tasks": AIM["tasks"], "train.teacher": teacher, "sac.actor_learning_rate": 1e-2, "eval.episodes": 0}
    settings |= {"train.total_steps": 400, "train.updates_per_step": 0.6, "train.compile": False}
    result = mtsac.run(mtsac.load_config(settings), tmp_path / "run", inline=True)
    (tmp_path / "t.onnx").unlink(missing_ok=True)
    assert offsets(mtsac.load_policy(result.final_file)) == pytest.approx(0.4, abs=0.05)


def test_a_base_that_does_not_fit_is_refused_with_the_cause(lab):
    other = write_toy_checkpoint(lab.folder / "other.safetensors", toy_config())
    for base, status, message in [
        ("given", 2, "only your own loop"),
        ("missing.onnx", 2, "is no file"),
        ("hardware_tasks:nothing", 2, "cannot use the controller"),
        (str(other), 2, "it has no task 'a'"),
        (write_onnx(lab.folder / "wide.onnx", {"x": ["batch", 5]}), 2, "has no single key like it"),
        ("hardware_tasks:wrong_shape", 1, "has returned no action of the task: the action has shape (3,)"),
    ]:
        assert message in lab.inline(AIM | {"policy.base": base}).finish(status).output
