"""Whether the mask that a decoder builds hides the later tokens, and nothing else."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto, helper

from tensorbind.dtypes import Array
from tensorbind.graph.editing import Graph
from tensorbind.graph.facts import Facts
from tensorbind.graph.sizes import symbols_of
from tensorbind.graph.state_plan import StatePlan
from tensorbind.graph.walking import ordered

# A score this low has no weight after a softmax.
_MASKING = -1e4
# A window or a chunk of attention shows only in a context that is longer than it.
_LONG_CONTEXT = 1 << 20


class Step:
    """The sizes of a made-up step. `facts` must have named them."""

    def __init__(self, facts: Facts, rows: int, past: int, new: int) -> None:
        self.facts, self.rows, self.past, self.new = facts, rows, past, new
        sizes = {"rows": rows, "past": past, "new": new, "total": past + new}
        self._sizes = {s: n for name, n in sizes.items() for s in symbols_of(facts.derived("named", name))}

    def shape(self, name: str) -> list[int]:
        """Raises LookupError if the sizes of the step do not decide it."""
        return [self.facts.evaluate(size, self._sizes.__getitem__) for size in self.facts.dims[name]]

    def value(self, name: str) -> Array:
        """Of a tensor that is computed from sizes. Raises LookupError for any other."""
        elements = [self.facts.evaluate(item, self._sizes.__getitem__) for item in self.facts.elements[name]]
        return np.array(elements, self.dtype(name)).reshape(self.shape(name))

    def dtype(self, name: str) -> np.dtype[np.generic]:
        return helper.tensor_dtype_to_np_dtype(self.facts.types[name])

    def hidden(self) -> Array:
        """For each new token, the keys that come after it."""
        return np.arange(self.past + self.new) > np.arange(self.past, self.past + self.new)[:, None]


def steps_to_check(facts: Facts, plan: StatePlan, *, takes_chunks: bool) -> list[Step]:
    """The last is too long for more than its mask to be computed."""
    rows, new = 1 if plan.pieces[0].row_axis is None else 2, plan.fixed_tokens
    sizes = (
        (0, new or 5),
        (3, new or 1),
        (4, new or 3),
        ((plan.limit or _LONG_CONTEXT) - (new or 1), new or 1),
    )
    return [Step(facts, rows if takes_chunks or not past or n == 1 else 1, past, n) for past, n in sizes]


def biases_at(
    graph: Graph, plan: StatePlan, biases: Sequence[str], steps: Sequence[Step]
) -> list[Mapping[str, Array]]:
    """The values of `biases` in each step, with the mask and positions that we make. Blocks.

    Raises LookupError if they depend on anything else.
    """
    nodes: dict[int, NodeProto] = {}
    feeds: list[dict[str, Array]] = [{} for _ in steps]
    seen, unknown = {""}, list(biases)
    while unknown:
        if (name := unknown.pop()) in seen or graph.stored(name) is not None:
            continue
        seen.add(name)
        if name in plan.made or (name in steps[0].facts.elements and name not in biases):
            for feed, step in zip(feeds, steps, strict=True):
                feed[name] = _made(plan, name, step) if name in plan.made else step.value(name)
        elif (node := graph.producer(name)) is not None:
            nodes[id(node)] = node
            unknown += node.input
        else:
            raise LookupError(name)
    return graph.run(ordered(list(nodes.values())), biases, feeds) if biases else list(feeds)


def is_causal(terms: Sequence[tuple[Array, float]], step: Step) -> bool:
    """Whether these biases, each times its factor, add nothing to earlier keys and hide later ones."""
    total = sum((values.astype(np.float64) * factor for values, factor in terms), np.zeros(()))
    return bool(np.where(step.hidden(), total <= _MASKING, total == 0).all())


def _made(plan: StatePlan, name: str, step: Step) -> Array:
    values = 1 if plan.made[name] == "mask" else np.arange(step.past, step.past + step.new)
    return np.full(step.shape(name), values, step.dtype(name))
