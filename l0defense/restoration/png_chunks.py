"""The PNG chunks that define a colour space without an ICC profile. libvips neither reads nor writes them."""

import struct
import zlib
from collections.abc import Mapping
from typing import Any

_HEADER_LENGTH = 33  # The signature and the IHDR chunk.
_FIXED_POINT_SCALE = 100_000


def _encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def _encode_fixed_point(*values: float) -> bytes:
    return struct.pack(f">{len(values)}I", *(round(value * _FIXED_POINT_SCALE) for value in values))


def insert_color_chunks(png: bytes, metadata: Mapping[Any, Any]) -> bytes:
    """Add the gAMA, cHRM and sRGB chunks that Pillow parsed into ``metadata``.

    A text chunk can have the same key, so each value's type is checked.
    """
    chunks = b""
    if isinstance(gamma := metadata.get("gamma"), float):
        chunks += _encode_chunk(b"gAMA", _encode_fixed_point(gamma))
    if isinstance(chromaticities := metadata.get("chromaticity"), tuple):
        chunks += _encode_chunk(b"cHRM", _encode_fixed_point(*chromaticities))
    if isinstance(rendering_intent := metadata.get("srgb"), int):
        chunks += _encode_chunk(b"sRGB", bytes([rendering_intent]))
    return png[:_HEADER_LENGTH] + chunks + png[_HEADER_LENGTH:]
