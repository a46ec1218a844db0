"""Metrics on validation data."""

import torch
from torch import nn
from torch.nn import functional

from l0defense.data import Images
from l0defense.training.loading import BatchLoader
from l0defense.training.objectives import Objective
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.rng import seed_rng


@torch.no_grad()
def _compute_accuracy_and_loss(model: nn.Module, loader: BatchLoader, batch_size: int) -> tuple[float, float]:
    with use_eval_mode(model), seed_rng(loader.device, "validation"):
        logits = torch.cat([model(images) for images, _ in loader.iterate_in_order(batch_size)])
    accuracy = int((logits.argmax(1) == loader.labels).sum()) / len(logits)
    return accuracy, functional.cross_entropy(logits.float(), loader.labels).item()


def compute_metrics(model: nn.Module, data: Images, batch_size: int = 256) -> tuple[float, float]:
    """The accuracy and mean cross-entropy of ``model`` on ``data``, in eval mode."""
    return _compute_accuracy_and_loss(model, BatchLoader(data, next(model.parameters()).device), batch_size)


@torch.no_grad()
def validate_epoch(objective: Objective, loader: BatchLoader) -> dict[str, float]:
    """The validation entries of an epoch's record. ``validation_score`` is computed only for early stopping."""
    batch_size = objective.recipe.batch_size
    accuracy, loss = _compute_accuracy_and_loss(objective.model, loader, batch_size)
    metrics = {"validation_accuracy": accuracy, "validation_loss": loss}
    if objective.recipe.early_stopping:
        with use_eval_mode(objective), seed_rng(loader.device, "validation"):
            scores = torch.cat([objective.score_images(*batch) for batch in loader.iterate_in_order(batch_size)])
        metrics["validation_score"] = scores.cpu().double().mean().item()
    return metrics


def find_best_epoch(history: list[dict[str, float]]) -> int:
    """The 1-based epoch with the highest validation score. Ties go to the lower loss, then to the earlier epoch."""
    return int(max(history, key=lambda record: (record["validation_score"], -record["validation_loss"]))["epoch"])
