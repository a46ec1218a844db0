"""Atomic writes and output checks: a killed process or a full disk never damages an existing file."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from l0defense.utils.errors import InputError

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace ``path`` with ``content`` in one step, or leave it as it was."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def check_overwrite(path: PathLike, overwrite: bool, option: str = "overwrite=True") -> None:
    if Path(path).exists() and not overwrite:
        raise FileExistsError(f"{path} exists; choose another path, or pass {option} to replace it")


def check_output_writable(path: PathLike, overwrite: bool) -> None:
    """Raise now if ``path`` could not, or should not, be written later."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory; name a file")
    check_overwrite(path, overwrite, "--overwrite")
    check_directory_writable(path.parent)


def check_directory_writable(directory: Path) -> None:
    """Create ``directory``, and raise now if files could not be written in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(f"cannot write in {directory}: {error.strerror}; choose another output") from error


@contextmanager
def lock_output(path: PathLike) -> Iterator[None]:
    """Hold an exclusive lock on the output ``path``, or raise if another run holds it.

    The operating system releases the lock when the process ends, so a killed run leaves no stale lock.
    """
    path = Path(path)
    check_directory_writable(path.parent)
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        lock = FileLock(lock_path, blocking=False).acquire()
    except Timeout as error:
        raise FileExistsError(f"another run is writing {path}; wait for it, or choose another output") from error
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot unlink an open file, and filelock removes it there.
                lock_path.unlink()


def check_format_version(path: PathLike, version: object, latest_version: int) -> None:
    """Raise unless this release reads that format version."""
    if not isinstance(version, int) or not 1 <= version <= latest_version:
        raise InputError(
            f"{path} has format version {version!r} and this release reads up to {latest_version}; upgrade l0defense"
        )
