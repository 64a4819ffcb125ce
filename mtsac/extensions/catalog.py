"""The built-in parts, by kind and name. Each is an import path, so that naming one loads nothing."""

from typing import Literal

Kind = Literal[
    "suite", "features", "network", "encoder", "algorithm", "objective", "gradient rule", "optimizer", "sampler",
    "sink", "wrapper", "simulator",
]  # fmt: skip

# Gymnasium's wrappers that need no trust: they write no file, and take no code.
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
}

# The suite of a task entry that names none: by the key that it has, by its name, or else the last.
SUITE_BY_KEY = {"gym": "gymnasium", "dmc": "dmc", "external": "external", "vector": "vector"}
SUITE_BY_NAME = {"DMC10": "dmc"}
SUITE_OF_BARE_NAMES = "metaworld"
