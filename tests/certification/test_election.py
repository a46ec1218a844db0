import itertools
import math
from collections import Counter

import pytest
import torch

from l0defense.certification.election import certify_election, compute_election_scores
from l0defense.utils.errors import InputError


def elect_reference(ballots, class_count):
    """The winner among rankings, where None abstains. None if all abstain."""
    rankings = [ballot for ballot in ballots if ballot is not None]
    if not rankings:
        return None
    votes = Counter(ranking[0] for ranking in rankings)
    lower, higher = sorted(sorted(range(class_count), key=lambda label: (-votes[label], label))[:2])
    lower_votes = sum(ranking.index(lower) < ranking.index(higher) for ranking in rankings)
    return lower if 2 * lower_votes >= len(rankings) else higher


def convert_to_logits(ballot, class_count):
    if ballot is None:
        return [1.0] * (class_count - 1) + [math.nan]
    return [-float(ballot.index(label)) for label in range(class_count)]


@pytest.mark.parametrize(("class_count", "voter_count"), [(2, 1), (2, 8), (2, 9), (3, 6), (3, 7), (4, 3)])
def test_radii_against_exhaustive_search_over_all_profiles(class_count, voter_count):
    ballots = [*itertools.permutations(range(class_count)), None]
    profiles = list(itertools.combinations_with_replacement(range(len(ballots)), voter_count))
    winners = [elect_reference([ballots[index] for index in profile], class_count) for profile in profiles]
    winners = torch.tensor([-1 if winner is None else winner for winner in winners])
    profiles = torch.tensor(profiles)
    histograms = torch.nn.functional.one_hot(profiles).sum(1).float()
    changed_voters = torch.cdist(histograms, histograms, p=1) / 2
    exact_radii = changed_voters.masked_fill(winners[:, None] == winners, math.inf).amin(1).long()[:-1] - 1
    logits = torch.tensor([convert_to_logits(ballot, class_count) for ballot in ballots])[profiles[:-1]]

    predictions, radii = certify_election(logits)

    assert torch.equal(predictions, winners[:-1])
    assert torch.equal(compute_election_scores(logits).argmax(1), predictions)
    assert (radii >= 0).all()
    assert (radii <= exact_radii).all()
    assert (exact_radii - radii).max() <= (0 if class_count == 2 else 1)
    assert (radii == exact_radii).float().mean() > 0.98


def test_tied_and_infinite_logits_rank_the_lower_class_first():
    values = torch.tensor([-math.inf, 0.0, 1.0, math.inf])
    logits = values[torch.randint(4, (500, 5, 4))]
    rankings = logits.argsort(dim=2, descending=True, stable=True)
    expected = certify_election(-rankings.argsort(2).float())
    assert expected.predictions.tolist() == [elect_reference(ballots, 4) for ballots in rankings.tolist()]
    torch.testing.assert_close(certify_election(logits), expected)
    scores = compute_election_scores(logits)
    assert torch.equal(scores == scores.amax(1, keepdim=True), torch.eye(4, dtype=torch.bool)[expected.predictions])


def test_second_preferences_increase_the_radius():
    ballots = [(2, 0, 1)] * 13 + [(0, 2, 1)] * 4 + [(1, 2, 0)] * 4
    logits = torch.tensor([[convert_to_logits(ballot, 3) for ballot in ballots]])
    assert certify_election(logits).radii.item() == 5  # Plurality certifies (13 - 4 - 1) // 2 = 4.


def test_election_without_valid_votes_has_no_winner():
    logits = torch.randn(2, 3, 4)
    logits[1, :, 2] = math.nan
    assert compute_election_scores(logits).isnan().sum(1).tolist() == [0, 4]
    with pytest.raises(InputError, match="all 3 votes on image 1"):
        certify_election(logits)
