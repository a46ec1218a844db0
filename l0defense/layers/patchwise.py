"""The defence against one pasted patch."""

import torch
from torch import Tensor

from l0defense.layers.base import Defence
from l0defense.layers.sparse import Compress
from l0defense.recovery.iht import Recovery
from l0defense.recovery.inpainting import get_coefficient_count
from l0defense.recovery.patch_search import SeedWindow, compute_roughness, find_seed_window
from l0defense.recovery.patchwise import run_exhaustive_search, run_fast_search
from l0defense.recovery.signals import apply_batched, apply_where, check_unit_range
from l0defense.utils.errors import InputError
from l0defense.utils.tracing import is_traced
from l0defense.utils.validation import (
    MAX_ITERATION_COUNT,
    MAX_PATCH_SIZE,
    validate_choice,
    validate_integer,
    validate_number,
)


class PatchwiseIHT(Defence):
    """Locates one contiguous patch in each image and inpaints it.

    Pixels outside the patch are unchanged, and so is an image whose :meth:`score` is below ``threshold``.

    Args:
        size: The side of the largest patch, in pixels. At most 4,096.
        threshold: The minimum score of an image that is treated as patched. The default suits photographs.
            At 0 a region of every image is inpainted, as in the paper.
        search: ``"fast"`` finds the patch by its roughness and fits a mask to it. ``"exhaustive"`` is the
            paper's: IHT in every window, keeping the sparsest result.
        stride: The step between the exhaustive search's windows. By default an eighth of ``size``.
        share: The fraction of the DCT coefficients that inpainting keeps.
        iterations: The iteration count of inpainting. At most 100,000.

    Shape:
        - Input: ``(N, C, H, W)`` or ``(C, H, W)``, with values in [0, 1].
        - Output: the shape and dtype of the input.

    >>> image = torch.full((3, 64, 64), 0.5)
    >>> image[:, 10:30, 20:40] = torch.rand(3, 20, 20)
    >>> torch.allclose(PatchwiseIHT(20)(image), torch.tensor(0.5))
    True
    """

    def __init__(
        self,
        size: int,
        *,
        threshold: float = 0.068,
        search: str = "fast",
        stride: int | None = None,
        share: float = 0.05,
        iterations: int = 10,
    ) -> None:
        super().__init__()
        self.size = validate_integer("size", size, 1, MAX_PATCH_SIZE)
        self.threshold = validate_number("threshold", threshold, 0, 1)
        self.search: str = validate_choice("search", search, ("fast", "exhaustive"))
        self.stride = stride if stride is None else validate_integer("stride", stride, 1, MAX_PATCH_SIZE)
        self.share = validate_number("share", share, 0, 1)
        self.iterations = validate_integer("iterations", iterations, 1, MAX_ITERATION_COUNT)

    def _find_seed_window(self, x: Tensor) -> tuple[Tensor, SeedWindow]:
        x = check_unit_range(x, "PatchwiseIHT")
        roughness = compute_roughness(x)
        return roughness, find_seed_window(roughness, self.size)

    def _inpaint_patch(self, x: Tensor, roughness: Tensor, *seed: Tensor) -> list[Tensor]:
        if self.search == "fast":
            return run_fast_search(x, roughness, SeedWindow(*seed), self.size, self.share, self.iterations)
        if is_traced():  # The loop over the images would be unrolled for one batch size.
            raise InputError("search='exhaustive' cannot be exported or traced; choose search='fast'")
        return run_exhaustive_search(x, self.size, self.stride or max(1, self.size // 8), self.share, self.iterations)

    def _remove_patch(self, x: Tensor) -> list[Tensor]:
        roughness, seed = self._find_seed_window(x)
        unchanged = [x, torch.zeros_like(roughness, dtype=torch.bool)]
        return apply_where(seed.score >= self.threshold, self._inpaint_patch, [x, roughness, *seed], unchanged)

    def score(self, x: Tensor) -> Tensor:
        """Return the detection score ``(N,)``: the highest mean sparse-DCT residual over small square windows."""
        return apply_batched(lambda batch: [self._find_seed_window(batch)[1].score], x, dims=2)[0]

    def forward(self, x: Tensor) -> Tensor:
        return apply_batched(self._remove_patch, x, dims=2)[0]

    def recover(self, x: Tensor) -> Recovery:
        """Return the output of ``forward``, its largest coefficients and the mask of the inpainted region."""

        def recover_batch(batch: Tensor) -> Recovery:
            signal, mask = self._remove_patch(batch)
            return Recovery(
                signal, Compress(get_coefficient_count(batch, self.share)).recover(signal).coefficients, mask
            )

        return Recovery(*apply_batched(recover_batch, x, dims=2))
