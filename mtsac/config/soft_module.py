"""Soft-Module's JSON configs, as ours."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from mtsac.config.document import Document
from mtsac.envs.metaworld.names import BENCHMARKS, HORIZON
from mtsac.errors import InputError

Heads = Literal["one", "many"]

# What that trainer always does, and our defaults for Meta-World do not.
_PLAIN_SAC = {
    "policy.action_repeat": 1,
    "policy.features": "raw",
    "policy.normalize": False,
    "network.layer_norm": False,
    "metaworld.goals": "fixed",
    "train.balance": "even",
    "train.guided_share": 0.0,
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
    "net.num_layers": "network.module_layers",
    "net.num_modules": "network.modules",
    "net.module_hidden": "network.module_width",
    "general_setting.discount": "sac.discount",
    "general_setting.batch_size": "sac.batch_size",
    "general_setting.tau": "sac.tau",
    "general_setting.eval_episodes": "eval.episodes",
    "sac.qlr": "sac.critic_learning_rate",
    "sac.temp_reweight": "sac.temperature_weights",
}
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


class Fate(NamedTuple):
    key: str
    verdict: Literal["kept", "changed", "dropped"]
    settings: dict[str, Any]
    note: str = ""


def convert(document: Document, heads: Heads | None) -> tuple[dict[str, Any], list[Fate]]:
    """Return our settings by dotted key, and what became of each of the document's keys."""
    theirs = dict(_dotted(document.value)) if isinstance(document.value, dict) else {}
    benchmark = str(theirs.get("env_name")).upper()
    if benchmark not in BENCHMARKS:
        raise InputError(f"{document.place('env_name')}: 'env_name' must be mt10 or mt50. Is it Soft-Module's config?")
    if (modular := "net.num_modules" in theirs) == bool(heads):
        problem = "is modular, and takes no --heads" if modular else "may have one head or many: pass --heads one|many"
        raise InputError(f"{document.name}: this network {problem}.")
    family = {None: "soft_modules", "one": "mlp", "many": "multihead"}[heads]
    settings = {"tasks": benchmark, "network.family": family, **_PLAIN_SAC}
    fates = []
    for key in theirs:
        try:
            fates.append(_fate(key, theirs, len(BENCHMARKS[benchmark])))
        except KeyError as error:
            raise InputError(f"{document.place(key)}: '{key}' needs {error} too. Add it.") from None
        except (TypeError, ValueError, ArithmeticError):
            raise InputError(
                f"{document.place(key)}: cannot convert '{key}': it, or a key that it depends on, has a wrong value."
            ) from None
        settings |= fates[-1].settings
    return settings, fates


def _dotted(sections: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in sections.items():
        yield from ((f"{name}.{key}", value[key]) for key in value) if isinstance(value, dict) else [(name, value)]


def _fate(key: str, theirs: dict[str, Any], tasks: int) -> Fate:
    value = theirs[key]

    def changed(settings: dict[str, Any], note: str) -> Fate:
        return Fate(key, "changed", settings, note)

    def steps(epochs: Any) -> int:
        return int(epochs) * int(theirs["general_setting.epoch_frames"]) * tasks

    match key:
        case "env_name":
            return changed({"tasks": value.upper()}, "today's v3 tasks with v2 rewards; see metaworld.reward_version")
        case "env.obs_norm":
            return changed({"policy.normalize": value}, "by each task's own statistics")
        case "meta_env.random_init":
            return changed({"metaworld.goals": "varied" if value else "fixed"}, "varied is 50 goals for each task")
        case "replay_buffer.size":
            return changed({"sac.replay_size": int(value) // tasks}, "counted for each task")
        case "net.hidden_shapes" | "net.append_hidden_shapes":
            widths = [*theirs["net.hidden_shapes"], *theirs.get("net.append_hidden_shapes", [])]
            return Fate(key, "kept" if widths == value else "changed", {"network.hidden": widths})
        case "net.num_gating_layers" | "net.gating_hidden":
            layers = min(int(theirs["net.num_gating_layers"]), 100)
            return changed({"network.router_hidden": [theirs["net.gating_hidden"]] * layers}, "one list of widths")
        case "general_setting.num_epochs":
            total = steps(value) + steps(theirs.get("general_setting.pretrain_epochs", 0))
            return changed({"train.total_steps": total}, "in steps over all tasks, the warm-up included")
        case "general_setting.pretrain_epochs":
            return changed({"train.warmup_steps": steps(value)}, "in steps over all tasks")
        case "general_setting.epoch_frames" | "general_setting.opt_times":
            ratio = theirs["general_setting.opt_times"] / steps(1)
            return changed({"train.updates_per_step": ratio}, "there are no epochs, only this ratio")
        case "general_setting.max_episode_frames":
            note = f"at most {HORIZON}; evaluation runs {HORIZON} steps"
            return changed({"train.episode_steps": min(int(value), HORIZON)}, note)
        case "sac.plr":
            rate = value if theirs.get("sac.automatic_entropy_tuning", True) else 0.0
            return Fate(key, "kept", {"sac.actor_learning_rate": value, "sac.temperature_learning_rate": rate})
        case "sac.automatic_entropy_tuning" if not value:
            return changed({"sac.temperature_learning_rate": 0.0}, "the temperatures stay at 1")
        case "sac.automatic_entropy_tuning":
            return Fate(key, "kept", {}, "each task's temperature is tuned")
    if key in _RENAMED:
        return Fate(key, "kept", {_RENAMED[key]: value})
    return Fate(key, "dropped", {}, _DROPPED.get(key, "not a key that this command knows"))
