"""Input encodings for a classifier. Neither module is a defence."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from l0defense.utils.validation import validate_integer, validate_levels


def _split_into_cells(x: Tensor, side: int) -> Tensor:
    """Images as ``(N, rows of cells, columns of cells, C, side * side)``, padded with zeros."""
    rows, columns = (-length % side for length in x.shape[2:])
    x = functional.pad(x, (0, columns, 0, rows)) if rows or columns else x
    return x.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 1, 3, 5).flatten(4).contiguous()


class Cells(nn.Module):
    """``nn.PixelUnshuffle`` for images of any size, with a channels-last result."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = validate_integer("side", side, 1)

    def forward(self, x: Tensor) -> Tensor:
        return _split_into_cells(x, self.side).flatten(3).permute(0, 3, 1, 2)


class Thermometer(nn.Module):
    """Turns each channel into one plane per step between levels (Buckman et al. 2018).

    A plane rises from 0 to 1 over its step, so behind ``Quantize`` it indicates whether a value is at or above that
    level. Implements ``DiscreteInput``.

    Args:
        levels: As for ``Quantize``.
        side: Fuse ``Cells(side)`` into the encoding, which avoids a copy of the planes.
    """

    def __init__(self, levels: int | Sequence[float], side: int = 1) -> None:
        super().__init__()
        self.levels, self.side = validate_levels(levels), validate_integer("side", side, 1)
        knots = torch.tensor(self.levels)[:, None].repeat(1, side * side)
        self.starts, self.widths = (nn.Buffer(x, persistent=False) for x in (knots[:-1].clone(), knots.diff(dim=0)))

    def forward(self, x: Tensor) -> Tensor:
        planes = (_split_into_cells(x, self.side).unsqueeze(4) - self.starts).div_(self.widths)
        # Rounded values lie on the corners of the ramps, where the gradient of clamp is zero in some torch versions.
        planes = planes.maximum(planes.new_zeros(())).minimum(planes.new_ones(()))
        return planes.flatten(3).permute(0, 3, 1, 2)

    @contextmanager
    def record_encodings(self) -> Iterator[list[tuple[torch.Size, Tensor]]]:
        calls: list[tuple[torch.Size, Tensor]] = []

        def record_call(_: nn.Module, inputs: tuple[Tensor, ...], encoding: Tensor) -> Tensor:
            calls.append((inputs[0].shape[1:], encoding.detach().requires_grad_()))
            return calls[-1][1]

        with self.register_forward_hook(record_call):
            yield calls

    def group_by_step(self, encoding: Tensor) -> Tensor:
        """The output, or its gradient, as ``(N, cells and channels, steps, values in a cell)``."""
        return encoding.permute(0, 2, 3, 1).reshape(len(encoding), -1, *self.starts.shape)

    def get_value_indices(self, image_shape: Sequence[int]) -> Tensor:
        """For an image of this shape, the flat index of each value within one step of :meth:`group_by_step`."""
        numbers = torch.arange(1, torch.Size(image_shape).numel() + 1, device=self.starts.device)
        return (
            _split_into_cells(numbers.view(1, *image_shape), self.side)
            .flatten()
            .argsort()[-len(numbers) :]
            .view(*image_shape)
        )

    def extra_repr(self) -> str:
        return f"levels={self.levels}, side={self.side}"
