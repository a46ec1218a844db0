import base64
import html
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

import l0defense as l0
from l0defense.evaluation.results import CRASHED
from l0defense.report.gallery import create_gallery, draw_outline
from l0defense.report.page import render_page
from l0defense.report.verdict import list_verdict_sentences
from l0defense.utils.errors import InputError


def get_verdict(result):
    return " ".join(list_verdict_sentences(result))


def test_verdict_separates_upper_bounds_from_proofs(create_result):
    attacked = get_verdict(create_result())
    assert "up to 3 pixels, at most 41.7% (5 of 12)" in attacked and "Nothing is proved" in attacked
    bracketed = create_result(radii=[-1] * 9 + [3] * 3)
    assert re.search(r"at most 41.7%.*At least 25.0% \(3 of 12\) are proved", get_verdict(bracketed))
    assert "exactly 41.7%" in get_verdict(create_result(radii=[-1] * 7 + [3] * 5))
    bracketed.adaptive = []
    assert "at least 25.0%" in get_verdict(bracketed) and "at most" not in get_verdict(bracketed)


def test_verdict_names_what_weakens_a_figure(create_result):
    assert "targeted" in get_verdict(create_result(is_targeted=True))
    result = create_result(has_unaware=True)
    result.adaptive[-1].outcomes[0] = CRASHED
    assert "may be higher" in get_verdict(result)
    result.adaptive = []
    assert "does not show robustness" in get_verdict(result) and "at most" not in get_verdict(result)


def test_verdict_states_the_median_budget(create_result):
    assert "With 4 pixels changed, at least half" in get_verdict(create_result(breaking_budgets=[4] * 6 + [None] * 6))
    assert "fewer than half" in get_verdict(create_result(breaking_budgets=[4] * 5 + [None] * 7))


def test_verdict_claims_nothing_further_at_zero_accuracy(create_result):
    result = create_result()
    result.adaptive[-1].accuracy = 0.0
    assert get_verdict(result).endswith("no image stays correct.")


def test_page_opens_with_the_verdict_and_folds_attacks_that_broke_nothing(create_result):
    result = create_result("<script>")
    stages = result.adaptive[-1].stages
    next(stage for stage in stages if not stage.broken).errors.append("RuntimeError")
    result.adaptive = result.adaptive[-1:]
    page = render_page([result])
    assert "<script>" not in page and page.index("at most 41.7%") < page.index("<table")
    (folded,) = re.findall(r"<details>.*?</details>", page, re.S)
    assert any(stage.broken for stage in stages) and "same images" not in page
    for stage in stages:
        cell = f">{html.escape(stage.name).replace('&#x27;', '&#39;')}<"
        assert cell in page and (cell in folded) == (not stage.broken and not stage.errors)


def test_page_has_the_curve_and_warns_of_different_images(create_result):
    other = create_result("other", breaking_budgets=[0] * 5 + [4] * 7)
    other.labels.reverse()
    page = render_page([create_result(), other])
    assert "not all measured on the same images" in page and "broke nothing in the search for the smallest" in page


def test_misclassified_example_is_not_called_corrected(create_result):
    result = create_result()
    items = create_gallery(result)
    assert [item.is_correct for item in items] == [x.prediction == result.labels[x.index] for x in result.examples]
    assert {item.is_correct for item in items} == {True, False}
    for item in items:
        text = " ".join([item.outcome, *(image.caption for image in item.images)])
        assert ("correct" in text) == item.is_correct and ("misclassified as" in text) != item.is_correct
        assert item.images[1].overlay and item.images[-1].caption == "output of the defence"


@pytest.mark.parametrize("shape", [(28, 28), (100, 224), (900, 1200)])
def test_outline_surrounds_the_changed_pixel_without_covering_it(shape):
    mask = np.zeros(shape, bool)
    mask[shape[0] // 2, shape[1] // 4] = True
    alpha = np.array(draw_outline(mask).convert("RGBA"))[..., 3]
    centre = (np.argwhere(mask)[0] + 0.5) / shape * alpha.shape
    marked = np.argwhere(alpha)
    assert marked.mean(0) + 0.5 == pytest.approx(centre, abs=1) and np.ptp(marked, axis=0).min() > 20
    assert alpha[tuple(centre.astype(int))] == 0


def test_changed_pixels_are_counted_at_full_size(create_sum_model):
    images = torch.zeros(1, 1, 4, 600)
    report = l0.evaluate(create_sum_model(2400, 2.5), images, [0], pixels=3, preset="quick")
    (item,) = create_gallery(report.result)
    mask = Image.open(io.BytesIO(base64.b64decode(report.result.examples[0].images["changed"])))
    assert np.array_equal(mask, (report.adversarials != images)[0, 0])
    assert [image.caption for image in item.images] == ["original", "attacked: 3 changed pixels"]


def test_dense_change_is_amplified_instead_of_outlined(create_sum_model):
    report = l0.evaluate(create_sum_model(36, 0.3), torch.zeros(1, 1, 6, 6), [0], linf=0.02, preset="quick")
    _, attacked, change = create_gallery(report.result)[0].images
    assert attacked.overlay is None and Image.open(io.BytesIO(base64.b64decode(change.png))).getextrema()[1] == 255


def test_damaged_example_names_the_model(create_result):
    result = create_result()
    result.examples[0].images["attacked"] = "AAAA"
    with pytest.raises(InputError, match="example image of net"):
        create_gallery(result)
