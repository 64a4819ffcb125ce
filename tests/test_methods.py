"""The built-in multi-task methods. Each method's defining property is checked against values worked out by hand."""

import itertools
import json
import math

import numpy as np
import pytest
import torch

import mtsac
import own_parts
from helpers import assert_earns_its_score, learner_of, one_round, toy, train
from mtsac.agents.gradient_rules import FAMO, CAGrad, PCGrad
from mtsac.networks.care import CARE
from mtsac.networks.film import Modulated
from mtsac.networks.moore import MOORE, orthonormal
from mtsac.networks.paco import Composed, PaCo
from mtsac.networks.separate import Separate
from mtsac.store.checkpoint import read_checkpoint

FAMILIES = ["paco", "moore", "care", "film", "separate"]


def combined(rule, gradients, **kwargs):
    gradients = torch.tensor(gradients, dtype=torch.float32)
    return rule.create(kwargs, tasks=len(gradients)).combine(gradients, None).tolist()


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_pcgrad_takes_out_what_conflicts_and_nothing_else(scale):
    # (1, 0) + ½ (-1, 1) = (½, ½), and (-1, 1) + (1, 0) = (0, 1).
    assert combined(PCGrad, scale * np.array([[1, 0], [-1, 1]])) == pytest.approx([scale / 4, 3 * scale / 4])
    assert combined(PCGrad, [[1, 0], [1, 1], [0, 0]]) == pytest.approx([2 / 3, 1 / 3])
    assert combined(PCGrad, [[3, 4]]) == [3, 4]


def test_pcgrad_projects_in_a_random_order_against_the_unchanged_gradients():
    def by_the_paper(gradients, orders):
        for own, order in zip(gradients, orders, strict=True):
            for other in gradients[list(order)]:
                own = own - min(own @ other, 0) / (other @ other) * other
            yield own

    gradients = np.array([[1.0, 0], [-1, 1], [-1, -2]])
    orders = [(a, b, c) for a in ((1, 2), (2, 1)) for b in ((0, 2), (2, 0)) for c in ((0, 1), (1, 0))]
    possible = {tuple(np.mean(list(by_the_paper(gradients, order)), 0).round(3)) for order in orders}
    torch.manual_seed(0)
    assert {tuple(np.round(combined(PCGrad, gradients), 3)) for _ in range(200)} == possible


@pytest.mark.parametrize("scale", [1, 1e-5])
def test_cagrad_leans_towards_the_worst_off_task(scale):
    # The mean is (2, ½). The second task gains least from it, so the step adds c |mean| along (0, 1).
    expected = np.array([2, 0.5 + 0.2 * math.hypot(2, 0.5)]) / 1.04
    assert combined(CAGrad, scale * np.array([[4, 0], [0, 1]]), c=0.2) == pytest.approx(scale * expected, rel=0.02)
    # Neither of two equally long gradients is worse off: (½, ½) (1 + c) / (1 + c²).
    assert combined(CAGrad, [[1, 0], [0, 1]], c=0.5) == pytest.approx([0.6, 0.6])
    assert combined(CAGrad, [[4, 0], [0, 1]], c=0) == [2, 0.5]
    assert combined(CAGrad, [[0, 0], [0, 0]]) == [0, 0]


def test_famo_weighs_log_losses_and_moves_weight_to_the_task_that_gained_least():
    rule = FAMO.create({}, tasks=2)
    assert rule.weigh(torch.tensor([1.0, 3])).tolist() == pytest.approx([1.5, 0.5])
    rule.review(torch.tensor([1.0, 3]), torch.tensor([0.5, 3]))
    assert rule.logits.tolist() == pytest.approx([-0.025, 0.025], rel=1e-4)  # Adam's first step is its rate
    assert rule.weigh(torch.ones(2)).tolist() == pytest.approx([1 - math.tanh(0.025), 1 + math.tanh(0.025)])
    assert rule.weigh(torch.tensor([0.0, 3])).tolist() == [0, 2]


