"""The control for a run with demonstrations: an objective under which the actor only imitates them.

    python -m benchmarks.learning --config mt10_sparse.yaml --set sac.objective=benchmarks.cloning:Cloning \\
        --set train.offline_updates=20000 --set train.total_steps=1
"""

from torch import Tensor

from mtsac.agents.nets import Nets
from mtsac.agents.sac import Objective
from mtsac.replay.batches import Batch


class Cloning(Objective):
    def actor_loss(self, nets: Nets, batch: Batch) -> Tensor:
        return 0 * nets.act(batch.features)[1]  # `sac.imitation` is then all that is left
