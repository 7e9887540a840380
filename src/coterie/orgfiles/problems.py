"""What is wrong with a folder, and where."""

from dataclasses import dataclass, field
from os import PathLike


class FolderError(Exception):
    """A folder that cannot be applied. Each problem is `FILE:LINE: cause and fix`."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class Mistake(Exception):
    """A fault in the file that is being read."""

    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(message)
        self.line = line
        self.message = message


def located(path: str | PathLike[str], message: str, line: int | None = None) -> str:
    # A file's name may hold escape codes, or bytes that cannot be printed.
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(path))
    return f"{shown}:{line}: {message}" if line else f"{shown}: {message}"


@dataclass
class Report:
    """Gathers the findings of a whole folder, so that one run shows them all."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def problem(self, path: str, message: str, line: int | None = None) -> None:
        self.problems.append(located(path, message, line))

    def note(self, path: str, message: str, line: int | None = None) -> None:
        self.notes.append(located(path, message, line))

    def unreadable(self, path: str, error: OSError) -> None:
        self.problem(path, f"cannot be read: {error.strerror}")

    def check(self) -> None:
        if self.problems:
            raise FolderError(self.problems)
