"""All of a file's problems in one error, with the options that settle them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gapa_lightning.datamodules.tables.options import TableOptions, has_role
from gapa_lightning.errors import GAPAError

T = TypeVar("T")

ROLES = ("ignore", "categorical", "numeric")
SHOWN_PROBLEMS = 20
# How often a file is read in search of further problems.
MOST_READS = 12


@dataclass(frozen=True)
class TableProblem:
    """A cause and its remedy.

    Attributes:
        settings: Options that settle it. A list adds to the option's own, and a tuple replaces it.
        check: Where no option helps, the name of the check that found it, if reading can go on without that.
    """

    text: str
    settings: dict[str, Any] = field(default_factory=dict)
    check: str = ""


class TableError(GAPAError):
    """`findings` is the message without its last sentence, which gives the `settings` as arguments."""

    def __init__(self, problems: Sequence[TableProblem], options: TableOptions) -> None:
        self.problems, self.options = problems, options
        settled = vars(_settled(options, problems))
        self.settings = {name: value for name, value in settled.items() if value != getattr(options, name)}
        self.findings = problems[0].text
        if len(problems) > 1:
            lines = [f"{number}. {problem.text}" for number, problem in enumerate(problems, 1)]
            more = [f"... and {len(lines) - SHOWN_PROBLEMS} more."] * (len(lines) > SHOWN_PROBLEMS)
            self.findings = "\n".join(
                [f"The table has {len(lines)} problems.", *lines[:SHOWN_PROBLEMS], *more]
            )
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        ending = ("\n" if len(problems) > 1 else " ") + f"{self.proposal}, pass {arguments}."
        super().__init__(self.findings + ending * bool(arguments))

    @property
    def proposal(self) -> str:
        left = [str(number) for number, problem in enumerate(self.problems, 1) if not problem.settings]
        if not left:
            return "If these choices suit the table"
        return f"Correct problem{'s' * (len(left) > 1)} {', '.join(left)}. Then, if these choices suit it"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems, self.options)


def report(check: str, text: str, options: TableOptions) -> None:
    """Raise a problem that no option settles, unless it is known and the search has moved on."""
    if check not in options.failed_checks:
        raise TableError([TableProblem(text, check=check)], options)


def with_all_problems(read: Callable[[TableOptions], T], options: TableOptions) -> T:
    """One problem can hide the next, so a failed read is tried again with the options that it proposed."""
    found: list[TableProblem] = []
    tried = options
    for _ in range(MOST_READS):
        try:
            result = read(tried)
        except GAPAError as error:
            if not found and not isinstance(error, TableError):
                raise
            new = error.problems if isinstance(error, TableError) else [TableProblem(str(error))]
            found += [problem for problem in new if problem not in found]
        if not found:
            return result
        checks = tuple(problem.check for problem in found if problem.check)
        last, tried = tried, replace(_settled(options, found), failed_checks=checks)
        if tried == last:
            break
    raise TableError(found, options)


def _settled(options: TableOptions, problems: Sequence[TableProblem]) -> TableOptions:
    values = dict(vars(options))
    for name, value in (setting for problem in problems for setting in problem.settings.items()):
        # A column has one role, so it leaves its earlier one.
        for role in ROLES if name in ROLES else ():
            if any(has_role(column, value) for column in values[role]):
                values[role] = [column for column in values[role] if not has_role(column, value)]
        values[name] = list(dict.fromkeys([*values[name], *value])) if isinstance(value, list) else value
    return replace(options, **values)
