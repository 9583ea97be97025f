"""Errors whose message is written for the user. The command prints them without a traceback."""


class InputError(ValueError):
    """A file, array or setting that snugfit cannot use."""


class NoRowsError(InputError):
    """Which is no fault in a part of the data, if another part has some."""


class MemoryLimitError(MemoryError):
    """The job cannot run under the stated limit. `needed` is a limit, in bytes, that would do."""

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message, needed)  # both, so that it crosses to another process whole
        self.needed = needed

    def __str__(self) -> str:
        return str(self.args[0])
