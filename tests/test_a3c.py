"""A3C: its loss, how the learner applies pushed gradients, and the workers and clients that push them."""

import copy
from contextlib import closing

import numpy as np
import pytest
import torch

import mtsac
from collectors.client import GradientClient
from collectors.gradient_worker import GradientWorker
from helpers import assert_earns_its_score, fresh_snapshot, learner_of, toy, toy_config, train
from mtsac.acting.model import Model
from mtsac.acting.policy import Policy
from mtsac.agents.a3c.loss import advantages, loss, take_gradient, trained
from mtsac.envs.pool import EnvPool
from mtsac.errors import BadMessage
from mtsac.records.experience import Gradients, StepCount, Trajectory
from mtsac.records.scores import Start
from mtsac.settings.schema import A3cSettings
from mtsac.store.checkpoint import read_checkpoint
from mtsac.wire.client import Client
from mtsac.wire.messages import Act, Poll
from simulation import simulate

A3C = {"algorithm": "a3c"}
OUTSIDE = A3C | {"workers.collectors": 0, "workers.evaluators": 0, "train.total_steps": 10**9}


@pytest.mark.parametrize(
    ("terminated", "gae_lambda", "expected"),
    [
        (False, 1.0, [1 + 0.5 * 2 + 0.25 * 8 - 2, 2 + 0.5 * 8 - 4]),  # n-step returns, less the values
        (True, 1.0, [1 + 0.5 * 2 - 2, 2 - 4]),
        (False, 0.0, [1 + 0.5 * 4 - 2, 2]),
        (True, 0.5, [1 + 0.25 * -2, -2]),
    ],
)
def test_the_advantages_match_values_worked_out_by_hand(terminated, gae_lambda, expected):
    assert advantages(np.array([1.0, 2]), np.array([2.0, 4, 8]), terminated, 0.5, gae_lambda).tolist() == expected


def test_the_loss_and_its_gradient_match_values_worked_out_by_hand():
    """With all weights at zero, three actions are equally likely and the value is its head's bias."""
    model = Model(fresh_snapshot(toy_config(A3C | {"tasks": [toy("a", "Pick")]})).spec)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.value.head.task_bias.data.fill_(2)
    segment = Trajectory(0, np.ones((2, 2), "f"), np.eye(1, 3, dtype="f"), np.array([4], "f"), terminated=False)
    value = loss(model, segment, A3cSettings(discount=0.5, entropy_weight=0.1, value_weight=0.25))
    value.backward()
    advantage = 4 + 0.5 * 2 - 2
    assert value.item() == pytest.approx(np.log(3) * advantage - 0.1 * np.log(3) + 0.25 * advantage**2)
    assert model.actor.head.task_bias.grad[0].tolist() == pytest.approx([-2, 1, 1], abs=1e-6)
    assert model.value.head.task_bias.grad.item() == pytest.approx(-2 * 0.25 * advantage)  # none through the bootstrap


def push(learner, value, lag=0):
    size = sum(parameter.numel() for parameter in trained(learner._model))
    gradient = value if isinstance(value, np.ndarray) else np.full(size, value, "f")
    learner.take(Gradients(version=0, ticket=0, step_counts=(), gradient=gradient), lag)


@pytest.mark.parametrize(("combine", "gradient"), [("sum", 4e-4), ("mean", 2e-4)])
def test_two_pushes_make_one_rmsprop_step_by_hand_and_rejected_ones_make_none(combine, gradient):
    settings = {"a3c.optimizer": "rmsprop", "a3c.learning_rate": 0.1, "a3c.max_staleness": 3}
    learner = learner_of(A3C | settings | {"a3c.pushes_per_step": 2, "a3c.combine": combine})
    before = copy.deepcopy(learner.tensors())
    push(learner, 1e-4, lag=3)
    push(learner, 5.0, lag=4)
    for bad in (np.nan, np.zeros(3, "f")):
        with pytest.raises(BadMessage):
            push(learner, bad)
    assert learner.updates == 0
    push(learner, 3e-4)

    step = 0.1 * gradient / (np.sqrt(0.01 * gradient**2) + 1e-5)
    for name in ("actor.task_input", "value.head.task_bias"):
        np.testing.assert_allclose(before[name] - learner.tensors()[name], step, rtol=1e-4)
    assert learner.metrics()["pushes"] == {"applied": 2, "too_stale": 1, "wrong_shape": 1, "not_finite": 1}


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_one_worker_in_lock_step_equals_a_plain_loop(lab, optimizer):
    settings = {"tasks": [toy("a")], "train.total_steps": 300, "train.final_learning_rate": 0.0, "seed": 4}
    settings |= A3C | {"train.deterministic": True, "a3c.optimizer": optimizer, "a3c.rollout_steps": 4}
    lab.inline(settings | {"a3c.max_grad_norm": 0.5}).finish()

    config = toy_config(settings)
    policy = Policy(fresh_snapshot(config, seed=4))
    model, pool, steps, ticket, env = policy.model, EnvPool(config), 0, 0, None
    plain = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}[optimizer](model.parameters(), eps=1e-5)
    while steps < 300:
        ticket += 1
        rng = np.random.default_rng(int(np.random.SeedSequence([4, ticket]).generate_state(1)[0]))
        if steps % 10 == 0:
            seen = (env := pool.take(0)).reset(Start(4, pool.suite_of[0].training_goal(rng)))
        features, actions, rewards = [seen], [], []
        for _ in range(min(4, 10 - steps % 10)):
            actions.append(policy.decide(seen[None], [0], rng)[0])
            seen, reward, *_ = env.step(policy.to_env(0, actions[-1]))
            features.append(seen)
            rewards.append(reward)
        plain.zero_grad()
        segment = Trajectory(0, *(np.array(rows, "f") for rows in (features, actions, rewards)), False)
        loss(model, segment, config.a3c).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        plain.param_groups[0]["lr"] = 7e-4 * (1 - steps / 300)
        plain.step()
        steps += len(actions)

    for name, array in read_checkpoint(lab.final).snapshot.tensors.items():
        np.testing.assert_allclose(array, model.tensors()[name], atol=1e-5)
    assert lab.latest("learning_rate") == 0


