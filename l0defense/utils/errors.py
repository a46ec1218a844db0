"""Errors caused by the caller's input. The CLI prints these as one line; any other error keeps its traceback."""


class InputError(ValueError):
    """An argument, option or file has an invalid value."""


class InputTypeError(InputError, TypeError):
    """An argument has an invalid type."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message names the extra that provides it."""


def format_error(error: BaseException) -> str:
    """A third-party error as one line of bounded length, for use inside the message of an ``InputError``."""
    message = " ".join(str(error).split())[:400]
    return message if isinstance(error, InputError) else f"{type(error).__name__}: {message}"
