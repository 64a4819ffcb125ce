"""The family `care`: contextual attention-based representations (Sodhani et al., 2021)."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mtsac.errors import InputError
from mtsac.networks.layers import Experts, Head, Stack, activate


class CARE(nn.Module):
    """Several small state encoders, whose outputs are mixed by attention with the task's context vector.

    The task's vector is learned, unless `contexts` names a file of fixed vectors, such as text embeddings.
    """

    takes_settings = ("hidden", "layer_norm", "actions")
    vectorisable = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        tasks: int,
        hidden: Sequence[int],
        layer_norm: bool,
        actions: int = 0,
        encoders: int = 6,
        width: int = 50,
        contexts: str | None = None,
    ) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        self.contexts_file = contexts
        self.state_size = inputs - actions
        self.task_vector = nn.Parameter(torch.randn(tasks, width), requires_grad=contexts is None)
        self.context = Stack(width, (width, width), layer_norm)
        self.encoders = Experts(encoders, self.state_size, (width, width), layer_norm)
        self.trunk = Stack(2 * width + actions, hidden, layer_norm)
        self.head = Head(hidden[-1], outputs)

    def prepare_for_tasks(self, task_names: Sequence[str]) -> None:
        """Load the user's task vectors, and reduce them to `width` dimensions along their principal directions.

        With up to `width` tasks, this keeps all the angles between the vectors.
        """
        if self.contexts_file is not None:
            vectors = _read_vectors(Path(self.contexts_file), task_names)
            vectors = vectors / np.linalg.norm(vectors, axis=1).mean()
            directions, singular_values, _ = np.linalg.svd(vectors, full_matrices=False)
            width = self.task_vector.shape[1]
            reduced = torch.from_numpy((directions * singular_values)[:, :width] * width**0.5)
            self.task_vector.zero_()[:, : reduced.shape[1]] = reduced

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        state, action = features[:, : self.state_size], features[:, self.state_size :]
        context = self.context(self.task_vector)[task]
        encodings = self.encoders(state)  # [encoders, rows, width]
        attention = (encodings * context.detach()).sum(-1, keepdim=True).softmax(0)
        x = self.trunk(torch.cat([(attention * encodings).sum(0), context, action], 1))
        output: Tensor = self.head(activate(x, self.layer_norm), task)
        return output


def _read_vectors(file: Path, task_names: Sequence[str]) -> np.ndarray:
    """Read a vector for each task from a JSON or .npy file: [tasks, length]."""
    advice = "Give JSON that maps each task's name to its vector, or a .npy array with a row for each task."
    try:
        found = np.load(file) if file.suffix == ".npy" else json.loads(file.read_bytes())
        vectors = np.array([found[name] for name in task_names] if isinstance(found, dict) else found, float)
    except KeyError as error:
        raise InputError(f"{file} has no vector for task {error}. {advice}") from None
    except (OSError, EOFError, ValueError, TypeError) as error:
        raise InputError(f"cannot read the contexts in {file}: {error}. {advice}") from None
    if vectors.ndim != 2 or len(vectors) != len(task_names) or not (np.isfinite(vectors).all() and vectors.any()):
        raise InputError(f"{file} must hold {len(task_names)} finite vectors of one length, not all zero. {advice}")
    return vectors
