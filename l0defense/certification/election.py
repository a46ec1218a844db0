"""Run-off elections among voters that return logits, and their certified radii.

The two classes with the most first preferences are the finalists, and each voter then supports the finalist with
the higher logit (Rezaei et al. 2023, https://arxiv.org/abs/2302.02300). Every tie, between logits or between vote
counts, goes to the lower class index. A voter with a NaN logit abstains.

All functions take logits of shape ``(N, voters, classes)``.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from l0defense.protocols import Certificate
from l0defense.utils.errors import InputError
from l0defense.utils.tracing import is_traced

_EPSILON = 1e-3


class Election(NamedTuple):
    """The int64 results of both rounds."""

    first_round_votes: Tensor
    """``(N, classes)``."""
    winner: Tensor
    """``(N, 1)``."""
    runner_up: Tensor
    """``(N, 1)``: the other finalist."""


def _get_class_indices(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[2], device=logits.device)


def _find_participants(logits: Tensor) -> Tensor:
    """``(N, voters, 1)``: whether each voter has no NaN logit."""
    return ~logits.isnan().any(2, keepdim=True)


def _count_preferences(logits: Tensor, candidate: Tensor) -> Tensor:
    """``(N, classes)``: the number of voters that rank ``candidate``, of shape ``(N, 1)``, above each class."""
    candidate = candidate[:, None]
    candidate_logits = logits.gather(2, candidate.expand(-1, logits.shape[1], -1))
    wins_tie = candidate < _get_class_indices(logits)
    prefers = (candidate_logits > logits) | ((candidate_logits == logits) & wins_tie)
    return (prefers & _find_participants(logits)).sum(1)


def run_election(logits: Tensor) -> Election:
    """Run both rounds."""
    classes = _get_class_indices(logits)
    votes = ((logits.argmax(2, keepdim=True) == classes) & _find_participants(logits)).sum(1)
    finalists = (votes * logits.shape[2] - classes).topk(2).indices  # The keys are distinct, so topk has no ties.
    lower, higher = finalists.amin(1, keepdim=True), finalists.amax(1, keepdim=True)
    lower_wins = 2 * _count_preferences(logits, lower).gather(1, higher) >= votes.sum(1, keepdim=True)
    return Election(votes, torch.where(lower_wins, lower, higher), torch.where(lower_wins, higher, lower))


def compute_election_scores(logits: Tensor) -> Tensor:
    """Float32 scores ``(N, classes)`` whose unique maximum is the winner. They are NaN if every voter abstains.

    A score is the logarithm of the class's votes in its last round, so a softmax approximates the vote shares.
    """
    votes, winner, runner_up = run_election(logits)
    voter_count = votes.sum(1, keepdim=True)
    winner_votes = _count_preferences(logits, winner).gather(1, runner_up)
    votes = votes.scatter(1, runner_up, voter_count - winner_votes).scatter(1, winner, winner_votes)
    scores = votes.float().clamp_min(_EPSILON).log() + _EPSILON * (_get_class_indices(logits) == winner)
    return scores.masked_fill(voter_count == 0, torch.nan)


def certify_election(logits: Tensor) -> Certificate:
    """The winners, and for each the number of voters that can change arbitrarily without changing it.

    The winner loses only if two other classes overtake it in the first round, or if one class both reaches the second
    round and wins it. One changed voter reduces the gap between two classes by at most 2, and the sum of the winner's
    gaps to two other classes by at most 3. Abstaining, or ceasing to abstain, reduces them by less.
    """
    votes, winner, runner_up = run_election(logits)
    voter_count, classes = votes.sum(1, keepdim=True), _get_class_indices(logits)
    if not is_traced() and (voter_count == 0).any():
        raise InputError(
            f"all {logits.shape[1]} votes on image {int(voter_count.argmin())} of the batch are invalid; "
            "check the image and the classifier's weights for NaN and inf"
        )

    def compute_gaps(leads: Tensor, leader: Tensor) -> Tensor:
        """By how much each lead must fall until that class ranks above ``leader``."""
        return (leads + (leader < classes).long()).clamp_min(0)

    unreachable = 4 * logits.shape[1]
    final_gaps = compute_gaps(2 * _count_preferences(logits, winner) - voter_count, winner)
    entry_gaps = compute_gaps(votes.gather(1, runner_up) - votes, runner_up)
    costs = (final_gaps.maximum(entry_gaps).scatter(1, winner, unreachable).amin(1) + 1) // 2
    gaps = compute_gaps(votes.gather(1, winner) - votes, winner).scatter(1, winner, unreachable)
    gaps = gaps.topk(2, largest=False).values
    elimination_costs = torch.maximum((gaps.amax(1) + 1) // 2, (gaps.sum(1) + 2) // 3)
    return Certificate(winner[:, 0], costs.minimum(elimination_costs) - 1)
