"""The `state` setting, matched with a model's inputs and outputs."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tensorbind.config import State
from tensorbind.errors import ConfigError, DataTypeError, ShapeError, suggestion
from tensorbind.graph.specs import Dim, TensorSpec
from tensorbind.graph.state_plan import Kind, Piece
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.shapes import parse_shape

_NAMES_A_LENGTH = re.compile("past|seq|len|time|cache", re.IGNORECASE)
# Exporters make these up from the tensor's name, so they say nothing of the axis.
_GENERATED = re.compile(r"(_dynamic_axes_|_dim_?)\d+$")

MayGrow: TypeAlias = Callable[[str, str, int], bool]
"""Whether the graph lets an output be longer than an input on an axis."""


@dataclass(frozen=True)
class Pair:
    output: str
    input: str
    initial: tuple[Dim, ...]
    """The first shape. A name takes the size of that axis in another input, and None the batch size."""
    grows: int | None
    fill: float
    assumed_fixed: bool
    """Whether the first shape rests on the state keeping its shape from run to run."""
    follows: tuple[tuple[int, str | None], ...]
    """The axes that must have the size of a named axis of another input, or for None the batch size."""
    held: bool = False
    assumed_growing: bool = False
    """Whether only the names of axes say that it grows."""

    def as_piece(self) -> Piece:
        rows = self.follows[0][0] if len(self.follows) == 1 else None
        if self.held:
            return Piece(self.input, self.output, "held", list(self.initial), rows, self.initial.index(0))
        kind: Kind = "fixed" if self.grows is None else "grows"
        return Piece(self.input, self.output, kind, list(self.initial), rows, self.grows, self.fill)


def find_pairs(
    settings: Mapping[str, State], inputs: list[TensorSpec], outputs: list[TensorSpec], may_grow: MayGrow
) -> list[Pair]:
    """The pairs in the order of the settings. Raises ConfigError for any that cannot work."""
    matched: dict[str, tuple[TensorSpec, TensorSpec, State]] = {}
    by_input, by_output = ({spec.name: spec for spec in specs} for specs in (inputs, outputs))
    fed_back: set[str] = set()
    for pattern, state in settings.items():
        for output, fed in _matches(pattern, state, by_input, by_output):
            if fed.name in matched or output.name in fed_back:
                raise ConfigError(
                    f"state: {output.name!r} or {fed.name!r} is in two pairs. Keep one of them."
                )
            matched[fed.name] = output, fed, state
            fed_back.add(output.name)
    others = [spec for spec in inputs if spec.name not in matched]
    given = {dim for spec in others for dim in spec.shape or () if isinstance(dim, str)}
    return [_pair(output, fed, state, given, may_grow) for output, fed, state in matched.values()]


def _matches(
    pattern: str, state: State, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]
) -> Iterator[tuple[TensorSpec, TensorSpec]]:
    if pattern.count("*") != state.input.count("*"):
        raise ConfigError(f"state: {pattern!r} and {state.input!r} must have the same number of '*'.")
    found = _matching(pattern, outputs)
    if not found:
        names, swapped = list(outputs), _matching(pattern, inputs)
        hint = (
            "It names an input: write each pair as {output: input}."
            if swapped
            else suggestion(pattern, names)
        )
        raise ConfigError(f"state: the model has no output {pattern!r}. {hint}")
    for output, groups in found:
        name = "".join(map("".join, zip(state.input.split("*"), (*groups, ""), strict=True)))
        if name not in inputs:
            raise ConfigError(
                f"state: the model has no input {name!r} for output {output.name!r}. "
                f"{suggestion(name, inputs)}"
            )
        yield output, inputs[name]


def _matching(pattern: str, specs: Mapping[str, TensorSpec]) -> list[tuple[TensorSpec, tuple[str, ...]]]:
    """The tensors that a pattern names, each with the text of its stars."""
    if "*" not in pattern:
        return [(specs[pattern], ())] if pattern in specs else []
    expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    return [(spec, match.groups()) for name, spec in specs.items() if (match := expression.fullmatch(name))]


def _pair(output: TensorSpec, fed: TensorSpec, state: State, given: set[str], may_grow: MayGrow) -> Pair:
    subject = f"state: output {output.name!r} cannot feed input {fed.name!r}"
    _check_match(output, fed, subject)
    try:
        to_array(state.fill, fed.dtype, f"state: fill of input {fed.name!r}")
        if state.shape is not None:
            fed.check_shape(parse_shape(state.shape, 1, subject), f"state: input {fed.name!r}")
    except (DataTypeError, ShapeError) as error:
        raise ConfigError(str(error)) from None
    declared = fed.shape
    if declared is None and state.shape is not None:
        declared = [None] * len(state.shape)
    long_form = f"Give it as {{{output.name!r}: {{'input': {fed.name!r}, 'shape': [...], 'grows': axis}}}}."
    if fed.optional and state.shape is None:
        raise ConfigError(
            f"state: input {fed.name!r} has a default in the model, which the first state would not use. "
            f"{long_form} Add 'fill', or call set_state()."
        )
    if declared is None:
        raise ConfigError(f"state: the model does not declare the shape of input {fed.name!r}. {long_form}")
    open_axes = [axis for axis, dim in enumerate(declared) if not isinstance(dim, int) and dim not in given]
    grows = _growing_axis(
        state, declared, output.shape, open_axes, subject, partial(may_grow, output.name, fed.name)
    )
    if state.shape is not None:
        # Exporters give one name to lengths that differ, so those are not held to it.
        batch = [
            (axis, dim)
            for axis, dim in enumerate(declared)
            if isinstance(dim, str) and dim in given and axis != grows and state.shape[axis]
            if "batch" in dim.lower() or not _NAMES_A_LENGTH.search(dim)
        ]
        return Pair(output.name, fed.name, state.shape, grows, state.fill, False, tuple(batch), state.held)
    batch_axes = [axis for axis in open_axes if axis != grows]
    if len(batch_axes) > 1:
        raise ConfigError(
            f"state: the first shape of input {fed.name!r} does not follow from {fed.shape_text}. {long_form}"
        )
    initial = [
        0 if axis == grows else None if axis in batch_axes else dim for axis, dim in enumerate(declared)
    ]
    follows = tuple((axis, dim) for axis, dim in enumerate(initial) if not isinstance(dim, int))
    return Pair(
        output.name,
        fed.name,
        tuple(initial),
        grows,
        state.fill,
        grows is None,
        follows,
        False,
        state.grows is None,
    )


def _check_match(output: TensorSpec, fed: TensorSpec, subject: str) -> None:
    if not output.is_bindable or not fed.is_bindable or output.optional:
        raise ConfigError(f"{subject}: only tensors of numbers can be state. Feed this one back by hand.")
    if output.dtype is not fed.dtype:
        raise ConfigError(f"{subject}: one is {output.dtype} and the other {fed.dtype}. Check the pair.")
    if output.shape is not None and fed.shape is not None:
        sizes = zip(output.shape, fed.shape, strict=False)
        differ = any(type(a) is int and type(b) is int and a != b for a, b in sizes)
        if differ or len(output.shape) != len(fed.shape):
            raise ConfigError(
                f"{subject}: one is {output.shape_text} and the other {fed.shape_text}. Check the pair."
            )


def _growing_axis(
    state: State,
    declared: list[Dim],
    result: list[Dim] | None,
    open_axes: list[int],
    subject: str,
    may_grow: Callable[[int], bool],
) -> int | None:
    if state.held:
        return None
    if state.grows is not None:
        if not -len(declared) <= state.grows < len(declared) or isinstance(declared[state.grows], int):
            raise ConfigError(f"{subject}: axis {state.grows} of {declared} cannot grow. Correct `grows`.")
        return state.grows % len(declared)
    growing = [
        axis
        for axis in open_axes
        if isinstance(name := declared[axis], str)
        and "batch" not in name.lower()
        and (after := result[axis] if result else None) != name
        and (after is not None or _NAMES_A_LENGTH.search(name))
        and ((_NAMES_A_LENGTH.search(name) and not _GENERATED.search(name)) or may_grow(axis))
    ]
    return growing[0] if len(growing) == 1 else None
