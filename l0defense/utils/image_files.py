"""Listing image files."""

import logging
import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

logger = logging.getLogger(__name__)

SUFFIXES_BY_FORMAT = {
    "PNG": (".png", ".apng"),
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "TIFF": (".tif", ".tiff"),
    "WebP": (".webp",),
    "AVIF": (".avif",),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "JPEG2000": (".jp2", ".j2k", ".j2c", ".jpf", ".jpx"),
}
_SUFFIXES = {suffix for suffixes in SUFFIXES_BY_FORMAT.values() for suffix in suffixes}
_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}


def _is_visible(name: str) -> bool:
    """False for hidden files and for those that file managers create."""
    return name[0] != "." and name.lower() not in _SYSTEM_NAMES


def list_entries(directory: Path) -> list[Path]:
    """The visible entries of ``directory``, sorted by name."""
    return [directory / name for name in sorted(filter(_is_visible, os.listdir(directory)))]


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_entries(directory) if path.is_dir()]


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file below ``directory``, in sorted order. Symbolic links are followed unless they form a cycle."""
    resolved = directory.resolve()
    if any(ancestor.is_relative_to(resolved) for ancestor in ancestors):
        return
    for path in list_entries(directory):
        if path.is_dir():
            yield from walk_files(path, ancestors | {resolved})
        else:
            yield path


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def contains_images(directory: Path) -> bool:
    """Whether there is an image at any depth. The direct entries are tried first, because that needs no sorting."""
    entries = (Path(name) for name in os.listdir(directory) if _is_visible(name))
    return any(map(has_image_suffix, chain(entries, walk_files(directory))))


def log_ignored_paths(paths: Sequence[Path], reason: str) -> None:
    """Log up to five ``paths`` of each suffix, and the number of the others."""
    by_suffix: dict[str, list[Path]] = {}
    for path in paths:
        by_suffix.setdefault(path.suffix.lower(), []).append(path)
    for group in by_suffix.values():
        remainder = f" and {len(group) - 5} more" if len(group) > 5 else ""
        logger.warning("Ignored %s%s: %s", ", ".join(map(str, group[:5])), remainder, reason)


def select_images(paths: Sequence[Path]) -> list[Path]:
    """The ``paths`` that have an image suffix. The others are logged."""
    log_ignored_paths([path for path in paths if not has_image_suffix(path)], "not a supported image suffix")
    return [path for path in paths if has_image_suffix(path)]
