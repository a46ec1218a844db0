"""The command line. Each command's options are the signature of one function, imported only when chosen."""

import argparse
import pkgutil
import sys
import traceback
from collections.abc import Sequence

from l0defense import __version__
from l0defense.utils.errors import InputError, MissingExtraError
from l0defense.utils.imports import import_user_code

EXIT_INVALID_INPUT = 2
EXIT_CRASH = 70  # EX_SOFTWARE. Python's own code for a traceback is 1, which here means a failed --threshold.
EXIT_INTERRUPTED = 130

COMMANDS = {
    "demo": ("l0defense.cli.commands.demo:demo", "break a classifier with a few pixels, then defend it"),
    "train": ("l0defense.training:train", "train a classifier behind a defence"),
    "evaluate": ("l0defense.cli.commands.evaluate:evaluate", "attack models and write a report"),
    "certify": ("l0defense.cli.commands.certify:certify", "prove the robustness of models and write a report"),
    "report": ("l0defense.cli.commands.report:report", "compare stored results on one page"),
    "predict": ("l0defense.cli.commands.predict:predict", "classify image files, with certified radii"),
    "export": ("l0defense.cli.commands.export:export", "write a model as one checked ONNX file"),
    "patch": ("l0defense.cli.commands.patch:patch", "train an adversarial patch"),
    "restore": ("l0defense.restoration:restore", "clean image files"),
    "choose": ("l0defense.cli.commands.choose:choose", "suggest k and t for your data"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code: 0, 1 if it found a failure, or one of the ``EXIT_`` constants."""
    parser = argparse.ArgumentParser(
        "l0defense",
        description="Defend classifiers against attackers who rewrite a few pixels or paste a patch.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see l0defense COMMAND --help")
    parser.add_argument("options", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = parser.parse_args(arguments[:1]).command
    try:
        from l0defense.cli.parser import parse_common_options, parse_options

        function = pkgutil.resolve_name(COMMANDS[command][0])
        options = parse_options(function, command, arguments[1:])
        for location in parse_common_options(arguments[1:])[0].imports:
            import_user_code(location)
        result = function(**options)
    except (InputError, MissingExtraError, OSError, argparse.ArgumentError) as error:
        print(f"l0defense {command}: {' '.join(str(error).split())}", file=sys.stderr)
        return EXIT_INVALID_INPUT
    except KeyboardInterrupt:
        print(f"l0defense {command}: interrupted; run the same command again to resume", file=sys.stderr)
        return EXIT_INTERRUPTED
    except Exception:
        traceback.print_exc()
        return EXIT_CRASH
    return result if isinstance(result, int) else 0
