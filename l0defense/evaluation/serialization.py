"""Results files: versioned JSON, and the conversion between typed results and plain records."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from l0defense.evaluation.results import EvaluationResult
from l0defense.utils.errors import InputError
from l0defense.utils.files import PathLike, check_format_version, check_overwrite, write_atomically

FORMAT_VERSION = 3
KIND = "l0defense results"

type Record = dict[str, Any]


def convert_to_record(result: EvaluationResult) -> Record:
    return msgspec.to_builtins(result)


def parse_records(records: Any, source: object = "records") -> list[EvaluationResult]:
    """Validate plain records. ``source`` names them in the error message."""
    try:
        return msgspec.convert(records, list[EvaluationResult])
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: invalid evaluation results ({error})") from error


def save_results(records: Sequence[Record], path: PathLike, *, overwrite: bool = False) -> None:
    """Write the ``record`` of one or more reports."""
    check_overwrite(path, overwrite)
    parse_records(list(records))
    document = {"kind": KIND, "format_version": FORMAT_VERSION, "evaluations": list(records)}
    write_atomically(path, json.dumps(document, allow_nan=False).encode())


def load_results(path: PathLike) -> list[Record]:
    """Read and validate a results file of any format version, as records of the current one."""
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated, or is not JSON ({error})") from error
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise InputError(f"{path} is not an l0defense results file; name the results.json that evaluate wrote")
    check_format_version(path, document.get("format_version"), FORMAT_VERSION)
    records: Any = document.get("evaluations")
    if document["format_version"] == 1 and isinstance(records, list):
        records = [record | {"patches": []} if isinstance(record, dict) else record for record in records]
    parse_records(records, path)
    return records
