"""What a lowering is given, and the list of them."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from tensorbind.paddle.lowering.writer import Value, Writer


class Call:
    """An operation's arguments, as attributes with the names of its signature.

    An attribute that the program computes is a Value, or a list of them.
    """

    def __init__(
        self, key: str, arguments: Mapping[str, Any], results: Sequence[Sequence[Any]], readers: Set[str]
    ) -> None:
        self.key = key
        self.results = results
        """For each output, its variables as they are declared."""
        self.readers = readers
        """The operators that read its outputs, as the program spells them."""
        self._arguments = arguments

    def __getattr__(self, name: str) -> Any:
        return self._arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        """For a function that lowers several operators, not all of which have the argument."""
        return self._arguments.get(name, default)

    def like_declared(self, result: Value) -> Value:
        """For a result with no axes. Before Paddle 2.5 it had one, and such a program expects it."""
        return result.reshape(1) if self.results[0][0].shape else result


# It gives the one output, a list of tensors for one output, or a tuple of outputs.
Lowering: TypeAlias = Callable[[Writer, Call], Any]
LOWERINGS: dict[str, Lowering] = {}


def lowers(*keys: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(keys, function))
        return function

    return register


def channels_first(x: Value, layout: str, work: Callable[[Value], Value]) -> Value:
    """Apply `work`, which takes the channels on axis 1, to a value in this layout."""
    if not layout.endswith("C") or x.rank < 3:
        return work(x)
    return work(x.transpose(0, x.rank - 1, *range(1, x.rank - 1))).transpose(0, *range(2, x.rank), 1)
