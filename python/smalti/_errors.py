"""The errors and warnings that Smalti raises."""


class Error(RuntimeError):
    """The base of Smalti's errors."""

    __module__ = "smalti"


class LocatedError(Error):
    """An error at a line of a kernel. `filename` and `line` are None where it has no line."""

    def __init__(
        self,
        message: str,
        cause: str | None = None,
        way_out: str = "",
        filename: str | None = None,
        line: int | None = None,
    ) -> None:
        super().__init__(message)
        self.cause = message if cause is None else cause
        self.way_out = way_out
        self.filename = filename
        self.line = line


class CompileError(LocatedError):
    """The program is invalid, or the target cannot run it."""

    __module__ = "smalti"


class CheckError(LocatedError):
    """Running the program showed a fault in it."""

    __module__ = "smalti"


class ArgumentError(Error):
    """A call's arguments do not fit the kernel."""

    __module__ = "smalti"


class CompileWarning(UserWarning):
    """The program compiles, but may be slow or may not mean what it seems to."""

    __module__ = "smalti"


def refusal(cause: str, way_out: str = "") -> CompileError:
    """A CompileError without a line. Raised while a kernel is traced, it gains the current one."""
    return CompileError(f"{cause}\n  {way_out}" if way_out else cause, cause, way_out)
