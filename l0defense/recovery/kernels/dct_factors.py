"""The orthonormal DCT-II as a product of plane rotations and small dense blocks (Wang 1984, Plonka and Tasche 2005).

A DCT-II of even length is a DCT-II and a DCT-IV of half the length, and a DCT-IV is two DCT-II of half its length.
Every factor is orthogonal, so the product is as accurate as the dense matrix.
"""

from typing import NamedTuple

import numpy as np

_BUTTERFLY = np.sqrt(0.5) * np.array([[1.0, 1.0], [1.0, -1.0]])
Factor = tuple[list[int], np.ndarray]  # Replaces the values in these slots by the matrix times them.


class Factorization(NamedTuple):
    """Input ``i`` starts in slot ``i``. After the three lists of factors, output ``i`` is in ``output_slots[i]``."""

    first_rotations: list[Factor]
    blocks: list[Factor]
    last_rotations: list[Factor]
    output_slots: list[int]

    def transpose(self) -> "Factorization":
        """Return the inverse transform."""
        new_slots = np.argsort(self.output_slots).tolist()

        def transpose_factors(factors: list[Factor]) -> list[Factor]:
            return [([new_slots[slot] for slot in slots], matrix.T) for slots, matrix in reversed(factors)]

        first, blocks, last = map(transpose_factors, (self.last_rotations, self.blocks, self.first_rotations))
        return Factorization(first, blocks, last, new_slots)


def _compute_block(length: int, frequency_offset: float) -> np.ndarray:
    """Return the matrix of the DCT-II if ``frequency_offset`` is 0, and of the DCT-IV if it is 0.5."""
    matrix = np.cos(np.pi / length * np.outer(np.arange(length) + frequency_offset, np.arange(length) + 0.5))
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def factorize_dct(length: int, max_block_size: int, fold_odd_blocks: bool = False) -> Factorization:
    """Halve ``length`` until it is odd or at most ``max_block_size``, which gives the size of all blocks.

    ``fold_odd_blocks`` splits a DCT-II of odd length once more, into two blocks of unequal size.
    """
    result = Factorization([], [], [], [])

    def split(slots: list[int], is_type_four: bool) -> list[int]:
        half = len(slots) // 2
        if fold_odd_blocks and len(slots) % 2 and half and not is_type_four:
            head, tail, outputs = slots[: half + 1], slots[:half:-1], list(slots)
            matrix = _compute_block(len(slots), 0) * np.where(np.arange(len(slots)) == half, 1, np.sqrt(2))
            result.first_rotations.extend((list(pair), _BUTTERFLY) for pair in zip(head, tail, strict=False))
            result.blocks.extend([(head, matrix[0::2, : half + 1]), (tail, matrix[1::2, :half])])
            outputs[0::2], outputs[1::2] = head, tail
            return outputs
        if len(slots) % 2 or len(slots) <= max_block_size:
            result.blocks.append((slots, _compute_block(len(slots), is_type_four / 2)))
            return slots
        head, tail, outputs = slots[:half], slots[: half - 1 : -1], list(slots)
        for j, pair in enumerate(zip(head, tail, strict=True)):
            angle, sign = np.pi * (2 * j + 1) / (4 * len(slots)), (-1) ** j
            rotation = np.array([[np.cos(angle), np.sin(angle)], [sign * np.sin(angle), -sign * np.cos(angle)]])
            result.first_rotations.append((list(pair), rotation if is_type_four else _BUTTERFLY))
        head, tail = split(head, False), split(tail, not is_type_four)
        if not is_type_four:
            outputs[0::2], outputs[1::2] = head, tail
            return outputs
        pairs = [[head[k], tail[half - k]] for k in range(1, half)]
        result.last_rotations.extend((pair, _BUTTERFLY) for pair in pairs)
        return [head[0], *(slot for pair in pairs for slot in pair), tail[0]]

    result.output_slots.extend(split(list(range(length)), False))
    return result
