"""The training loop."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from l0defense.data import Images
from l0defense.data.conversion import convert_to_images
from l0defense.models.adapters import adapt_model, probe_model
from l0defense.models.description import describe_model
from l0defense.training.augmentation import add_sparse_noise, build_augmentations
from l0defense.training.config import Adversary, Recipe
from l0defense.training.loading import BatchLoader
from l0defense.training.objectives import OBJECTIVES, Batch, Objective
from l0defense.training.objectives.inputs import select_training_model
from l0defense.training.optimizers import compute_progress, create_optimizer, create_scheduler
from l0defense.training.state import Snapshot, TrainingState
from l0defense.training.validation import find_best_epoch, validate_epoch
from l0defense.utils.distributed import all_gather, get_rank_and_world_size
from l0defense.utils.errors import InputError
from l0defense.utils.files import PathLike
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.progress import create_progress_bar
from l0defense.utils.rng import seed_rng
from l0defense.utils.tracing import skip_value_checks

# Seeding, host synchronisation and snapshots happen only between segments, so a snapshot needs no generator state.
SEGMENT_STEPS = 16


class Trainer:
    """Advances a :class:`TrainingState` by minimising ``objective`` on the batches of ``loader``."""

    def __init__(self, state: TrainingState, objective: Objective, loader: BatchLoader, steps_per_epoch: int) -> None:
        self.state, self.loader, self.steps_per_epoch = state, loader, steps_per_epoch
        self.recipe, self.device = objective.recipe, loader.device
        self.rank, self.world_size = get_rank_and_world_size()
        self.objective = objective if self.world_size == 1 else DistributedDataParallel(objective)
        self.augmentations = build_augmentations(self.recipe)
        self.total_steps = steps_per_epoch * self.recipe.epochs
        self.scheduler = create_scheduler(state.optimizer, self.total_steps, state.step)

    def run_step(self, images: Tensor, labels: Tensor) -> Tensor:
        """Update the weights on one batch. Returns the loss, on the device."""
        for augmentation in self.augmentations:
            images = augmentation(images)
        progress = compute_progress(self.state.step, self.total_steps)
        batch = Batch(add_sparse_noise(images, self.recipe.noise), labels, progress, noise_free_images=images)
        # The cache would reuse weight casts from the attack's no_grad calls, and these carry no gradient.
        autocast = torch.autocast(self.device.type, torch.bfloat16, self.recipe.mixed_precision, cache_enabled=False)
        with autocast, skip_value_checks():
            loss = self.objective(batch)
        self.state.optimizer.zero_grad()
        loss.backward()
        self.state.optimizer.step()
        self.scheduler.step()
        self.state.step += 1
        return loss.detach()

    def run_epoch(self) -> Iterator[None]:
        """Run the remaining steps of the current epoch. Yields after each segment, when the state can be saved."""
        state, epoch = self.state, len(self.state.history)
        with seed_rng(self.device, self.recipe.seed, "order", epoch):
            shuffled = torch.randperm(len(self.loader.data)).tensor_split(self.steps_per_epoch)
        remaining = [indices[self.rank :: self.world_size] for indices in shuffled]
        remaining = remaining[state.step - epoch * self.steps_per_epoch :]
        batches = self.loader.iterate_batches(remaining)
        self.objective.train()
        for _ in range(math.ceil(len(remaining) / SEGMENT_STEPS)):
            with seed_rng(self.device, self.recipe.seed, state.step, self.rank):
                loss_sum = torch.stack([self.run_step(*batch) for batch in islice(batches, SEGMENT_STEPS)]).sum().item()
            if not math.isfinite(loss_sum + nn.utils.get_total_norm(state.model.parameters()).item()):
                raise InputError(
                    f"the loss or the weights are not finite at step {state.step}; "
                    f"choose a learning_rate below {self.recipe.learning_rate}"
                )
            state.epoch_loss_sum += loss_sum
            yield


def _validate_arguments(model: nn.Module, data: Images, example_images: Tensor, steps_per_epoch: int) -> None:
    output_count = probe_model(adapt_model(model, example_images), example_images).shape[1]
    if (max_label := int(data.labels.max())) >= output_count:
        raise InputError(f"label {max_label} is out of range for a model with {output_count} outputs; count from 0")
    if (min_batch_size := len(data) // steps_per_epoch) < (world_size := get_rank_and_world_size()[1]):
        raise InputError(
            f"a batch of {min_batch_size} images cannot be split over {world_size} processes; raise batch_size"
        )


def _finish_epoch(state: TrainingState, objective: Objective, validation: BatchLoader | None, step_count: int) -> None:
    """Append the epoch's record to the history, and keep the weights if early stopping ranks them first."""
    loss_sums = all_gather(state.epoch_loss_sum)
    record = {"epoch": len(state.history) + 1, "loss": sum(loss_sums) / len(loss_sums) / step_count}
    if validation is not None:
        # Batch-norm statistics differ between processes, and all must stop at the same epoch.
        record |= all_gather(validate_epoch(objective, validation))[0]
    state.history.append(record)
    state.epoch_loss_sum = 0.0
    if objective.recipe.early_stopping and find_best_epoch(state.history) == len(state.history):
        state.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in state.model.state_dict().items()}


