"""What a result must disclose: the defaults taken and the warnings raised on the way to it."""

from typing import TypeVar

T = TypeVar("T")


class Notes:
    def __init__(self) -> None:
        self.assumed: list[str] = []
        self.warnings: list[str] = []

    def assume(self, field: str, value: object, why: str = "") -> None:
        if isinstance(value, bool):
            value = str(value).lower()
        elif isinstance(value, float):
            value = f"{value:.12g}"
        self.assumed.append(f"{field}: {value}" + (f" ({why})" if why else ""))

    def default(self, field: str, given: T | None, fallback: T, why: str = "") -> T:
        """The given value, or else the fallback, on the record."""
        if given is not None:
            return given
        self.assume(field, fallback, why)
        return fallback

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def copy(self) -> "Notes":
        notes = Notes()
        notes.assumed, notes.warnings = [*self.assumed], [*self.warnings]
        return notes
