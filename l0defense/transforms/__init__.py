"""Real orthonormal bases in one to three dimensions, global or blockwise."""

from l0defense.transforms.basis import TRANSFORMS, Basis, get_axis_matrix
from l0defense.transforms.blocks import apply_blockwise

__all__ = ["TRANSFORMS", "Basis", "apply_blockwise", "get_axis_matrix"]
