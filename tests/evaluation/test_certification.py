import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense.evaluation.certificates import CertificateViolationError
from l0defense.protocols import Certificate
from l0defense.utils.errors import InputError


class CertifiedSum(nn.Module):
    """Certifies ``sum_model``: one pixel changes the sum by at most 1. A positive ``excess`` is unsound."""

    certified_norm = "pixel"

    def __init__(self, net, excess=0):
        super().__init__()
        self.net, self.excess = net, excess

    def forward(self, x):
        return self.net(x)

    def certify(self, images):
        radii = (images.sum((1, 2, 3)) - 4).abs().floor().long()
        return Certificate(self(images).argmax(1), radii + self.excess)


def test_certify_reports_radii_and_accuracy_at_each_budget(sum_model, images):
    report = l0.certify(CertifiedSum(sum_model), images, [0] * 5, pixels=[0, 2], patch=1, batch_size=2)
    assert report.radii.tolist() == [0, 1, 2, 3, -1] and report.median_radius == 1
    assert [score.accuracy for score in report.result.certified.budgets] == [0.8, 0.4, 0.6]
    assert (report.clean_accuracy, report.certified_accuracy) == (0.8, 0.4)
    assert l0.certify(CertifiedSum(sum_model), images, [0] * 5, patch=2).certified_accuracy == 0


def test_certify_resumes_from_the_journal(sum_model, images, tmp_path, monkeypatch):
    model = CertifiedSum(sum_model)
    expected = l0.certify(model, images, [0] * 5, journal=tmp_path).radii
    monkeypatch.setattr(Certificate, "_asdict", lambda _: pytest.fail("a batch was certified again"))
    assert torch.equal(l0.certify(model, images, [0] * 5, journal=tmp_path).radii, expected)


def test_model_without_a_valid_certificate_names_the_alternative(sum_model, images):
    with pytest.raises(InputError, match=r"no certificate.*PartitionVote.*evaluate"):
        l0.certify(sum_model, images, [0] * 5)
    with pytest.raises(InputError, match="void the certificate"):
        l0.certify(nn.Sequential(l0.Median(), CertifiedSum(sum_model)), images, [0] * 5)


@pytest.mark.parametrize(("audit", "attacked_count"), [(False, 2), (True, 4)])
def test_evaluate_skips_certified_images_unless_audited(evaluate_quickly, sum_model, audit, attacked_count):
    report = evaluate_quickly(CertifiedSum(sum_model), audit=audit)
    assert report.certified_accuracy == report.robust_accuracy == 0.4
    assert report.result.adaptive[0].stages[0].attacked == attacked_count


def test_certificate_does_not_cover_a_dense_threat(evaluate_quickly, sum_model):
    report = evaluate_quickly(CertifiedSum(sum_model), linf=0.5)
    assert report.certified_accuracy == report.robust_accuracy == 0


def test_broken_certificate_is_fatal(evaluate_quickly, sum_model):
    with pytest.raises(CertificateViolationError, match="image 1 of batch 0 has a certified radius of 2"):
        evaluate_quickly(CertifiedSum(sum_model, excess=1), audit=True)


def test_vote_is_attacked_through_its_surrogate(evaluate_quickly, apply):
    def classify(x):
        lead = 8 * (0.5 - x.mean((1, 2, 3)))
        return torch.stack([lead, -lead], 1)

    model, x = l0.PartitionVote(apply(classify), 3), torch.full((2, 1, 3, 3), 0.2)
    report = evaluate_quickly(model, x, pixels=[4, 5], audit=True)
    assert report.radii.tolist() == [4, 4] and [run.accuracy for run in report.result.adaptive] == [1, 0]
    assert report.result.adaptive[1].stages[0].broken == 2 and report.warnings == []