def _is_finished(history: list[dict[str, float]], recipe: Recipe) -> bool:
    if history and recipe.early_stopping and len(history) - find_best_epoch(history) >= recipe.early_stopping:
        return True
    return len(history) == recipe.epochs


def fit(
    model: nn.Module,
    data: Any,
    recipe: Recipe | None = None,
    adversary: Adversary | None = None,
    *,
    validation: Any = None,
    snapshot: PathLike | None = None,
    workers: int = 0,
    progress: bool = False,
) -> list[dict[str, float]]:
    """Train ``model`` in place, on its own device, and leave it in eval mode. In a process group it uses DDP.

    Args:
        model: A module from ``(N, C, H, W)`` images in [0, 1] to logits.
        data: ``Images``, a ``Dataset``, a ``DataLoader``, or an ``(images, labels)`` pair of tensors or arrays.
        recipe: The optimizer, schedule and augmentations.
        adversary: The objective and its attack budget.
        validation: Images that are scored after each epoch.
        snapshot: A file that receives the state after each epoch and about every 30 seconds. If it exists, the run
            resumes from it to the same weights as an uninterrupted run, or raises ``FileExistsError`` if the settings,
            images or initial weights differ. An interrupt resets ``model`` to the weights in the file.
        workers: The number of processes that decode images.
        progress: Show a progress bar and each epoch's record.

    Returns:
        One record per epoch.
    """
    if not isinstance(recipe, Recipe | None):
        raise InputError(f"recipe is a {type(recipe).__name__}; pass a Recipe, and arrays as data=(images, labels)")
    recipe, adversary, data = recipe or Recipe(), adversary or Adversary(), convert_to_images(data)
    validation = None if validation is None else convert_to_images(validation, data.classes) or None
    if not len(data):
        raise InputError("data has no images; pass at least one training image")
    if recipe.early_stopping and validation is None:
        raise InputError(
            f"early_stopping={recipe.early_stopping} needs validation images, and there are none; "
            "raise validation, or set early_stopping=0"
        )
    device, steps_per_epoch = next(model.parameters()).device, math.ceil(len(data) / recipe.batch_size)
    training_model, example_images = select_training_model(model, recipe.inputs), data[:1].to(device)
    _validate_arguments(model, data, example_images, steps_per_epoch)
    training_model = adapt_model(training_model, example_images)
    with use_eval_mode(training_model):
        objective = OBJECTIVES[adversary.attack](training_model, recipe, adversary, example_images)

    state, store = TrainingState(model, create_optimizer(model, recipe)), None
    if snapshot is not None:
        settings = {
            **{f"recipe.{name}": value for name, value in asdict(recipe).items()},
            **{f"adversary.{name}": value for name, value in asdict(adversary).items()},
            "model structure": describe_model(model),
            "training images": data.compute_content_hash(),
            "validation images": None if validation is None else validation.compute_content_hash(),
        }
        store = Snapshot(Path(snapshot), state, settings)
        store.restore()
    trainer = Trainer(state, objective, BatchLoader(data, device, workers), steps_per_epoch)
    validation_loader = None if validation is None else BatchLoader(validation, device, workers)

    with create_progress_bar(progress) as bar:
        task = bar.add_task("Training", total=trainer.total_steps, completed=state.step)
        if state.step:
            bar.console.print(f"Resuming from step {state.step} of {trainer.total_steps}")
        try:
            while not _is_finished(state.history, recipe):
                for _ in trainer.run_epoch():
                    bar.update(task, completed=state.step)
                    if store:
                        store.save_if_due()
                _finish_epoch(state, objective, validation_loader, steps_per_epoch)
                if store:
                    store.save()
                bar.console.print("  ".join(f"{k.replace('_', ' ')} {v:.4g}" for k, v in state.history[-1].items()))
        except KeyboardInterrupt:
            if store:
                store.restore()
            raise
        if recipe.early_stopping:
            model.load_state_dict(state.best_weights)
            bar.console.print(f"Keeping the weights of epoch {find_best_epoch(state.history)}")
    model.eval()
    return state.history
