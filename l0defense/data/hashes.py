"""Content hashes that identify the images on which a model or a patch was trained."""

import base64
import hashlib
from collections.abc import Buffer, Iterable

from l0defense.utils.errors import InputError

HASH_SIZE = 6  # Bytes. Against a million stored hashes, an unseen image matches with probability 4e-9.


def compute_digest(content: Buffer) -> bytes:
    return hashlib.sha256(content).digest()[:HASH_SIZE]


def encode_hashes(hashes: Iterable[bytes]) -> str:
    """The distinct ``hashes``, sorted and concatenated, in Base64."""
    return base64.b64encode(b"".join(sorted(set(hashes)))).decode()


def decode_hashes(text: str) -> set[bytes]:
    try:
        content = base64.b64decode(text, validate=True)
    except (ValueError, TypeError) as error:
        raise InputError(f"the stored image hashes are not Base64 ({error}); the file is damaged") from error
    return {content[start : start + HASH_SIZE] for start in range(0, len(content), HASH_SIZE)}