def test_a_review_sees_the_same_batch_before_and_after_the_step_and_famo_serves_the_critics_alone(lab, monkeypatch):
    seen = []
    monkeypatch.setattr(FAMO, "review", lambda rule, *losses: seen.append(losses))
    assembly = learner_of({"sac.gradient_rule": "famo", "train.compile": False}).assembly
    assert (type(assembly.networks["actor"].rule), len(seen)) == (mtsac.GradientRule, 2)
    assert all(((after < before) & (after > 0.98 * before)).all() for before, after in seen)
    settings = {"sac.gradient_rule": "famo", "sac.gradient_rule_for": "actor"}
    assert "needs positive losses" in lab.inline(settings).finish(2).output


def test_a_paco_layer_is_the_layer_of_the_mixed_weights_and_all_tasks_start_alike():
    layer = Composed(2, 1, sets=2)
    layer.load_state_dict({"sets.weight": torch.tensor([[1.0, 2], [3, -4]]), "sets.bias": torch.tensor([1.0, 5])})
    # 2 (1, 2; 1) + ½ (3, -4; 5) = (3½, 2; 4½)
    assert layer(torch.tensor([[2.0, 1]]), torch.tensor([[2, 0.5]])).item() == 13.5
    first, second = PaCo(2, 3, 2, [8], True)(torch.ones(2, 2), torch.tensor([0, 1]))
    torch.testing.assert_close(first, second)


def test_paco_shares_its_vectors_and_leaves_out_and_resets_a_task_whose_loss_explodes():
    tasks = [toy(name) for name in "abc"]
    learner = learner_of({"tasks": tasks, "network.family": "paco", "sac.critics": 1})

    def round_with_huge_reward(reward):
        def change(inputs):
            inputs["steps"][2, :, 1] = reward
            inputs["actor.rate"].fill_(1e-9)

        return one_round(learner, change)

    state, report = round_with_huge_reward(1e3)
    other_state, _ = round_with_huge_reward(1e4)
    for name in ("actor.weights", "critics.weights"):  # the third task was left out, so its reward changes nothing
        assert torch.equal(state[name], other_state[name])
    assert report.logged["tasks_reset"] == 1
    before, after = (
        learner.assembly.actor.named(source["actor.weights"])["task_mix"] for source in (learner.engine.state, state)
    )
    shares = torch.linalg.lstsq(after[:2].T, after[2]).solution
    torch.testing.assert_close(shares @ after[:2], after[2])
    assert shares.min() > 0 and shares.sum() == pytest.approx(1)
    for critic in state["critics.weights"]:
        torch.testing.assert_close(learner.assembly.critic.named(critic)["task_mix"], before, atol=3e-4, rtol=0)
    assert (after[:2] - before[:2]).abs().max() > 1e-4  # the critic's step has moved the actor's mixes


def test_moores_experts_are_orthonormal_and_see_no_task():
    vectors = torch.tensor([[3.0, 4, 0], [0, 5, 0], [1, 1, 2]])[:, None]
    torch.testing.assert_close(orthonormal(vectors)[:, 0], torch.tensor([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]]))
    network = MOORE(2, 3, 2, [3], False, experts=3).requires_grad_(False)
    network.experts.forward = lambda features: vectors
    network.task_mix[1], network.head.task_weight[1], network.head.task_bias[1] = (
        torch.tensor([1, 2, 0]),
        torch.eye(3),
        0,
    )
    torch.testing.assert_close(network(None, torch.tensor([1]))[0], (3**0.5 * torch.tensor([-1.0, 2, 0])).tanh())


def test_cares_context_attends_over_the_encoders_by_its_product_with_them():
    network, seen = CARE(2, 1, 1, [4], False, encoders=2, width=2), []
    network.context.forward = lambda vectors: torch.tensor([[math.log(3), 0]])
    network.encoders.forward = lambda features: torch.tensor([[[1.0, 8]], [[0, 4]]])
    network.trunk.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    network(torch.zeros(1, 2), torch.tensor([0]))
    assert seen[0][0].tolist() == pytest.approx([0.75, 7, math.log(3), 0])  # by ¾ and ¼


