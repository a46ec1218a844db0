"""``l0defense demo``."""

from pathlib import Path
from typing import Any

from l0defense import evaluate, load
from l0defense.data import SAMPLE, open_images
from l0defense.report.plots import plot_certificates, render_figure
from l0defense.report.tables import Table, format_percent
from l0defense.report.terminal import print_table
from l0defense.utils.files import check_output_writable, write_atomically
from l0defense.utils.validation import validate_integer

EXAMPLE_COUNT = 6
PNG_DESCRIPTION = "Drawn by l0defense demo"
NOTE = """\
Proved: a lower bound that holds for every attack.
Adaptive: an upper bound, from an attacker who knows the defence (quick preset; longer attacks go lower).
Unaware: JSMA with random targets on the bare classifier, as in the paper."""


def demo(pixels: int = 12, samples: int = 200, output: str = "demo.png", overwrite: bool = False) -> None:
    """Certify and attack the shipped models on Fashion-MNIST test images. Needs no network.

    Args:
        pixels: The attacker's budget.
        samples: The number of images, up to 200.
        output: The figure to write. An earlier figure from this command is replaced.
        overwrite: Also replace any other file at that path.
    """
    is_own_file = Path(output).is_file() and PNG_DESCRIPTION.encode() in Path(output).read_bytes()
    check_output_writable(output, overwrite or is_own_file)
    images = open_images(SAMPLE, "test").split(validate_integer("samples", samples, 1))[0]
    options: dict[str, Any] = {"pixels": pixels, "preset": "quick", "classes": images.classes}
    certified_model, paper_model = load("fashion-mnist-certified"), load("fashion-mnist-iht")
    models = {
        "Quantize, certified training": certified_model,
        "Quantize, adversarial training": load("fashion-mnist-robust"),
        "IHT, as in the paper": paper_model,
        "None": paper_model[1:],
    }
    reports = [
        evaluate(model, images, images.labels, attacker="both", name=name, progress=True, **options)
        for name, model in models.items()
    ]
    rows = []
    for name, report in zip(models, reports, strict=True):
        proved = report.certified_accuracy if report.result.certified else None
        accuracies = (report.clean_accuracy, proved, report.robust_accuracy, report.corrected_accuracy)
        rows.append([name, *map(format_percent, accuracies)])
    title = f"Accuracy on {len(images)} Fashion-MNIST test images, {pixels} pixels changed"
    print_table(Table(title, ["Defence", "Clean", "Proved", "Adaptive attacker", "Unaware attacker"], rows, NOTE))

    # The first certified images, followed by others if there are too few.
    examples = images.subset((reports[0].radii < pixels).byte().argsort(stable=True)[:EXAMPLE_COUNT])
    audit = evaluate(certified_model, examples, examples.labels, audit=True, **options)
    figure = plot_certificates(reports[0].result, audit.result, examples[:], audit.adversarials)
    write_atomically(output, render_figure(figure, "png", {"Description": PNG_DESCRIPTION}))
    print(f"Wrote {output}")
