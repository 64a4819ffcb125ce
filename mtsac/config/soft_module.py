"""Converts a JSON config of Soft-Module, the code of Soft Modularization's authors, into mtsac's settings."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from mtsac.config.document import Document
from mtsac.envs.metaworld.names import BENCHMARKS, HORIZON
from mtsac.errors import InputError

Heads = Literal["one", "many"]

# Soft-Module always trains this way, and mtsac's recipe for Meta-World does not.
_PLAIN_SAC = {
    "policy.action_repeat": 1,
    "policy.features": "raw",
    "policy.normalize": False,
    "network.layer_norm": False,
    "metaworld.goals": "fixed",
    "train.balance": "even",
    "train.guided_share": 0.0,
    "train.pushed_share": 0.0,
    "sac.success_weight": 1.0,
    "train.final_learning_rate": 1.0,
    "sac.n_step": 1,
    "sac.actor_every": 1,
    "sac.twin_value": "min",
    "sac.critic_loss": "mse",
    "sac.normalize_rewards": False,
    "sac.initial_temperature": 1.0,
    "sac.target_entropy": -1.0,
    "sac.entropy_decline": 0.0,
    "sac.max_grad_norm": 1.0,
}
_RENAMED = {
    "env.reward_scale": "sac.reward_scale",
    "net.num_layers": "network.kwargs.module_layers",
    "net.num_modules": "network.kwargs.modules",
    "net.module_hidden": "network.kwargs.module_width",
    "general_setting.discount": "sac.discount",
    "general_setting.batch_size": "sac.batch_size",
    "general_setting.tau": "sac.tau",
    "general_setting.eval_episodes": "eval.episodes",
    "sac.qlr": "sac.critic_learning_rate",
    "sac.temp_reweight": "sac.temperature_weights",
}
_MODULE_KEYS = "net.num_layers", "net.module_hidden", "net.num_gating_layers", "net.gating_hidden"
_DROPPED = {
    "meta_env.obs_type": "networks always get the goal and the task",
    "net.em_hidden_shapes": "the task's encoder is one layer, as wide as the observation's",
    "net.add_bn": "there is no batch normalisation; see network.layer_norm",
    "net.pre_softmax": "the router always sees earlier mixes after their softmax",
    "general_setting.min_pool": "updates start when the warm-up ends",
    "general_setting.target_hard_update_period": "targets always move softly",
    "general_setting.use_soft_update": "targets always move softly, by sac.tau",
    "sac.reparameterization": "the actor's gradient is always reparameterised",
    "sac.policy_std_reg_weight": "the actor's outputs have no penalty",
    "sac.policy_mean_reg_weight": "the actor's outputs have no penalty",
}


class KeyConversion(NamedTuple):
    """What became of one of Soft-Module's keys."""

    key: str
    verdict: Literal["kept", "changed", "dropped"]
    settings: dict[str, Any]
    note: str = ""


def convert(document: Document, heads: Heads | None) -> tuple[dict[str, Any], list[KeyConversion]]:
    """Return mtsac's settings by dotted key, and what became of each of the document's keys.

    `heads` says whether a network without modules has one head or many. Soft-Module's file does not say that.
    """
    original = dict(dotted_keys(document.value)) if isinstance(document.value, dict) else {}
    benchmark = str(original.get("env_name")).upper()
    if benchmark not in BENCHMARKS:
        raise InputError(f"{document.place('env_name')}: 'env_name' must be mt10 or mt50. Is it Soft-Module's config?")
    is_modular = "net.num_modules" in original
    if is_modular and heads:
        raise InputError(f"{document.name}: this network is modular, and takes no --heads.")
    if not is_modular and not heads:
        raise InputError(f"{document.name}: this network may have one head or many: pass --heads one|many.")
    family = {None: "soft_modules", "one": "mlp", "many": "multihead"}[heads]
    settings = {"tasks": benchmark, "network.family": family, **_PLAIN_SAC}
    conversions = []
    for key in original:
        try:
            conversions.append(_convert_key(key, original, len(BENCHMARKS[benchmark])))
        except KeyError as error:
            raise InputError(f"{document.place(key)}: '{key}' needs {error} too. Add it.") from None
        except (TypeError, ValueError, ArithmeticError):
            raise InputError(
                f"{document.place(key)}: cannot convert '{key}': it, or a key that it depends on, has a wrong value."
            ) from None
        settings |= conversions[-1].settings
    return settings, conversions


def dotted_keys(sections: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each value of a Soft-Module config with its key, as section.name."""
    for name, value in sections.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield name, value


def _convert_key(key: str, original: dict[str, Any], task_count: int) -> KeyConversion:
    """Convert one key of the `original` config, whose benchmark has `task_count` tasks."""
    value = original[key]
    if key in _MODULE_KEYS and "net.num_modules" not in original:
        return KeyConversion(key, "dropped", {}, "this network has no modules")

    def changed(settings: dict[str, Any], note: str) -> KeyConversion:
        return KeyConversion(key, "changed", settings, note)

    def steps(epochs: Any) -> int:
        return int(epochs) * int(original["general_setting.epoch_frames"]) * task_count

    match key:
        case "env_name":
            return changed({"tasks": value.upper()}, "today's v3 tasks with v2 rewards; see metaworld.reward_version")
        case "env.obs_norm":
            return changed({"policy.normalize": value}, "by each task's own statistics")
        case "meta_env.random_init":
            return changed({"metaworld.goals": "varied" if value else "fixed"}, "varied is 50 goals for each task")
        case "replay_buffer.size":
            return changed({"sac.replay_size": int(value) // task_count}, "counted for each task")
        case "net.hidden_shapes" | "net.append_hidden_shapes":
            widths = [*original["net.hidden_shapes"], *original.get("net.append_hidden_shapes", [])]
            settings = {"network.hidden": widths, "network.critic_hidden": widths}
            return KeyConversion(key, "kept" if widths == value else "changed", settings)
        case "net.num_gating_layers" | "net.gating_hidden":
            layers = min(int(original["net.num_gating_layers"]), 100)
            widths = [original["net.gating_hidden"]] * layers
            return changed({"network.kwargs.router_hidden": widths}, "one list of widths")
        case "general_setting.num_epochs":
            total = steps(value) + steps(original.get("general_setting.pretrain_epochs", 0))
            return changed({"train.total_steps": total}, "in steps over all tasks, the warm-up included")
        case "general_setting.pretrain_epochs":
            return changed({"train.warmup_steps": steps(value)}, "in steps over all tasks")
        case "general_setting.epoch_frames" | "general_setting.opt_times":
            ratio = original["general_setting.opt_times"] / steps(1)
            return changed({"train.updates_per_step": ratio}, "there are no epochs, only this ratio")
        case "general_setting.max_episode_frames":
            note = f"at most {HORIZON}; evaluation runs {HORIZON} steps"
            return changed({"train.episode_steps": min(int(value), HORIZON)}, note)
        case "sac.plr":
            rate = value if original.get("sac.automatic_entropy_tuning", True) else 0.0
            return KeyConversion(key, "kept", {"sac.actor_learning_rate": value, "sac.temperature_learning_rate": rate})
        case "sac.automatic_entropy_tuning" if not value:
            return changed({"sac.temperature_learning_rate": 0.0}, "the temperatures stay at 1")
        case "sac.automatic_entropy_tuning":
            return KeyConversion(key, "kept", {}, "each task's temperature is tuned")
    if key in _RENAMED:
        return KeyConversion(key, "kept", {_RENAMED[key]: value})
    return KeyConversion(key, "dropped", {}, _DROPPED.get(key, "not a key that this command knows"))
