"""How a model with state is stepped. It is cached with the model, so it does without `onnx`."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

Kind: TypeAlias = Literal["grows", "fixed", "held"]
Role: TypeAlias = Literal["mask", "positions", "cache_positions", "is_cached", "is_first", "ends", "total"]
"""What a made input holds. `ends` is each row's last position, and `total` the longest row's length."""


@dataclass
class Piece:
    """One tensor of state."""

    input: str
    output: str | None
    """None for an input of the first step that later steps need too."""
    kind: Kind
    shape: list[int | str | None]
    """Before the first step. A name takes the size of that axis in another input, and None the batch size."""
    row_axis: int | None
    length_axis: int | None = None
    fill: float = 0


@dataclass
class StatePlan:
    pieces: list[Piece]
    is_found: bool = False
    """Whether the pieces come from the graph, and not from a Config."""
    made: dict[str, Role] = field(default_factory=dict)
    first_only: list[str] = field(default_factory=list)
    """The inputs that only the first step reads."""
    row_axes: dict[str, int] = field(default_factory=dict)
    """For the other inputs and outputs that have one. The first input here gives the batch size."""
    token_axes: dict[str, int] = field(default_factory=dict)
    """The axis of new tokens, likewise."""
    fixed_tokens: int | None = None
    """How many tokens each step adds, where no input tells."""
    one_by_one: bool = False
    """Whether tokens that follow a cache must each have a run of their own."""
    limit: int | None = None
    """The longest context."""
    obstacle: str | None = None
    """Why a row may depend on the others."""
    in_place: bool = False
    takes_chunks: bool = True
    """Whether a batch may add several tokens to caches that are not empty."""
    reads_unused: bool = False
    """In place: whether a kernel reads the places beyond a row's length."""
    unread: list[str] = field(default_factory=list)
    """Made inputs that a rewrite has left without a reader."""

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "StatePlan":
        return replace(cls(**record), pieces=[Piece(**piece) for piece in record["pieces"]])

    def input_for(self, role: Role) -> str | None:
        return next((name for name, each in self.made.items() if each == role), None)

    def positions(self) -> list[str]:
        """The made inputs that hold the new tokens' places."""
        return [name for name, role in self.made.items() if role in ("positions", "cache_positions")]

    def fed_back(self) -> dict[str, str]:
        """For each output that is state, its input."""
        return {piece.output: piece.input for piece in self.pieces if piece.output}

    def hidden(self, outputs: Collection[str], named: Collection[str] | None) -> set[str]:
        """The state that results leave out. That of a fixed size stays if `named`, and any if it is all."""
        state = set(self.fed_back())
        if state.issuperset(outputs) and not self.in_place:
            return set()
        return state - {p.output for p in self.pieces if p.kind == "fixed" and p.output in (named or ())}
