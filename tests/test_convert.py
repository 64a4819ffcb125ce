"""`mtsac convert`, which turns a Soft-Module config into an mtsac config."""

import json

import pytest

import mtsac
from mtsac.config import soft_module
from mtsac.config.document import parse_document

SHARED = {
    "env_name": "mt50",
    "env": {"reward_scale": 2, "obs_norm": False},
    "meta_env": {"obs_type": "with_goal", "random_init": True},
    "replay_buffer": {"size": 5e5},
    "general_setting": {
        "discount": 0.9,
        "pretrain_epochs": 2,
        "num_epochs": 30,
        "epoch_frames": 100,
        "max_episode_frames": 150,
        "batch_size": 50,
        "min_pool": 7,
        "tau": 0.01,
        "opt_times": 250,
        "eval_episodes": 4,
    },
    "sac": {"plr": 1e-4, "qlr": 2e-4, "automatic_entropy_tuning": True, "temp_reweight": True, "novelty": 1},
}
MODULAR = {"hidden_shapes": [32, 32], "num_layers": 3, "num_modules": 4, "module_hidden": 16}
MODULAR |= {"num_gating_layers": 2, "gating_hidden": 8, "add_bn": False}
PLAIN = {"hidden_shapes": [32, 32], "append_hidden_shapes": [16]}


def convert(theirs, heads=None):
    return soft_module.convert(parse_document(json.dumps(theirs, indent=1).encode(), "theirs.json"), heads)


def test_the_command_writes_a_config_and_accounts_for_every_key(lab):
    theirs = SHARED | {"net": MODULAR}
    (lab.folder / "theirs.json").write_text(json.dumps(theirs).replace("500000.0", "5e5"))
    output = lab.call("mtsac.convert", "theirs.json", "ours.yaml").finish().output

    config = mtsac.load_config(lab.folder / "ours.yaml")
    train, sac, network = config.train, config.sac, config.network
    assert (len(config.tasks), config.metaworld.goals, config.policy.action_repeat) == (50, "varied", 1)
    assert (train.total_steps, train.warmup_steps, train.updates_per_step) == (160_000, 10_000, 0.05)
    assert (sac.replay_size, sac.actor_learning_rate, sac.critic_learning_rate) == (10_000, 1e-4, 2e-4)
    assert (sac.reward_scale, sac.temperature_weights, train.episode_steps) == (2, True, 150)
    assert network.family == "soft_modules"
    assert network.kwargs.items() >= {"module_layers": 3, "modules": 4}.items()
    assert network.kwargs["router_hidden"] == [8, 8]
    assert network.hidden == network.critic_hidden == (32, 32)
    verdicts = {line.split()[1]: line.split()[0] for line in output.split("\n\n")[0].splitlines()}
    assert verdicts.keys() == dict(soft_module.dotted_keys(theirs)).keys()
    assert [verdicts[key] for key in ("sac.qlr", "replay_buffer.size", "sac.novelty")] == ["kept", "changed", "dropped"]
    assert "exists" in lab.call("mtsac.convert", "theirs.json", "ours.yaml").finish(2).output


@pytest.mark.parametrize(("heads", "family"), [("one", "mlp"), ("many", "multihead")])
def test_a_plain_network_has_the_heads_that_the_user_names(heads, family):
    config = mtsac.load_config(convert(SHARED | {"net": PLAIN, "meta_env": {}}, heads)[0])
    assert (config.network.family, config.network.hidden, config.metaworld.goals) == (family, (32, 32, 16), "fixed")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"net": PLAIN}, "pass --heads"),
        ({"env_name": "ml10"}, "theirs.json:2: 'env_name' must be mt10 or mt50"),
        ({"replay_buffer": {"size": "many"}}, "cannot convert 'replay_buffer.size'"),
        ({"general_setting": {"num_epochs": 5}}, "needs 'general_setting.epoch_frames'"),
    ],
)
def test_a_key_that_cannot_be_converted_is_named_in_the_error(changes, words):
    with pytest.raises(mtsac.InputError, match=words):
        convert(SHARED | {"net": MODULAR} | changes)
