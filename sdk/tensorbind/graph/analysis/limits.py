"""A decoder's longest context, where its graph shows it."""

from collections.abc import Iterator

from onnx import NodeProto

from tensorbind.graph import operators as family
from tensorbind.graph.analysis.flow import GROUP_QUERY, MOVING, Flow
from tensorbind.graph.sizes import Dim
from tensorbind.graph.state_plan import StatePlan
from tensorbind.graph.walking import attributes_of, operator_name

# The operand that is a table of angles.
_ROTARY = {GROUP_QUERY: 7, "com.microsoft.RotaryEmbedding": 2}


def longest_context(flow: Flow, plan: StatePlan) -> int | None:
    """The shortest of the tables that positions are looked up in, and the caches that they are written to."""
    positions = _Positions(flow, plan)
    limits = [limit for node in flow.facts.nodes for limit in positions.limits(node)]
    if not positions.pasts and (mask := plan.input_for("mask")):
        limits.append(flow.facts.dims[mask][1])
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


class _Positions:
    def __init__(self, flow: Flow, plan: StatePlan) -> None:
        self._flow, self._facts = flow, flow.facts
        self._made, self._mask = plan.positions(), plan.input_for("mask")
        growing = [piece for piece in plan.pieces if piece.kind == "grows"]
        self.pasts = {
            s for p in growing for s in flow.facts.roots(flow.facts.dims[p.input][p.length_axis or 0])
        }

    def limits(self, node: NodeProto) -> Iterator[Dim]:
        facts, op = self._facts, operator_name(node)
        table = next(iter(node.input[_ROTARY.get(op, 0) :]), "")
        dims = facts.dims.get(table, ())
        if len(dims) < 2 or facts.types.get(table) not in family.FLOAT_TYPES:
            return
        indices: dict[int, str] = {}
        if op in _ROTARY:
            yield dims[0]
        elif op == "Slice" and table not in facts.producers and (cut := (facts.slices(node) or {}).get(0)):
            yield from [dims[0]] * bool(facts.roots(cut[1]) & self.pasts)
        elif op == "ScatterElements" or (op == "Gather" and not self._flow.reads(table)):
            indices = {attributes_of(node).get("axis", 0): node.input[1]}
        elif op == "ScatterND":
            joined = facts.producers.get(node.input[1])
            indices = dict(
                enumerate(joined.input if joined and joined.op_type == "Concat" else node.input[1:2])
            )
        for axis, index in indices.items():
            if axis < len(dims) and (added := self._offset(index)) is not None:
                yield dims[axis] - added

    def _offset(self, name: str) -> int | None:
        """What is added to the positions, if that is all that `name` is."""
        node = self._facts.producers.get(name := self._moved(name))
        if node is None:
            return 0 if name in self._made else None
        match node.op_type, *node.input:
            case "Range", _, end, _ if self._counts_cache(end):
                return 0
            case "Add", counted, past if self._counts_cache(past) and self._counts_from_zero(counted):
                return 0
            case "CumSum", mask, _ if self._moved(mask) == self._mask:
                return 1
            case "Mul", positions, mask if self._moved(mask) == self._mask:
                return self._offset(positions)
            case ("Add" | "Sub") as op, positions, constant:
                inner, added = self._offset(positions), self._facts.uniform(constant)
                return (
                    None
                    if inner is None or added is None
                    else int(inner + (added if op == "Add" else -added))
                )
        return None

    def _moved(self, name: str) -> str:
        return self._flow.source(name, *MOVING - {"Gather"})

    def _counts_cache(self, name: str) -> bool:
        return any(self._facts.roots(size) & self.pasts for size in self._facts.elements.get(name, ()))

    def _counts_from_zero(self, name: str) -> bool:
        node = self._facts.producers.get(self._moved(name))
        return node is not None and node.op_type == "Range" and self._facts.uniform(node.input[0]) == 0
