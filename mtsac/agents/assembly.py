"""Makes the algorithm, the objective and the sampler that a config names, and then the algorithm's networks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mtsac.acting.model import blueprints
from mtsac.agents.agent import Agent
from mtsac.agents.network_set import NetworkSet, metric_prefix
from mtsac.agents.sac import Objective
from mtsac.extensions import plugins
from mtsac.records.spec import PolicySpec
from mtsac.replay.samplers import Sampler
from mtsac.settings.schema import Config


class Assembly(NetworkSet):
    """All that an update is made of: the networks, and the plug-ins that train them."""

    agent: Agent
    objective: Objective
    sampler: Sampler

    def __init__(self, config: Config, spec: PolicySpec) -> None:
        super().__init__(config, spec)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self._make_plug_ins(config)
            with plugins.blamed(f"cannot make the networks of the algorithm '{config.algorithm}'"):
                self._build_networks(self.agent.networks(), self.objective.critic_outputs, config.seed)
        self.published = [name for name in blueprints(spec) if name in self.networks]  # the networks that workers get
        # A resume state stores the plug-ins' tensors under these names.
        self.plug_ins = nn.ModuleDict({"agent": self.agent, "objective": self.objective})
        for name, network in self.networks.items():
            if name in ("actor", "critics"):
                self.plug_ins[f"{metric_prefix(name)}_rule"] = network.rule
        for name, network in self.networks.items():
            self.plug_ins[f"{name}_optimizer"] = network.optimizer

    def q_value(self, outputs: Tensor) -> Tensor:
        return self.objective.q_value(outputs)

    def policy_losses(self) -> list[Callable[..., Tensor]]:
        temperature_loss = getattr(self.agent, "temperature_loss", None)
        return [self.objective.actor_loss, temperature_loss] if temperature_loss else [self.objective.actor_loss]

    def to(self, device: torch.device) -> None:
        """Move the plug-ins and the networks to a device."""
        self.plug_ins.to(device)
        self.sampler.to(device)
        for network in self.networks.values():
            network.flat.module.to(device)
        if self.action_mask is not None:
            self.action_mask = self.action_mask.to(device)

    def _make_plug_ins(self, config: Config) -> None:
        sac, spec = self.settings, self.spec
        sizes = {"features": spec.inputs.size, "actions": spec.action_size}
        seen = {name: view.blueprint.inputs for name, view in self.views.items()}
        self.agent = self._make_plug_in(
            "algorithm", Agent, config.algorithm, config.algorithm_kwargs, seen=seen, layout=spec.inputs, **sizes
        )
        # `sac.objective: sac` stands for the algorithm's own losses.
        objective_name = None if sac.objective == "sac" else sac.objective
        losses = getattr(self.agent, "losses", Objective)
        self.objective = self._make_plug_in("objective", losses, objective_name, sac.objective_kwargs, **sizes)
        vars(self.agent)["objective"] = self.objective  # not as a submodule, or its state would be stored twice
        self.sampler = self._make_plug_in("sampler", Sampler, sac.sampler, sac.sampler_kwargs, capacity=sac.replay_size)
