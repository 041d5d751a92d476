"""Finds the outputs of a model that are the next values of its inputs."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NoReturn

from onnx import NodeProto

from tensorbind.dtypes import DataType
from tensorbind.errors import ConfigError
from tensorbind.graph.analysis.flow import CACHING, GROUP_QUERY, Flow
from tensorbind.graph.flattening import CHOICE
from tensorbind.graph.sizes import Dim, symbols_of
from tensorbind.graph.state_plan import Kind, Piece
from tensorbind.graph.walking import attributes_of, operator_name

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d+")
_SIDE_WORDS = {"in", "input", "out", "output", "new", "next", "prev", "old", "init", "initial", "final", "n"}
_STATE_WORDS = {"state", "states", "hidden", "cache", "memory", "mem", "carry", "cell", "h", "c", "past"}
_RECURRENT = {"h0": "h", "hn": "h", "c0": "c", "cn": "c"}
_MOST_NAMED = 4


def refuse(problem: str, output: str = "OUTPUT", fed: str = "INPUT") -> NoReturn:
    raise ConfigError(
        f"state='auto': {problem}. Write the long form, and give masks and positions yourself: "
        f"state={{{output!r}: {{'input': {fed!r}, 'shape': [...], 'grows': axis}}}}. Leave out 'grows' for "
        "state of a fixed size, and add 'held': True for state that only the first step writes."
    )


class FoundState:
    """The `pieces` of a model's state. Raises ConfigError where they are in doubt."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.flag: tuple[str, bool] | None = None
        """The input that chooses between a first step and a later one, and its value for a later one."""
        self.growth: Dim | None = None
        """What a step adds to the length, where shapes show it."""
        self._pairs: dict[str, str] = {}
        self._pair_by_flow()
        self._find_flag()
        held = self._pair_held()
        self._pair_by_name()
        self.is_guess = not self._pairs
        """Whether only the shapes speak for the pairs, as they may in a model that has no state."""
        if self.is_guess:
            self._pair_by_shape()
        self._check_rest()
        self.pieces = [self._piece(name, fed) for name, fed in self._pairs.items() if name not in held]
        self.pieces += [self._piece(name, self._pairs[name], is_held=True) for name in held]

    def in_later_steps(self, value: str) -> str:
        """The value, in the branch that runs once there is a cache."""
        while (
            node := self.flow.facts.producers.get(value := self.flow.source(value, "Identity"))
        ) is not None:
            if (taken := self.branch(node)) is None:
                break
            value = node.input[taken]
        return value

    def branch(self, node: NodeProto) -> int | None:
        """Which operand later steps take, if the node is a result of an If on the flag."""
        if self.flag is None or operator_name(node) != CHOICE:
            return None
        name, is_inverted = self._condition(node)
        return (1 if self.flag[1] != is_inverted else 2) if name == self.flag[0] else None

    def _condition(self, choice: NodeProto) -> tuple[str, bool]:
        plain = "Cast", "Identity", "Reshape", "Squeeze"
        name = self.flow.source(choice.input[0], *plain)
        inner = self.flow.source(name, "Not")
        return self.flow.source(inner, *plain), inner != name

    # Pairs, from the strongest evidence to the weakest.

    def _pair_by_flow(self) -> None:
        found = {}
        for output in self.flow.outputs:
            carried = [
                n for n, changed in self.flow.carried(output).items() if changed and self._fits(output, n)
            ]
            named = [name for name in carried if _are_alike(output, name)]
            exact = [name for name in carried if self._fits(output, name, strictly=True)]
            if carried:
                found[output] = (named or exact or carried)[0]
        # A delay line's result starts with its state, and its next state holds only new values.
        others = [output for output in self.flow.outputs if output not in found]
        claimed = {i for i in found.values() for o in others if _are_alike(o, i) and self._fits(o, i)}
        self._add_unique(
            ((o, i) for o, i in found.items() if i not in claimed or _are_alike(o, i)), by_name=True
        )

    def _find_flag(self) -> None:
        for output, fed in self._pairs.items():
            node = self.flow.facts.producers.get(self.flow.source(output, "Identity"))
            if node is None or operator_name(node) != CHOICE:
                continue
            name, is_inverted = self._condition(node)
            then, otherwise = (fed in self.flow.carried(each) for each in node.input[1:])
            spec = self.flow.inputs.get(name)
            if then != otherwise and spec and spec.dtype is DataType.BOOL:
                self.flag = name, then != is_inverted
                return

    def _pair_held(self) -> list[str]:
        """A later step hands such state back as it came, or gives an empty tensor in its place."""
        outputs, inputs = self._unpaired()
        held = []
        for output in outputs if self.flag else ():
            later = self.in_later_steps(output)
            if later == self.flow.source(output, "Identity") or (
                later not in inputs and self.flow.facts.count(later) != 0
            ):
                continue
            # An empty tensor leads nowhere, so the names must differ as those of the other pairs do.
            alike = set(inputs) & {_renamed(output, *pair) for pair in self._pairs.items()}
            fitting = [name for name in inputs if self._fits(output, name) and not self._is_read_first(name)]
            found = [later] if later in inputs else list(alike) or fitting
            if len(found) != 1:
                refuse(f"output {output!r} is written once, and its input could be {_listed(found)}", output)
            self._pairs[output] = found[0]
            inputs.remove(found[0])
            held.append(output)
        return held

    def _pair_by_name(self) -> None:
        self._add_unique((o, i) for o, i in self._fitting() if _are_alike(o, i))

    def _pair_by_shape(self) -> None:
        # An output that does not read an input may still be its next value, so it counts as a rival.
        self._add_unique(self._fitting(strictly=True))
        self._pairs = {o: i for o, i in self._pairs.items() if i in self.flow.reads(o)}
        if len(self._pairs) == len(self.flow.inputs):  # Then nothing tells the data from the state.
            self._pairs = {}

    def _check_rest(self) -> None:
        possible = self._fitting(strictly=bool(self._pairs))
        possible = [(o, i) for o, i in possible if not self._pairs or (_stem(i) and i in self.flow.reads(o))]
        if possible:
            outputs, inputs = (_listed(dict.fromkeys(side)) for side in zip(*possible, strict=True))
            refuse(f"the graph does not tell whether {outputs} feeds {inputs}", *possible[-1])
        if not self._pairs:
            refuse("no output continues an input. If the model has no state, leave the setting out")

    def _add_unique(self, pairs: Iterable[tuple[str, str]], *, by_name: bool = False) -> None:
        """Keep the pairs that have no rival. With `by_name`, names may settle a rivalry."""
        pairs = list(pairs)
        outputs, inputs = (Counter(pair[side] for pair in pairs) for side in (0, 1))
        for output, fed in pairs:
            is_named = by_name and _are_alike(output, fed)
            if (outputs[output] == inputs[fed] == 1 or is_named) and fed not in self._pairs.values():
                self._pairs[output] = fed

    def _unpaired(self) -> tuple[list[str], list[str]]:
        outputs, fed = (
            [name for name in self.flow.outputs if name not in self._pairs],
            set(self._pairs.values()),
        )
        return outputs, [name for name in self.flow.inputs if name not in fed]

    def _fitting(self, *, strictly: bool = False) -> list[tuple[str, str]]:
        outputs, inputs = self._unpaired()
        return [(o, i) for o in outputs for i in inputs if self._fits(o, i, strictly=strictly)]

    def _is_read_first(self, name: str) -> bool:
        def operands(node: NodeProto) -> Iterable[str]:
            return node.input if (taken := self.branch(node)) is None else [node.input[3 - taken]]

        return name in self.flow.upstream(self.flow.outputs, operands)

    def _fits(self, output: str, fed: str, *, strictly: bool = False) -> bool:
        """Whether the types and sizes allow the pair. `strictly`, a fixed size does not match a free one."""
        result, spec = self.flow.outputs[output], self.flow.inputs[fed]
        if output == fed or not spec.is_bindable or not result.is_bindable or result.dtype is not spec.dtype:
            return False
        for dims in result.shape, self.flow.facts.dims.get(output):
            if dims is None or spec.shape is None:
                continue
            if len(dims) != len(spec.shape):
                return False
            for one, other in zip(dims, spec.shape, strict=True):
                is_fixed = isinstance(one, int), isinstance(other, int)
                if one != other and (all(is_fixed) or (strictly and is_fixed[0])):
                    return False
        return True

    # Axes.

    def _piece(self, output: str, fed: str, *, is_held: bool = False) -> Piece:
        facts, later = self.flow.facts, self.in_later_steps(output)
        if fed not in facts.dims:
            refuse(f"the model does not declare the shape of input {fed!r}", output, fed)
        before, after = list(facts.dims[fed]), None if is_held else facts.dims.get(later)
        grows = None if is_held else self._growing_axis(later, before, after)
        if grows is not None and next(iter(self.flow.carried(later))) != fed:
            refuse(f"output {output!r} has its new values ahead of the old ones", output, fed)
        for axis, size in enumerate(self._cache_sizes(later) or after or ()):
            if isinstance(size, int) and axis != grows:
                before[axis] = size
        free = [axis for axis, size in enumerate(before) if not isinstance(size, int) and axis != grows]
        if is_held and free:
            rows = next((piece.row_axis for piece in self.pieces if piece.row_axis in free), None)
            grows = next((axis for axis in free if axis != rows), None)
            free = [axis for axis in free if axis != grows]
        if len(free) > 1 or (free and self._is_joined_along(fed, before[free[0]])):
            shape = self.flow.inputs[fed].shape_text
            refuse(f"the first shape of input {fed!r} does not follow from {shape}", output, fed)
        first = [
            0 if at == grows else size if isinstance(size, int) else None for at, size in enumerate(before)
        ]
        kind: Kind = "held" if is_held else "fixed" if grows is None else "grows"
        return Piece(fed, output, kind, list(first), free[0] if free else None, grows)

    def _is_joined_along(self, fed: str, size: Dim) -> bool:
        """Then the axis is a length, as of a window that slides, and holds no rows."""
        return any(
            fed in self.flow.carried(name) and dims[attributes_of(node)["axis"]] == size
            for node in self.flow.nodes("Concat")
            for name in node.input
            if len(node.input) > 1 and (dims := self.flow.facts.dims.get(name))
        )

    def _growing_axis(self, value: str, before: list[Dim], after: list[Dim] | None) -> int | None:
        node = self.flow.facts.producers.get(value)
        if node is not None and operator_name(node) in CACHING and not isinstance(before[-2], int):
            query = self.flow.facts.dims.get(node.input[0], ())
            self.growth = self.growth or (query[-2] if query else None)
            return len(before) - 2
        for axis, (old, new) in enumerate(zip(before, after or (), strict=False)):
            if symbols_of(old) and old != new and self.flow.facts.is_natural(new - old):
                self.growth = self.growth or new - old
                return axis
        if node is not None and node.op_type == "Concat" and after is None:
            axis = int(attributes_of(node)["axis"]) % len(before)
            return None if isinstance(before[axis], int) else axis
        return None

    def _cache_sizes(self, value: str) -> list[Dim | None]:
        """onnxruntime-genai leaves the width of a head free, and the queries show it."""
        node = self.flow.facts.producers.get(value)
        if node is None or operator_name(node) != GROUP_QUERY:
            return []
        heads, groups = (attributes_of(node)[name] for name in ("num_heads", "kv_num_heads"))
        size = self.flow.facts.dims.get(node.input[0], [None])[-1]
        heads += 0 if node.input[1] else 2 * groups
        return [None, groups, None, size // heads if isinstance(size, int) else None]


def may_grow(flow: Flow, output: str, fed: str, axis: int) -> bool:
    """False if the graph shows that a step does not add to this axis of an input."""
    before, after = (flow.facts.dims.get(name, ())[axis : axis + 1] for name in (fed, output))
    others = {size for name in flow.inputs if name != fed for size in flow.facts.dims.get(name, ())}
    return flow.carried(output).get(fed, not after) and before != after and others.isdisjoint(after)


def _are_alike(output: str, fed: str) -> bool:
    return bool(_stem(fed)) and _stem(fed) == _stem(output)


@lru_cache(1024)
def _stem(name: str) -> tuple[str, ...]:
    """What is left of a state's name without the words that say which side it is on."""
    name = name.replace("past_key_values", "past").replace("present", "past")
    words = [word.lower() for word in _WORD.findall(_RECURRENT.get(name.replace("_", ""), name))]
    return tuple(word for word in words if word not in _SIDE_WORDS) if _STATE_WORDS & set(words) else ()


def _renamed(name: str, output: str, fed: str) -> str | None:
    """`name`, changed at its start as `output` is to give `fed`."""
    shared = len(os.path.commonprefix([output[::-1], fed[::-1]]))  # noqa: RUF071
    old, new = output[: len(output) - shared], fed[: len(fed) - shared]
    return new + name.removeprefix(old) if name.startswith(old) else None


def _listed(names: Iterable[str]) -> str:
    shown = list(map(repr, names))
    return " or ".join(shown[:_MOST_NAMED] + ["others"] * (len(shown) > _MOST_NAMED)) or "none"
