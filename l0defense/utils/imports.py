"""Running the Python code that a command-line option names."""

import importlib
import runpy
from functools import cache, reduce
from pathlib import Path
from typing import Any

from l0defense.utils.errors import InputError


@cache
def _run_file(path: Path, content: bytes) -> dict[str, Any]:
    """Runs a file once for each ``content``. A second run would replace the classes that the first registered."""
    return runpy.run_path(str(path))


def import_user_code(location: str) -> dict[str, Any]:
    """The globals of ``FILE.py``, or of an importable module."""
    if location.endswith(".py"):
        if not (path := Path(location).expanduser()).is_file():
            raise FileNotFoundError(f"no Python file at {location}")
        return _run_file(path.resolve(), path.read_bytes())
    if not all(part.isidentifier() for part in location.split(".")):
        raise InputError(f"{location!r} is not a module name; name FILE.py or an importable module")
    try:
        return vars(importlib.import_module(location))
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {location!r} ({error}); name FILE.py or an importable module") from error


def import_object(name: str) -> Any:
    """The function or class that ``FILE.py:FUNCTION`` or ``MODULE:FUNCTION`` names."""
    location, _, function_name = name.rpartition(":")
    global_name, *attributes = function_name.split(".")
    namespace = import_user_code(location) if location else {}
    try:
        return reduce(getattr, attributes, namespace[global_name])
    except (KeyError, AttributeError) as error:
        raise InputError(f"cannot find the factory {name!r}; write FILE.py:FUNCTION or MODULE:FUNCTION") from error
