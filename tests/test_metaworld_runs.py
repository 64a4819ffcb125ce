"""Whole runs on real Meta-World."""

import metaworld
import pytest

import mtsac
from mtsac.store.checkpoint import read_checkpoint

# For each shipped reference config: its number of tasks, its network family, its goals, and its episode length.
REFERENCES = {
    "mt10_mtsac": (10, "mlp", "varied", 500),
    "mt10_mtmhsac": (10, "multihead", "varied", 500),
    "mt10_fixed_shallow": (10, "soft_modules", "fixed", 200),
    "mt10_shallow": (10, "soft_modules", "varied", 200),
    "mt10_deep": (10, "soft_modules", "varied", 200),
    "mt50_deep": (50, "soft_modules", "varied", 200),
}


def test_a_run_ends_with_scores_that_a_users_own_loop_on_stock_meta_world_repeats(lab):
    settings = ["tasks=[drawer-close-v3]", "train.total_steps=6000", "eval.final_scores=true", "seed=2"]
    options = [word for setting in settings for word in ("--set", setting)]
    trainer = lab.call("mtsac.train", "--inline", "--config", "smoke.yaml", "--run-dir", lab.run, *options).finish()
    checkpoint, policy = read_checkpoint(lab.best), mtsac.load_policy(lab.best)
    episodes = {name: score.tasks["drawer-close-v3"].episodes for name, score in checkpoint.scores.items()}
    tiebreak = {"tiebreak": 9} if "tiebreak" in episodes else {}  # whether two versions tie is up to chance
    assert episodes == {"selected": 3, "official": 50, "unseen": 50} | tiebreak
    assert trainer.output.count("95% interval") == len(episodes)
    assert {row["tasks"]["drawer-close-v3"]["episodes"] for row in lab.evaluations()} == {3}

    benchmark, totals = metaworld.MT1("drawer-close-v3", seed=2), []
    env = benchmark.train_classes["drawer-close-v3"]()
    for goal in benchmark.train_tasks[:3]:
        env.set_task(goal)
        act, observation, rewards, info = policy.episode("drawer-close-v3"), env.reset()[0], [], {}
        while len(rewards) < 500 and not info.get("success"):
            observation, reward, _, _, info = env.step(act(observation))
            rewards.append(reward)
        totals.append((info["success"], sum(rewards)))
    success, mean_return = (sum(column) / 3 for column in zip(*totals, strict=True))
    assert (success, mean_return) == pytest.approx((checkpoint.evaluation.success, checkpoint.evaluation.mean_return))
    assert success > 0


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_config_trains_scores_and_saves(tmp_path, name):
    """The run has the config's own networks, on two of its tasks, and makes one update."""
    full = mtsac.load_config(name)
    assert (len(full.tasks), full.network.family, full.metaworld.goals, full.train.episode_steps) == REFERENCES[name]
    assert (full.policy.action_repeat, full.policy.features, full.policy.normalize) == (1, "raw", False)
    assert full.sac.batch_size == 128 * len(full.tasks)

    steps = 2 * full.train.episode_steps
    short = {"train.total_steps": steps, "train.warmup_steps": steps - 50, "train.updates_per_step": 0.02}
    short |= {"sac.batch_size": 64, "sac.replay_size": 2000, "train.compile": False}
    short |= {"tasks": full.task_names[:2], "workers": {"chunk_episodes": 2, "collectors": 1, "evaluators": 1}}
    short |= {"eval": {"episodes": 1, "max_steps": 20, "final_scores": False}, "log.tensorboard": False}
    result = mtsac.run(mtsac.load_config(name, short), tmp_path, inline=True)
    assert result.best.tasks.keys() == set(full.task_names[:2])
    assert mtsac.load_policy(result.best_file).digest == result.best.digest
    assert '"updates": 1,' in (tmp_path / "metrics.jsonl").read_text()