def test_a_worker_acts_and_differentiates_on_the_version_that_it_names(lab):
    """While another worker moves the weights, a slow worker's gradient is still that of the version it was given."""
    settings = A3C | {
        "tasks": [toy("a")],
        "workers.collectors": 2,
        "a3c.learning_rate": 0.01,
        "train.total_steps": 10**9,
    }
    pushes = []

    def script(world):
        world.work_seconds["gradients-0"] = 0.1
        for _ in range(4):
            yield lambda: isinstance(world.work_of("gradients-0"), Act)
            work, snapshot = (answer := world.answers["gradients-0"]).work, answer.snapshot
            yield world.after(0.08)
            world.run_worker("gradients-0")
            pushes.append((work, snapshot, world.requests[-1].body))
        world.stop()

    simulate(lab, settings, script)
    assert any(row["policy_lag_updates"] for row in lab.metrics())
    config = toy_config(settings)
    worker = GradientWorker(config, EnvPool(config), lambda: None)
    for work, snapshot, pushed in pushes:
        assert pushed.version == snapshot.version
        np.testing.assert_array_equal(worker(work, Policy(snapshot)).gradient, pushed.gradient)


def test_over_the_wire_each_push_is_applied_once_or_counted_as_rejected(lab):
    trainer = lab.train(OUTSIDE | {"a3c.max_staleness": 1})
    with closing(Client(lab.run, "gradients")) as client:
        assert client.join()
        assert isinstance(client.ask(Poll()), Act)
        assert client.snapshot.version == 0
        good = take_gradient(Policy(client.snapshot).model) + 1
        for gradient in (good, good[1:], good * np.inf, good, good):  # the last is two steps behind
            client.ask(Gradients(version=0, ticket=1, step_counts=(StepCount(0, 1),), gradient=gradient))
            client._transmit(client._frames)  # send it again, as after a lost reply
        client.ask(Poll())
    trainer.wait_until(lambda: lab.latest("env_steps") == 3)
    assert lab.latest("pushes") == {"applied": 2, "too_stale": 1, "wrong_shape": 1, "not_finite": 1}
    assert lab.latest("updates") == 2


def test_the_client_syncs_after_each_push_or_by_hand(lab):
    trainer = lab.train(OUTSIDE | {"train.total_steps": 25, "workers.evaluators": 1, "eval.score_all": True})
    with GradientClient(lab.run, sync="manual") as manual, GradientClient(lab.run) as synced:
        assert manual.pull() == synced.pull() == 0
        digest = manual.policy.digest
        for client in (manual, synced):
            client.policy.model(torch.ones(1, 2), torch.tensor([0])).sum().backward()
            client.push(steps=10)
        assert (manual.policy.version, manual.policy.digest, synced.policy.version) == (0, digest, 2)
        assert manual.pull() == 2
        assert manual.policy.digest == synced.policy.digest != digest

        act = manual.policy.episode("left")
        manual.close()
        assert act(np.ones(2)).shape == (1,)  # with no connection
        synced.push(steps=10)
        assert synced.pull() is None
    trainer.finish()


@pytest.mark.parametrize(
    ("kind", "goals", "observations"),
    [
        ("Pick", (1, 3), {"shape": [4, 4, 3], "dtype": "uint8"}),
        ("Target", (-0.6, 0.6), {"shape": [], "dtype": "float64"}),
    ],
)
def test_discrete_and_box_tasks_with_any_observations_are_learned(tmp_path, kind, goals, observations):
    tasks = [toy(str(goal), kind, goal=goal, **observations) for goal in goals]
    settings = {"tasks": tasks, "train.total_steps": 2500, "a3c.discount": 0.0, "a3c.learning_rate": 5e-3}
    policy = train(tmp_path, A3C | settings | {"train.final_learning_rate": 0.0})[0]
    observation = np.ones(observations["shape"], observations["dtype"])
    for goal in goals:
        assert policy.episode(str(goal))(observation) == pytest.approx(goal, abs=0.25)


def test_a_discrete_run_from_python_saves_a_policy_that_earns_its_score(tmp_path):
    tasks = [toy(str(goal), "Pick", goal=goal, shape=[3, 3], dtype="uint8", flag="is_success") for goal in (1, 3)]
    result = mtsac.run(
        toy_config(A3C | {"tasks": tasks, "a3c.discount": 0.0, "a3c.learning_rate": 5e-3}), tmp_path, inline=True
    )
    assert result.best.success == 1
    assert_earns_its_score(result.best_file)
    assert type(mtsac.load_policy(result.best_file).episode("3")(np.ones((3, 3), np.uint8))) is int
