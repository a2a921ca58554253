"""The error for whatever the user can put right."""

from collections.abc import Collection


class GAPAError(ValueError):
    """Bad data, options or files. The message gives the cause, then the remedy.

    The command line prints it without a traceback.
    """


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise GAPAError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, choices))}.")
