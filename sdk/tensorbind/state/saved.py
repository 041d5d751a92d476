"""State as users store it."""

from typing import Any

from tensorbind.dtypes import Array
from tensorbind.errors import ArgumentError

FORMAT_VERSION = 2
LENGTHS = "tensorbind.lengths"
"""Each row's length, where the arrays' shapes do not tell it. Format 1 is format 2 without this entry."""


class SavedState(dict[str, Array]):
    """Arrays by input name. It pickles with a format version, and `np.savez(path, **state)` works too."""

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (FORMAT_VERSION if LENGTHS in self else 1, dict(self))


def restore(version: int, arrays: dict[str, Array]) -> SavedState:
    """Pickles name this function, so it keeps its name and place."""
    if version > FORMAT_VERSION:
        raise ArgumentError(
            f"The state was saved in format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade tensorbind."
        )
    return SavedState(arrays)
