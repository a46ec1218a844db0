"""The Jacobian saliency map attack (Papernot et al. 2016)."""

import torch
from torch import Tensor

from l0defense.attacks.base import BudgetAttack
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier, compute_gradient
from l0defense.utils.validation import validate_number

MAX_PAIRS_PER_CHUNK = 1 << 22


def _find_pareto_candidates(target_gain: Tensor, other_loss: Tensor, free: Tensor) -> Tensor:
    """Positions that at most one other dominates in both scores, padded with others. They contain the best pair."""
    order = target_gain.masked_fill(~free, -torch.inf).argsort(1, descending=True)
    values = other_loss.masked_fill(~free, -torch.inf).gather(1, order)

    def compute_prefix_maximum(x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x.cummax(1).values[:, :-1], (1, 0), value=-torch.inf)

    is_candidate = values > compute_prefix_maximum(torch.minimum(values, compute_prefix_maximum(values)))
    return order.gather(1, is_candidate.to(torch.uint8).topk(max(2, int(is_candidate.sum(1).max())), 1).indices)


def find_best_pair(target_gain: Tensor, other_loss: Tensor, free: Tensor) -> Tensor:
    """The two free positions with the largest saliency, as ``(N, 2)`` with the stronger first.

    Saliency is ``(target_gain[p] + target_gain[q]) * (other_loss[p] + other_loss[q])`` where both sums are
    positive. If no pair qualifies, the two positions with the largest ``target_gain + other_loss`` are taken.
    """
    strength = (target_gain + other_loss).masked_fill(~free, -torch.inf)
    pair, best = strength.topk(2, 1).indices, target_gain.new_zeros(len(target_gain))
    indices = _find_pareto_candidates(target_gain, other_loss, free)
    a, b = (x.masked_fill(~free, -torch.inf).gather(1, indices) for x in (target_gain, other_loss))
    count = indices.shape[1]
    step = max(1, MAX_PAIRS_PER_CHUNK // indices.numel())
    for top in range(0, count, step):
        rows = slice(top, top + step)
        saliency = (a[:, rows, None] + a[:, None]).clamp_(min=0) * (b[:, rows, None] + b[:, None]).clamp_(min=0)
        saliency.diagonal(top, 1, 2).zero_()
        value, index = saliency.flatten(1).max(1)
        found = indices.gather(1, torch.stack([top + index // count, index % count], 1))
        pair, best = torch.where((value > best)[:, None], found, pair), torch.maximum(value, best)
    return pair.gather(1, strength.gather(1, pair).argsort(1, descending=True))


class JSMA(BudgetAttack):
    """Changes the most salient pair of pixels by ``theta``, until it succeeds or the budget is spent.

    The other classes are pooled by log-sum-exp, as a softmax pools them. The plain sum of logits lets classes
    with negligible probability determine the choice, and is much weaker.

    Without a target, each step targets the second-ranked class. Each pixel changes once, in all its channels.

    Args:
        theta: The change, as a fraction of the model's range. Negative values darken.
        unit: ``"pixel"`` or ``"value"``.
    """

    def __init__(self, *, theta: float = 1.0, unit: str = "pixel") -> None:
        super().__init__(unit)
        self.theta = validate_number("theta", theta, -1, 1)

    def search(self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: int) -> Tensor:
        tracker, result = CandidateTracker(images, criterion), images.clone()
        x, changed = images.clone(), (images + self.theta).clamp(0, 1).flatten(2)
        for left in range(budget, 0, -2):
            with torch.enable_grad():
                leaf = x.detach().requires_grad_()
                logits, classes = model(leaf), tracker.criterion.classes[:, None]
                target = (
                    classes if criterion.targeted else logits.scatter(1, classes, -torch.inf).argmax(1, keepdim=True)
                )
                target_logits, others = (
                    logits.gather(1, target)[:, 0],
                    logits.scatter(1, target, -torch.inf).logsumexp(1),
                )
                target_gradient, other_gradient = (
                    compute_gradient(target_logits, leaf, retain_graph=True),
                    compute_gradient(-others, leaf),
                )
            x, changed, target_gradient, other_gradient = tracker.drop(
                tracker.criterion.is_satisfied(logits), x, changed, target_gradient, other_gradient
            )
            if tracker.finished:
                break
            flat = x.flatten(2)
            change = changed - flat
            target_gain, other_loss = (
                (gradient.flatten(2) * change).sum(1) for gradient in (target_gradient, other_gradient)
            )
            pair = find_best_pair(target_gain, other_loss, (change != 0).any(1))[:, None, :left].expand(
                -1, x.shape[1], -1
            )
            x = flat.scatter(2, pair, changed.gather(2, pair)).view(x.shape)
            result[tracker.rows] = x
        return result
