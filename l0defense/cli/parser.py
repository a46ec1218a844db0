"""From a function's signature, a YAML config and the command line to keyword arguments."""

import argparse
import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from types import UnionType
from typing import Any, get_args

import yaml
from jsonargparse import ArgumentParser, Namespace

from l0defense.utils.errors import InputError

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_NODE_COUNT = 100_000


def list_builtin_configs() -> dict[str, Path]:
    """The training configs that come with the package, by name."""
    directory = Path(str(resources.files("l0defense.configs")))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def _get_settings_class(parameter: inspect.Parameter) -> Any:
    """The dataclass in the annotation of a parameter that is a group of options, or None."""
    types = get_args(parameter.annotation) if isinstance(parameter.annotation, UnionType) else [parameter.annotation]
    return next((candidate for candidate in types if dataclasses.is_dataclass(candidate)), None)


def _iterate_keys(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    """The dotted name and the line number of each mapping key and sequence item under ``node``."""
    if isinstance(node, yaml.MappingNode | yaml.SequenceNode):
        for index, item in enumerate(node.value):
            key, value = item if isinstance(node, yaml.MappingNode) else (None, item)
            name = f"{prefix}{index if key is None else key.value}"
            yield name, (key or value).start_mark.line + 1
            yield from _iterate_keys(value, f"{name}.")


def _compose_mapping(text: str, source: str) -> yaml.Node | None:
    """The YAML mapping in ``text``, or None if it is empty. A repeated key raises, because YAML keeps the last."""
    line_numbers: dict[str, int] = {}
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise InputError(f"{source} is not a YAML mapping; write one option a line, as in 'output: model'")
        for name, line_number in _iterate_keys(root):
            if name in line_numbers:
                raise InputError(
                    f"{source} repeats the key {name!r} on lines {line_numbers[name]} and {line_number}; merge them"
                )
            line_numbers[name] = line_number
            if len(line_numbers) > MAX_CONFIG_NODE_COUNT:
                raise InputError(f"{source} has more than {MAX_CONFIG_NODE_COUNT} values, which is the limit")
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error
    return root


def _read_config(name: str) -> str:
    path = list_builtin_configs().get(name, Path(name).expanduser())
    if not path.is_file():
        raise FileNotFoundError(f"no config at {name}; name a YAML file, or one of {', '.join(list_builtin_configs())}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{name} has {path.stat().st_size} bytes; the limit for a config is {MAX_CONFIG_BYTES}")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from error
    root = _compose_mapping(text, name)
    # jsonargparse first tries the text as a path, which needs ASCII in some locales. serialize escapes the rest.
    return "{}" if root is None else yaml.serialize(root)


def _join_option_values(arguments: Sequence[str], flags: set[str]) -> list[str]:
    """Rewrite ``--overwrite`` as ``--overwrite=true``, and ``--pixels 4 8`` as ``--pixels=[4, 8]``."""
    groups: list[list[str]] = []
    for argument in arguments:
        if argument.startswith("--") or argument == "-h" or not groups:
            groups.append([argument])
        else:
            groups[-1].append(argument)
    joined = []
    for option, *values in groups:
        if option.partition("=")[0] == "--defence":  # A bare name is a defence without options.
            option, *values = [*option.split("=", 1), *values]
            values = [v if v.startswith(("{", "[")) or v == "null" else json.dumps({"name": v}) for v in values]
        for value in (option.partition("=")[2], *values):
            if value.startswith("{") and value.endswith("}"):
                _compose_mapping(value, option.partition("=")[0])
        if "=" in option or option in ("-h", "--help") or len(values) == 1:
            joined += [option, *values]
        elif not values:
            joined.append(f"{option}=true" if option in flags else option)
        else:
            is_untyped = option.startswith("--defence.")  # No annotation converts these values, so YAML must.
            items = (v if is_untyped or v.startswith("{") else json.dumps(v, ensure_ascii=False) for v in values)
            joined.append(f"{option}=[{', '.join(items)}]")
    return joined


def _count_option_values(parameter: inspect.Parameter | None, following: Sequence[str]) -> int:
    """The maximum number of the ``following`` arguments that belong to the option of ``parameter``."""
    if parameter is None or "list[" in str(parameter.annotation):
        return len(following)
    return int(parameter.annotation is not bool or following[:1] in (["true"], ["false"]))


def _extract_paths(arguments: list[str], parameters: Mapping[str, inspect.Parameter]) -> tuple[list[str], list[str]]:
    """The positional arguments, wherever they do not follow an option that takes a list, and the other arguments."""
    paths, others, value_count = [], [], 0
    for index, argument in enumerate(arguments):
        if argument.startswith("--") or argument == "-h":
            parameter = parameters.get(argument.removeprefix("--"))
            value_count = 0 if "=" in argument else _count_option_values(parameter, arguments[index + 1 :])
        elif value_count:
            value_count -= 1
        else:
            paths.append(argument)
            continue
        others.append(argument)
    return paths, others


def parse_common_options(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The lists ``config`` and ``imports``, which every command takes, and the remaining arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config", action="append", default=[])
    parser.add_argument("--import", action="append", default=[], dest="imports")
    return parser.parse_known_args(arguments)


def parse_options(function: Callable[..., Any], command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments for ``function``. Options override those in ``--config``, whatever their order."""
    parser = ArgumentParser(
        prog=f"l0defense {command}",
        description=(inspect.getdoc(function) or "").partition("Args:")[0],
        exit_on_error=False,
        parser_mode="yaml",
        print_config=None,
    )
    parser.add_argument(
        "--config", action="config", help="A YAML file of these options, or the name of a built-in training config."
    )
    parser.add_argument("--import", help="A Python file or module that registers your own classes. Repeatable.")
    parameters = inspect.signature(function).parameters
    groups = {name: cls for name, parameter in parameters.items() if (cls := _get_settings_class(parameter))}
    parser.add_function_arguments(function, skip=set(groups), as_group=False)
    for name, settings_class in groups.items():
        parser.add_class_arguments(settings_class, name)

    known, remaining = parse_common_options(arguments)
    configs = [f"--config={_read_config(name)}" for name in known.config]
    first = next(iter(parameters.values()))
    if first.annotation == str | list[str]:  # A command that processes files takes them as positionals.
        paths, remaining = _extract_paths(remaining, parameters)
        remaining = [f"--{first.name}={json.dumps(paths, ensure_ascii=False)}"] * bool(paths) + remaining
    flags = {f"--{name}" for name, value in parser.get_defaults().items() if isinstance(value, bool)}
    flags |= {f"--{name}" for name, parameter in parameters.items() if parameter.annotation == bool | None}
    values = parser.parse_args([*configs, *_join_option_values(remaining, flags)])
    if values.get("import"):
        raise InputError(f"import={values['import']!r} would run code from a config; pass --import as an option")
    return {
        name: groups[name](**vars(values.get(name) or Namespace())) if name in groups else values.get(name)
        for name in parameters
    }