@pytest.mark.parametrize("name", ["vectors.json", "vectors.npy"])
def test_cares_contexts_from_a_file_keep_their_angles_and_the_checkpoint_needs_no_file(lab, name):
    vectors = {"right": [0.0] * 98 + [3, 4], "left": [0.0] * 99 + [5], "unused": [1]}
    (lab.folder / "vectors.json").write_text(json.dumps(vectors), "utf-8-sig")
    np.save(lab.folder / "vectors.npy", [vectors["left"], vectors["right"]])
    settings = {"network.family": "care", "network.kwargs": {"contexts": name}, "train.total_steps": 300}
    lab.inline(settings).finish()
    (lab.folder / name).unlink()
    kept = read_checkpoint(lab.final).snapshot.tensors["actor.task_vector"]
    np.testing.assert_allclose(kept @ kept.T, [[50, 40], [40, 50]], rtol=1e-5)
    assert_earns_its_score(lab.final)
    assert f"cannot read the contexts in {name}" in lab.inline(settings, run=lab.folder / "again").finish(2).output


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"left": [1]}', "no vector for task 'right'"), ("[[1], [1, 2]]", "cannot read"), ("[[1]]", "2 finite vectors")],
)
def test_bad_contexts_are_refused(lab, text, words):
    (lab.folder / "v").write_text(text)
    assert words in lab.inline({"network.family": "care", "network.kwargs": {"contexts": "v"}}).finish(2).output


@pytest.mark.parametrize(("family", "encoder"), [("care", "encoders"), ("film", "encoder.0")])
def test_a_critic_encodes_the_state_alone_and_joins_the_action_afterwards(family, encoder):
    critic, seen = learner_of({"network.family": family}).assembly.critic.module, []
    for module in (critic.get_submodule(encoder), critic.trunk):
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    critic(torch.tensor([[1.0, 2, 3]]), torch.tensor([0]))
    assert (seen[0], len(seen[1]), seen[1][-1]) == ([1, 2], 101, 3)


def test_cagrad_has_its_authors_settings_for_fifty_tasks():
    assert [(rule.c, rule.rate) for rule in (CAGrad.create({}, tasks=n) for n in (10, 50))] == [(0.9, 25), (0.5, 50)]


def test_film_scales_and_shifts_each_unit_by_the_task():
    layer = Modulated(1, 2, tasks=2, layer_norm=False).requires_grad_(False)
    layer.dense.weight[:], layer.dense.bias[:] = torch.tensor([[1], [-1]]), 1
    layer.task_scale[:], layer.task_shift[:] = torch.tensor([[2, 3], [-1, 5]]), torch.tensor([[0, 1], [1, 2]])
    assert layer(torch.tensor([[2.0], [2]]), torch.tensor([0, 1])).tolist() == [[6, 1], [-2, 2]]


def test_a_separate_networks_row_reaches_its_own_tasks_weights_alone():
    network = Separate(2, 1, tasks=3, hidden=[8], layer_norm=False)
    network(torch.randn(4, 2), torch.tensor([2, 0, 2, 0])).sum().backward()
    for weights in network.parameters():
        assert weights.grad.flatten(1).any(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("family", "rule"), [("separate", "mean"), ("own_parts:Shrunk", "own_parts:FirstOnly")])
