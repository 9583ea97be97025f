"""Errors whose message is written for the user. The command prints them without a traceback."""

import re

_FLAG = re.compile(r"""(?<![\w"'-])--([a-z][a-z0-9-]+)(?![\w`-])""")  # not in a cell or a command


def python_hint(message: str) -> str:
    """A sentence that gives the Python form of the first flag that a message names, or ""."""
    if "in Python" in message or not (flag := _FLAG.search(message)):
        return ""
    if (name := flag[1].replace("-", "_")) == "model":
        return "In Python, each --model is an estimator, such as snugfit.Ridge."
    owner = "snugfit.export" if name in ("keep", "table") else "snugfit.Dataset"
    argument = re.sub(r"^no_(.*)", r"\1=False", name)
    return f"In Python, {flag[0]} is the argument {argument} of {owner}."


class InputError(ValueError):
    """A file, an array or a setting that snugfit cannot use. It is a `ValueError`.

    The message names the cause, the place and what to change. If it names a flag of the command, a
    note in the traceback names the matching argument.

    Parameters
    ----------
    *args : object
        The message, as for any exception.

    Examples
    --------
    >>> import snugfit
    >>> try:
    ...     snugfit.Ridge(alpha=-1).fit([[0], [1]], [0, 1])
    ... except snugfit.InputError as error:
    ...     print(error)
    alpha is -1, and must be a finite number of 0 or more.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if hint := python_hint(str(self)):
            self.add_note(hint)  # a traceback shows it, and the command does not


class NoRowsError(InputError):
    """Which is no fault in a part of the data, if another part has some."""


class MemoryLimitError(MemoryError):
    """The job cannot run under the stated memory limit. It is a `MemoryError`.

    Parameters
    ----------
    message : str
        What did not fit, and what to do about it.
    needed : int
        A limit that would do, in bytes.

    Attributes
    ----------
    needed : int
        That limit. A fit that is refused before it has read its data can only estimate it, so a
        smaller one may work, and very wide data may be refused again with a higher figure.

    Examples
    --------
    >>> import snugfit
    >>> X, y = [[0], [1], [2]], [1, 3, 5]
    >>> try:
    ...     snugfit.Ridge(memory_limit="50MB").fit(X, y)
    ... except snugfit.MemoryLimitError as error:
    ...     model = snugfit.Ridge(memory_limit=error.needed).fit(X, y)
    >>> model.memory_limit > 50_000_000
    True
    """

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message, needed)  # both, so that it crosses to another process whole
        self.needed = needed

    def __str__(self) -> str:
        return str(self.args[0])
