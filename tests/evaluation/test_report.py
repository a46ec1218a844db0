import pytest
import torch

from l0defense.utils.errors import InputError


def test_each_threat_has_its_result_and_exact_images(evaluate_quickly, sum_model, images):
    report = evaluate_quickly(sum_model, pixels=[1, 3], linf=0.05, attacker="both", batch_size=2)
    assert [report.get_result(pixels=1).accuracy, report.get_result(linf=0.05).accuracy] == [0.6, 0.4]
    sets = {item.name: item for item in report.iterate_adversarials()}
    assert [item.attacker for item in sets.values()] == ["adaptive"] * 3 + ["unaware"] * 3
    assert torch.equal(sets["adaptive, 1 pixel"].images, report.get_adversarials(pixels=1))
    for item in sets.values():
        assert item.threat.to_threat().contains(images, item.images, (0, 1)).all()
        assert torch.equal(sum_model(item.images).argmax(1), item.predictions)


@pytest.mark.parametrize("threat", [{}, {"pixels": 2}, {"l2": 1}, {"pixels": 0, "linf": 0.1}])
def test_unknown_threat_lists_the_evaluated_ones(evaluate_quickly, sum_model, images, threat):
    with pytest.raises(InputError, match="choose one of pixels=0, pixels=5"):
        evaluate_quickly(sum_model, pixels=[0, 5]).get_result(**threat)
