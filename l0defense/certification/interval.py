"""Certification of a quantized classifier by interval bounds on its logits."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.certification.templates import TemplateClassifier
from l0defense.layers import Quantize
from l0defense.layers.thermometer import Thermometer
from l0defense.protocols import Certificate
from l0defense.utils.errors import InputError
from l0defense.utils.modules import has_hooks
from l0defense.utils.registry import register_module
from l0defense.utils.tracing import is_traced


@register_module
class IntervalCertified(nn.Sequential):
    """A ``Quantize`` layer and a ``TemplateClassifier``, certified against changed pixels.

    ``t`` changed pixels keep each logit within ``t * pixel_bound`` of its value. The radius is the largest ``t`` at
    which the lower bound of the predicted class beats every other upper bound. Ties go to the lower class index.

    A slice is a plain ``nn.Sequential``, which has no certificate.

    Example:
        >>> model = IntervalCertified(Quantize(2), TemplateClassifier((1, 8, 8), 3, levels=2)).eval()
        >>> model.certify(torch.zeros(5, 1, 8, 8)).radii.shape
        torch.Size([5])
    """

    certified_norm = "pixel"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(list(self._modules.items())[index]))  # type: ignore[arg-type]
        return super().__getitem__(index)

    @torch.no_grad()
    def certify(self, images: Tensor) -> Certificate:
        """Each prediction, and the number of pixels that can take any value in [0, 1] without changing it."""
        classifier = self._validate_layers()
        self._check_exact_arithmetic(classifier, images)
        logits = self(images).double()
        if not is_traced() and (logits.isnan().any() or classifier.weight.amax().isnan()):
            raise InputError("the logits or the classifier's weights contain NaN; train or load the model again")
        highest, predictions = logits.max(-1, keepdim=True)
        classes = torch.arange(classifier.class_count, device=logits.device)
        margins, reduction_per_pixel = highest - logits, 2 * classifier.pixel_bound
        loses_tie = (classes < predictions) & (margins % reduction_per_pixel == 0)
        radii = (margins // reduction_per_pixel).long() - loses_tie.long()
        pixel_count = math.prod(classifier.image_shape[1:])
        return Certificate(predictions.squeeze(-1), radii.scatter(-1, predictions, pixel_count).amin(-1))

    def _validate_layers(self) -> TemplateClassifier:
        """Return the classifier. The types must match exactly, because a subclass can compute anything."""
        actual = [type(module) for _, module in self.named_modules(remove_duplicate=False)]
        if actual != [IntervalCertified, Quantize, TemplateClassifier, Thermometer]:
            raise InputError(
                f"the model consists of {', '.join(item.__name__ for item in actual)}, but the certificate holds only "
                "for IntervalCertified(Quantize, TemplateClassifier); restore these layers, or use evaluate"
            )
        for name, module in self.named_modules(prefix="model"):
            if has_hooks(module):
                raise InputError(f"{name} has a forward hook, which voids the certificate; remove it")
            if module.training:
                raise InputError(f"{name} is in training mode, which has no certificate; call model.eval()")
        return self[1]

    def _check_exact_arithmetic(self, classifier: TemplateClassifier, images: Tensor) -> None:
        for name, tensor in [("images", images), *classifier.named_parameters()]:
            if not isinstance(tensor, Tensor) or tensor.dtype != torch.float32:
                actual = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise InputError(f"{name} has type {actual}, but the certificate needs a torch.float32 tensor")
        encoding = classifier.encoder(images.new_tensor(self[0].levels).view(-1, 1, 1, 1))
        if not is_traced() and not ((encoding == 0) | (encoding == 1)).all():
            raise InputError(
                f"the classifier has no exact encoding of Quantize's levels={self[0].levels}; use its own "
                f"levels={classifier.levels}, and do not cast the model to another dtype"
            )
