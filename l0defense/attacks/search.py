"""The criterion, gradients and candidate tracking that every attack loop uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from l0defense.threats import expand_per_image
from l0defense.utils.errors import InputError

type Classifier = Callable[[Tensor], Tensor]
type Monitor = Callable[[int, Tensor, Tensor], Tensor | None]
"""Receives the number of steps so far, the active rows and their best margins. It may mark rows to stop."""


def predict_classes(logits: Tensor) -> Tensor:
    """The argmax over the last axis, or -1 where a logit is NaN."""
    maxima, classes = logits.max(-1)
    return classes.masked_fill_(maxima.isnan(), -1)


@dataclass(frozen=True)
class AttackCriterion:
    """Change the prediction away from ``classes`` or, if ``targeted``, to them. A NaN output predicts no class."""

    classes: Tensor
    targeted: bool = False

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.classes[rows], self.targeted)

    def is_satisfied(self, logits: Tensor) -> Tensor:
        return (predict_classes(logits) == self.classes) == self.targeted

    def _mask_own_class(self, logits: Tensor) -> Tensor:
        return logits.scatter(1, self.classes[:, None], -torch.inf)

    def _subtract_from_own_logit(self, logits: Tensor, other: Tensor) -> Tensor:
        margins = (logits.gather(1, self.classes[:, None])[:, 0] - other).nan_to_num(nan=-torch.inf)
        return -margins if self.targeted else margins

    def compute_margin(self, logits: Tensor) -> Tensor:
        """The loss that attacks minimise: negative once the criterion is satisfied."""
        return self._subtract_from_own_logit(logits, self._mask_own_class(logits).amax(1))

    def compute_soft_margin(self, logits: Tensor) -> Tensor:
        """Has the gradient direction of cross-entropy, but does not vanish on confident predictions."""
        return self._subtract_from_own_logit(logits, self._mask_own_class(logits).logsumexp(1))

    def rank_candidate_classes(self, logits: Tensor, count: int) -> Tensor:
        """The ``count`` other classes with the largest logits, as ``(N, at most count)``."""
        return self._mask_own_class(logits.detach()).topk(min(count, logits.shape[1] - 1)).indices

    def compute_restart_loss(self, logits: Tensor, candidate_classes: Tensor, run: int) -> Tensor:
        """The soft margin in run 0. Later untargeted runs use the margin to each candidate class in turn."""
        if not run or self.targeted:
            return self.compute_soft_margin(logits)
        candidate = candidate_classes[:, (run - 1) % candidate_classes.shape[1], None]
        return self._subtract_from_own_logit(logits, logits.gather(1, candidate)[:, 0])


def sanitize_gradient(gradient: Tensor) -> Tensor:
    """Set non-finite entries to zero."""
    return gradient.nan_to_num(0.0, 0.0, 0.0)


def compute_gradient(loss: Tensor, x: Tensor, retain_graph: bool = False) -> Tensor:
    """The sanitized gradient of ``loss.sum()`` with respect to ``x``."""
    gradient = None
    if loss.requires_grad:
        (gradient,) = torch.autograd.grad(loss.sum(), x, retain_graph=retain_graph, allow_unused=True)
    if gradient is None:
        raise InputError("the model's output has no gradient with respect to its input; use a black-box attack")
    return sanitize_gradient(gradient)


@torch.enable_grad()
def compute_logits_and_gradient(
    model: Classifier, x: Tensor, loss: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    logits = model(x)
    return logits.detach(), compute_gradient(loss(logits), x)


def normalize_gradient(gradient: Tensor) -> Tensor:
    """Scale each image's gradient to an L2 norm of 1. A zero gradient stays zero."""
    norms = gradient.flatten(1).norm(dim=1).clamp(min=torch.finfo(gradient.dtype).tiny)
    return gradient / expand_per_image(norms, gradient)


class CandidateTracker:
    """Holds each image's best candidate, and the rows that are still under attack.

    With ``early_stop=False`` no row is removed, and no method synchronises with the host.
    """

    def __init__(
        self, images: Tensor, criterion: AttackCriterion, early_stop: bool = True, monitor: Monitor | None = None
    ) -> None:
        self.monitor, self.step_count = monitor, 0
        self.best = images.clone()
        self.criterion, self.early_stop = criterion, early_stop
        self.rows = torch.arange(len(images), device=images.device)
        self.margins = images.new_full((len(images),), torch.inf, dtype=torch.promote_types(images.dtype, torch.float))
        self._solved = torch.zeros_like(self.rows, dtype=torch.bool)

    @property
    def finished(self) -> bool:
        return not len(self.rows)

    def record(self, candidates: Tensor, logits: Tensor, step_count: int = 1) -> Tensor:
        """Record one candidate for each active row. Returns which are at least as good as all earlier ones."""
        self.step_count += step_count
        margins = self.criterion.compute_margin(logits).to(self.margins.dtype)
        improved = margins <= self.margins
        if self.early_stop:
            satisfied = self.criterion.is_satisfied(logits)
            improved, self._solved = satisfied | (improved & ~self._solved), satisfied | self._solved
            indices = improved.nonzero()[:, 0]
            self.best.index_copy_(0, self.rows[indices], candidates.detach().index_select(0, indices))
        else:
            self.best = torch.where(expand_per_image(improved, candidates), candidates.detach(), self.best)
        self.margins = torch.where(improved, margins, self.margins)
        return improved

    def drop_solved(self, *state: Tensor) -> tuple[Tensor, ...]:
        """Stop attacking the rows that are solved or that the monitor stops, and remove them from ``state``."""
        if not self.early_stop:
            return state
        stopped = self.monitor(self.step_count, self.rows, self.margins) if self.monitor else None
        return self.drop(self._solved if stopped is None else self._solved | stopped, *state)

    def drop(self, done: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        if not done.any():
            return state
        keep = (~done).nonzero()[:, 0]
        self.rows, self.margins, self._solved = self.rows[keep], self.margins[keep], self._solved[keep]
        self.criterion = self.criterion[keep]
        return tuple(tensor[keep] for tensor in state)
