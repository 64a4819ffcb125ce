"""The built-in plug-ins, by kind and name. Each is listed by its import path, so this module imports none of them."""

from typing import Literal

Kind = Literal[
    "suite", "features", "network", "encoder", "algorithm", "objective", "gradient rule", "optimizer", "sampler",
    "sink", "wrapper", "simulator", "map", "controller",
]  # fmt: skip

# These Gymnasium wrappers need no --trust-imports, because they write no file and take no code as an argument.
_PLAIN_WRAPPERS = """
    ClipAction ClipReward DelayObservation DiscretizeAction DiscretizeObservation DtypeObservation FilterObservation
    FlattenObservation FrameStackObservation GrayscaleObservation MaxAndSkipObservation NormalizeObservation
    NormalizeReward OrderEnforcing RecordEpisodeStatistics RescaleAction RescaleObservation ReshapeObservation
    ResizeObservation StickyAction TimeAwareObservation TimeLimit
"""

BUILT_IN: dict[Kind, dict[str, str]] = {
    "suite": {
        "dmc": "mtsac.envs.dmc.suite:DeepMindControl",
        "external": "mtsac.envs.external:ExternalSuite",
        "gymnasium": "mtsac.envs.gymnasium:Gymnasium",
        "metaworld": "mtsac.envs.metaworld.suite:MetaWorld",
        "vector": "mtsac.envs.vector.suite:Vector",
    },
    "features": {
        "raw": "mtsac.spaces.features:Features",
        "motion": "mtsac.envs.metaworld.features:Motion",
    },
    "network": {
        "mlp": "mtsac.networks.perceptron:Perceptron",
        "multihead": "mtsac.networks.perceptron:MultiHead",
        "separate": "mtsac.networks.separate:Separate",
        "soft_modules": "mtsac.networks.soft_modules:SoftModules",
        "paco": "mtsac.networks.paco:PaCo",
        "moore": "mtsac.networks.moore:MOORE",
        "care": "mtsac.networks.care:CARE",
        "film": "mtsac.networks.film:FiLM",
    },
    "encoder": {"conv": "mtsac.networks.encoder:Convolutions"},
    "algorithm": {
        "sac": "mtsac.agents.sac:SAC",
        "td3": "mtsac.agents.td3:TD3",
        "a3c": "mtsac.agents.a3c.learner:A3c",
        "imitation": "mtsac.agents.imitation:Imitation",
    },
    "objective": {"sac": "mtsac.agents.sac:Objective", "categorical": "mtsac.agents.categorical:CategoricalObjective"},
    "gradient rule": {
        "mean": "mtsac.agents.gradient_rules:GradientRule",
        **{name.lower(): f"mtsac.agents.gradient_rules:{name}" for name in ("PCGrad", "CAGrad", "FAMO")},
    },
    "optimizer": {name.lower(): f"mtsac.agents.optimizers:{name}" for name in ("Adam", "AdamW")},
    "sampler": {
        "uniform": "mtsac.replay.samplers:Sampler",
        **{name.lower(): f"mtsac.replay.samplers:{name}" for name in ("Success", "Prioritized")},
    },
    "sink": {"tensorboard": "mtsac.store.tensorboard:TensorBoard", "wandb": "mtsac.store.wandb:WeightsAndBiases"},
    "wrapper": {f"gymnasium.wrappers:{name}": f"gymnasium.wrappers:{name}" for name in _PLAIN_WRAPPERS.split()},
    "simulator": {},
    "map": {},
    "controller": {},
}

# If a task's entry has no `suite`, one of its keys implies the suite. Failing that, its name does.
SUITE_BY_KEY = {"gym": "gymnasium", "dmc": "dmc", "external": "external", "vector": "vector"}
SUITE_BY_NAME = {"DMC10": "dmc"}
SUITE_OF_BARE_NAMES = "metaworld"