def test_separate_critics_learn_the_same_from_rows_by_task_as_from_rows_in_any_order(family, rule):
    settings = {"tasks": [toy(name) for name in "abc"], "network.critic_family": family, "sac.gradient_rule": rule}
    learner, shapes = learner_of(settings), []
    learner.assembly.critic.module.register_forward_pre_hook(lambda _, arguments: shapes.append(arguments[0].ndim))
    by_task, _ = one_round(learner)
    assert set(shapes) == {3}
    learner.assembly.critic.takes_rows_by_task = False
    in_any_order, _ = one_round(learner)
    assert shapes[-1] == 2
    for name in ("critics.optimizer.mean", "actor.optimizer.mean"):
        torch.testing.assert_close(by_task[name], in_any_order[name], atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize("name", ["pcgrad", "cagrad", "famo"])
def test_in_an_update_a_rule_steps_the_critics_as_its_paper_says_and_not_along_the_mean(name):
    def opposed(inputs):
        inputs["steps"][:, :, 1] = torch.tensor([[3.0], [-1.0]])

    settings = {"network.family": "mlp", "sac.actor_every": 1}
    one_round(learner_of(settings | {"sac.gradient_rule": "own_parts:Spy"}), opposed)
    (first, second), losses = own_parts.Spy.seen[-2]
    stepped = 10 * one_round(learner_of(settings | {"sac.gradient_rule": name}), opposed)[0]["critics.optimizer.mean"]
    stepped, mean = stepped.flatten(), (first + second) / 2
    assert second @ mean < 0 < second @ stepped or name == "famo"  # the mean harms the second task
    if name == "pcgrad":
        projected = (a - (a @ b) / (b @ b) * b for a, b in ((first, second), (second, first)))
        torch.testing.assert_close(stepped, sum(projected) / 2, atol=1e-5, rtol=1e-3)
    if name == "famo":
        shares = losses.flip(0) / losses.sum()
        torch.testing.assert_close(stepped, shares[0] * first + shares[1] * second, atol=1e-5, rtol=1e-3)
    assert (stepped - mean).norm() > 0.3 * mean.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_learns_two_tasks_that_need_opposite_actions(tmp_path, family):
    settings = {"sac.discount": 0.0, "sac.initial_temperature": 0.02, "sac.batch_size": 64}
    settings |= {"train.warmup_steps": 300, "train.total_steps": 420, "train.updates_per_step": 1.25}
    settings |= {"sac.actor_learning_rate": 3e-3, "sac.critic_learning_rate": 1e-2, "train.final_learning_rate": 0.1}
    if family in ("care", "film"):  # these are deeper, and learn more slowly
        settings |= {"sac.actor_learning_rate": 5e-3, "train.total_steps": 520}
    policy = train(tmp_path, settings | {"network.family": family})[0]
    assert [policy.episode(task)(np.ones(2))[0] for task in policy.tasks] == pytest.approx([-0.5, 0.5], abs=0.25)


@pytest.mark.parametrize(
    ("family", "objective"),
    [
        *itertools.product(["multihead", "soft_modules", *FAMILIES], ["sac", "own_parts:Doubled"]),
        ("multihead", "own_parts:WholeRound"),
    ],
)
def test_one_backward_pass_gives_the_gradients_of_a_separate_pass_for_each_task(family, objective):
    settings = {"network.family": family, "sac.gradient_rule": "own_parts:Spy", "sac.objective": objective}
    one_round(
        learner := learner_of(settings | ({"network.kwargs.module_width": 8} if family == "soft_modules" else {}))
    )
    from_one_pass = list(own_parts.Spy.seen)[-3:]
    learner.assembly.actor.vectorisable = learner.assembly.critic.vectorisable = False
    one_round(learner)
    torch.testing.assert_close(from_one_pass, list(own_parts.Spy.seen)[-3:], atol=1e-6, rtol=1e-3)


def test_a_rule_gets_each_tasks_plain_mean_whatever_its_share_and_zero_for_a_task_without_rows():
    settings = {"tasks": [toy(name) for name in "abc"], "sac.gradient_rule": "own_parts:Spy"}

    def unevenly(inputs):
        inputs["numbers"][2], inputs["sizes"][2] = math.nan, 0
        inputs["cumulative_shares"][:] = torch.tensor([2 / 3, 1, 1])

    one_round(learner := learner_of(settings))
    one_round(learner, unevenly)
    even, uneven = own_parts.Spy.seen[-6][0], own_parts.Spy.seen[-3][0]
    torch.testing.assert_close(uneven, even * torch.tensor([[1], [1], [0]]))
