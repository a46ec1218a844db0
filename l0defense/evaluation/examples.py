"""A few attacked images as PNG data for the report."""

import base64
import io

import torch
from PIL import Image
from torch import Tensor

from l0defense.evaluation.adversarials import AdversarialStore
from l0defense.evaluation.introspection import trace_calls
from l0defense.evaluation.model_under_attack import ModelUnderAttack
from l0defense.evaluation.results import Example
from l0defense.protocols import Recovering
from l0defense.threats import Bounds

EXAMPLE_COUNT = 6
THUMBNAIL_SIZE = (224, 224)


def create_examples(store: AdversarialStore, model: ModelUnderAttack, targets: Tensor | None) -> list[Example]:
    """From the first batch: mostly images that the attack broke, and some that it did not."""
    rows, (perturbed, predictions) = store.inputs.slices[0], store.load_worst_case_batch(0)
    clean, labels = store.inputs.load_images(rows), store.inputs.labels[rows]
    before, after = store.batches[0].clean.classes, predictions
    if not store.adaptive:
        state = store.batches[0].unaware[-1].state
        before, after = state.clean.classes, state.attacked.classes
    correct = (before == labels).nonzero()[:, 0].tolist()
    is_broken = after != labels if targets is None else (after == targets[rows]) & (after != labels)
    broken = [index for index in correct if is_broken[index]]
    robust = [index for index in correct if index not in broken][: EXAMPLE_COUNT // 3 if store.adaptive else 0]
    return [
        Example(
            index=index,
            prediction=int(predictions[index]),
            images=_render_example(model, clean[index], perturbed[index].to(clean.device)),
        )
        for index in list(dict.fromkeys(broken[: EXAMPLE_COUNT - len(robust)] + robust + correct))[:EXAMPLE_COUNT]
    ]


def encode_png(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _encode_thumbnail(image: Tensor, bounds: Bounds = (0, 1)) -> str:
    values = ((image.float() - bounds[0]) / (bounds[1] - bounds[0])).nan_to_num(0.0).clamp(0, 1).mul(255).round()
    thumbnail = Image.fromarray(values.byte().permute(1, 2, 0).squeeze(2).cpu().numpy())
    thumbnail.thumbnail(THUMBNAIL_SIZE)
    return encode_png(thumbnail)


@torch.no_grad()
def _render_example(model: ModelUnderAttack, clean: Tensor, attacked: Tensor) -> dict[str, str]:
    """Both images, the mask of their differences and, for a defence layer that comes first, its mask and output."""
    if clean.ndim != 3 or len(clean) not in (1, 3):
        return {}
    images = {"original": _encode_thumbnail(clean, model.bounds), "attacked": _encode_thumbnail(attacked, model.bounds)}
    images["changed"] = encode_png(Image.fromarray((clean != attacked).any(0).cpu().numpy()))  # At full size.
    for call in trace_calls(model.defended.module, attacked[None], model.defended.defences[:1])[:1]:
        if torch.equal(call.input_values[0], attacked) and call.output.shape[1:] == attacked.shape:
            if isinstance(call.module, Recovering):
                images["flagged"] = _encode_thumbnail(call.module.recover(call.input_values).mask[0])
            images["corrected"] = _encode_thumbnail(call.module(call.input_values)[0], model.bounds)
    return images
