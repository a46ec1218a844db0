"""The state of a training run, and the snapshot file from which it resumes."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from l0defense.utils.distributed import get_rank_and_world_size
from l0defense.utils.hashing import compute_hash
from l0defense.utils.tensor_files import read_tensors, write_tensors

FILE_KIND = "training snapshot"
SNAPSHOT_INTERVAL_SECONDS = 30
INITIAL_WEIGHTS = "initial weights"


@dataclass
class TrainingState:
    """Everything that changes during a run. The learning rate and the random seeds are functions of ``step``."""

    model: nn.Module
    optimizer: Optimizer
    step: int = 0
    epoch_loss_sum: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    """With early stopping, the ``state_dict`` of the best epoch so far."""


def _hash_weights(weights: Mapping[str, Tensor]) -> str:
    return compute_hash(*(part for name in sorted(weights) for part in (name, weights[name])))


def _select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class Snapshot:
    """Stores ``state`` at ``path``, for the one run that has these ``settings`` and the model's current weights."""

    def __init__(self, path: Path, state: TrainingState, settings: Mapping[str, Any]) -> None:
        self.path, self.state, self.last_save_time = path, state, time.monotonic()
        self.settings = {**json.loads(json.dumps(settings)), INITIAL_WEIGHTS: _hash_weights(state.model.state_dict())}

    def save(self) -> None:
        """Write the file atomically. Only rank 0 writes."""
        if get_rank_and_world_size()[0]:
            return
        state = self.state
        groups = {"model": state.model.state_dict(), "best": state.best_weights}
        groups |= {f"optimizer.{index}": values for index, values in state.optimizer.state_dict()["state"].items()}
        tensors = {f"{prefix}.{name}": tensor for prefix, group in groups.items() for name, tensor in group.items()}
        progress = {"step": state.step, "loss": state.epoch_loss_sum, "history": state.history}
        write_tensors(self.path, FILE_KIND, tensors, {"settings": self.settings, "progress": progress})
        self.last_save_time = time.monotonic()

    def save_if_due(self) -> None:
        if time.monotonic() - self.last_save_time > SNAPSHOT_INTERVAL_SECONDS:
            self.save()

    def restore(self) -> None:
        """Load the file into ``state``, if it exists. A file from another run raises, and nothing is modified."""
        if not self.path.exists():
            return
        tensors, header = read_tensors(self.path, FILE_KIND)
        state, weights, stored_settings = self.state, _select_by_prefix(tensors, "model."), header["settings"]
        if self.settings[INITIAL_WEIGHTS] == _hash_weights(weights):  # The interrupted model itself was passed again.
            self.settings[INITIAL_WEIGHTS] = stored_settings.get(INITIAL_WEIGHTS)
        if changed := [name for name, value in self.settings.items() if stored_settings.get(name) != value]:
            raise FileExistsError(
                f"{self.path} holds an unfinished run that differs in: {', '.join(changed)}; revert the change to "
                "resume it, choose another output, or delete the file to start again"
            )
        state.model.load_state_dict(weights)
        parameters = [parameter for group in state.optimizer.param_groups for parameter in group["params"]]
        optimizer_state = {
            # Fused optimizers read raw memory, so each tensor needs the memory format of its parameter.
            index: {
                name: torch.empty_like(parameter).copy_(tensor) if tensor.ndim else tensor
                for name, tensor in _select_by_prefix(tensors, f"optimizer.{index}.").items()
            }
            for index, parameter in enumerate(parameters)
        }
        state.optimizer.load_state_dict({**state.optimizer.state_dict(), "state": optimizer_state})
        state.step, state.epoch_loss_sum, state.history = (header["progress"][k] for k in ("step", "loss", "history"))
        state.best_weights = _select_by_prefix(tensors, "best.")
