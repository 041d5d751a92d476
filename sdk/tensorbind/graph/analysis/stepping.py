"""What a step of a model with state needs: the inputs to make, the axes of rows and tokens, and its limit."""

from collections.abc import Iterable, Mapping, Sequence

import onnx

from tensorbind.graph.analysis.flow import GROUP_QUERY, MOVING, Flow
from tensorbind.graph.analysis.limits import longest_context
from tensorbind.graph.analysis.padding import ones_hide
from tensorbind.graph.analysis.rows import Rows
from tensorbind.graph.analysis.state import FoundState, refuse
from tensorbind.graph.sizes import Dim
from tensorbind.graph.specs import TensorSpec
from tensorbind.graph.state_plan import Piece, Role, StatePlan
from tensorbind.graph.walking import operator_name


def plan_state(model: onnx.ModelProto) -> StatePlan:
    """The plan for `state="auto"`, but for what `plan_outputs` adds. Raises ConfigError."""
    found = FoundState(flow := Flow(model))
    plan = StatePlan(list(found.pieces), is_found=True, takes_chunks=not any(flow.nodes(GROUP_QUERY)))
    _find_made(flow, found, plan)
    given = _given(flow, plan)
    if not given:
        refuse("every input would be state or made from it")
    _find_tokens(flow, found, plan, given)
    _find_rows(flow, plan, given)
    if found.flag:
        later = flow.upstream(
            flow.outputs, lambda node: node.input if (at := found.branch(node)) is None else [node.input[at]]
        )
        plan.first_only = [spec.name for spec in given if spec.name not in later and spec.is_bindable]
    plan.limit = longest_context(flow, plan)
    plan.in_place = bool(plan.token_axes or plan.fixed_tokens) and _appends_in_place(flow, plan)
    return plan


def plan_pairs(model: onnx.ModelProto, pieces: list[Piece]) -> StatePlan:
    """The plan for pairs that a Config gives. It finds the row axis of each piece that has none."""
    flow, plan = Flow(model), StatePlan(pieces)
    for piece in pieces:
        dims = flow.facts.dims.get(piece.input, ())
        free = [at for at, size in enumerate(dims) if not isinstance(size, int) and at != piece.length_axis]
        firsts = {flow.facts.dims[spec.name][0] for spec in _given(flow, plan) if spec.shape}
        free = [at for at in free if dims[at] in firsts] or free
        piece.row_axis = free[0] if len(free) == 1 else piece.row_axis
    given = _given(flow, plan)
    if fused := next(flow.nodes(GROUP_QUERY), None):
        plan.takes_chunks = False
        plan.token_axes = _axes_of(flow, given, flow.facts.dims.get(fused.input[0], ())[1:2])
    _find_rows(flow, plan, given)
    plan_outputs(model, plan, {})
    return plan


def plan_outputs(model: onnx.ModelProto, plan: StatePlan, reductions: Mapping[str, str]) -> None:
    """Add the axes of the outputs that the model now has, and whether its rows are independent."""
    state = plan.fed_back()
    outputs = [value for value in model.graph.output if value.name not in state]
    axes = plan.row_axes | {p.input: p.row_axis for p in plan.pieces if p.row_axis is not None}
    rows = Rows(model, axes)
    declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    tokens = [
        (rows.dims(name)[axis], declared[name][axis].dim_param) for name, axis in plan.token_axes.items()
    ]
    for value in outputs:
        name, dims = value.name, rows.dims(value.name)
        plan.row_axes[name] = next((axis for axis in range(len(dims)) if rows.are_apart(name, axis)), 0)
        named = [dim.dim_param or None for dim in value.type.tensor_type.shape.dim]
        for size, label in tokens[:1]:
            found = [at for at, dim in enumerate(dims if size in dims else named) if dim in (size, label)]
            if len(found) == 1:
                plan.token_axes[name] = found[0]
    # Such a model's later branch was traced with one token, and may lack the mask that several need.
    plan.one_by_one = bool(tokens and (plan.input_for("is_cached") or plan.input_for("is_first"))) and all(
        value.name in plan.token_axes or reductions.get(value.name) == "last" for value in outputs
    )
    if lacking := [piece.input for piece in plan.pieces if piece.row_axis is None]:
        plan.obstacle = f"state input {lacking[0]!r} has no free axis for its rows"
    elif len(axes) == len(plan.pieces):
        plan.obstacle = "no input has a free axis for its rows"
    else:
        fed_back = {p.output: p.row_axis or 0 for p in plan.pieces if p.output and p.kind != "held"}
        plan.obstacle = rows.obstacle({value.name: plan.row_axes[value.name] for value in outputs} | fed_back)


def _given(flow: Flow, plan: StatePlan) -> list[TensorSpec]:
    others = {*plan.made, *(piece.input for piece in plan.pieces)}
    return [spec for name, spec in flow.inputs.items() if name not in others]


def _axes_of(flow: Flow, given: list[TensorSpec], sizes: Sequence[Dim | None]) -> dict[str, int]:
    """The free axis of each input that has one of these sizes."""
    return {
        spec.name: axis
        for spec in given
        for axis, size in enumerate(flow.facts.dims.get(spec.name, ()))
        if size in sizes and not isinstance(size, int)
    }


def _is_whole(spec: TensorSpec) -> bool:
    return spec.is_bindable and spec.dtype is not None and spec.dtype.kind in ("int", "bool")


def _find_made(flow: Flow, found: FoundState, plan: StatePlan) -> None:
    if found.flag:
        plan.made[found.flag[0]] = "is_cached" if found.flag[1] else "is_first"
    for node in flow.nodes(GROUP_QUERY):
        lengths: dict[int, Role] = {5: "ends", 6: "total"}
        plan.made |= {node.input[at]: role for at, role in lengths.items() if node.input[at] in flow.inputs}
    grows, holds = (any(piece.kind == kind for piece in plan.pieces) for kind in ("grows", "held"))
    given = _given(flow, plan)
    for spec in given:
        name, rank = spec.name.lower(), len(spec.shape or ())
        role: Role | None = None
        # Other "positions" may be places in space.
        if name.endswith(("position_ids", "pos_ids")) or (name == "positions" and grows and _is_whole(spec)):
            role = "positions"
        elif name in ("cache_position", "cache_positions", "input_pos"):
            role = "cache_positions"
        elif "attention_mask" in name and holds and name.startswith(("encoder", "cross")) and rank == 2:
            rows = None if isinstance((spec.shape or [0])[0], int) else 0
            plan.pieces.append(Piece(spec.name, None, "held", [None if rows == 0 else 1, 0], rows, 1, fill=1))
        elif "attention_mask" in name and not name.startswith(("encoder", "cross")):
            role = "mask"
        elif grows and _is_whole(spec) and rank == 2:
            role = _role_by_flow(flow, found, spec, given)
        if role and rank not in ((2,) if role == "mask" else (1, 2)):
            refuse(f"input {spec.name!r} has shape {spec.shape_text}, which is no form that can be made")
        if role and role in plan.made.values():
            refuse(f"inputs {plan.input_for(role)!r} and {spec.name!r} both look like the {role}")
        if role:
            plan.made[spec.name] = role
    if mask := plan.input_for("mask"):
        if not grows and not _is_written_by_position(flow, found, plan):
            del plan.made[mask]
        elif ones_hide(flow.facts, mask):
            refuse(f"input {mask!r} hides the tokens where it is 1, and only the opposite mask can be made")


def _is_written_by_position(flow: Flow, found: FoundState, plan: StatePlan) -> bool:
    """Whether state of a fixed size fills from its start. A window that slides fills from its end."""
    results = (flow.source(found.in_later_steps(name), *MOVING) for name in plan.fed_back())
    return bool(plan.positions()) and {node.output[0] for node in flow.nodes("Concat")}.isdisjoint(results)


def _role_by_flow(flow: Flow, found: FoundState, spec: TensorSpec, given: list[TensorSpec]) -> Role | None:
    """For an input with an unusual name: positions become angles, and a mask meets no token's own values."""

    def unless_looked_up(node: onnx.NodeProto) -> Iterable[str]:
        return (
            () if node.op_type in ("Shape", "Size") else node.input[: 1 if node.op_type == "Gather" else None]
        )

    if spec.name in flow.upstream((node.input[0] for node in flow.nodes("Cos")), unless_looked_up):
        return "positions"
    length = flow.facts.dims[spec.name][1]
    is_shared = any(length in flow.facts.dims.get(each.name, ()) for each in given if each is not spec)
    if is_shared or length == found.growth or any(word in spec.name.lower() for word in ("pad", "enc")):
        return None
    scores = any(spec.name in flow.reads(node.input[0]) for node in flow.nodes("Softmax"))
    caches = [piece.output for piece in found.pieces if piece.kind == "grows" and piece.output]
    return "mask" if scores and any(spec.name not in flow.reads(name) for name in caches) else None


def _find_tokens(flow: Flow, found: FoundState, plan: StatePlan, given: list[TensorSpec]) -> None:
    dims, growth, counting = flow.facts.dims, found.growth, plan.positions()
    tokens = [spec.name for spec in given if _is_whole(spec) and len(spec.shape or ()) == 2]
    if growth is None and counting:
        growth, in_state = dims[counting[0]][-1], {n for piece in plan.pieces for n in dims[piece.input]}
        for name in tokens if isinstance(growth, int) else ():
            if not isinstance(dims[name][1], int) and dims[name][1] not in in_state:
                refuse(f"input {counting[0]!r} has {growth} position(s), and {name!r} any number of tokens")
    if isinstance(growth, int):
        plan.fixed_tokens = growth
        return
    plan.token_axes = _axes_of(flow, given, [growth]) or _axes_of(
        flow, given, [dims[n][-1] for n in counting]
    )
    if plan.token_axes or not set(plan.made.values()) - {"is_cached", "is_first"}:
        return
    # Each step checks this guess against the length that the cache gets.
    if len(tokens) != 1:
        refuse(f"no input tells how many tokens a step adds, which {next(iter(plan.made))!r} needs")
    plan.token_axes = {tokens[0]: 1}


def _find_rows(flow: Flow, plan: StatePlan, given: list[TensorSpec]) -> None:
    facts, symbols = flow.facts, set[int]()
    for piece in plan.pieces:
        for name in piece.input, piece.output or "":
            if piece.row_axis is not None and piece.row_axis < len(facts.dims.get(name, ())):
                symbols |= facts.roots(facts.dims[name][piece.row_axis])
    made = [flow.inputs[n] for n, role in plan.made.items() if role in ("mask", "positions", "ends")]
    sure, likely = {}, {}
    for spec in given + [
        spec for spec in made if len(spec.shape or ()) == 2 or plan.made[spec.name] == "ends"
    ]:
        dims = facts.dims.get(spec.name, ())
        free = [
            a for a, n in enumerate(dims) if not isinstance(n, int) and a != plan.token_axes.get(spec.name)
        ]
        if matching := [axis for axis in free if facts.roots(dims[axis]) & symbols]:
            sure[spec.name] = matching[0]
        elif free and (free[0] == 0 or plan.token_axes.get(spec.name) == 0):
            likely[spec.name] = free[0]
    if symbols:
        plan.row_axes = dict(sorted((sure | likely).items(), key=lambda each: each[0] in plan.made))


def _appends_in_place(flow: Flow, plan: StatePlan) -> bool:
    """Whether all the state is GroupQueryAttention's own, and its lengths are those that we make."""
    nodes, caches = list(flow.nodes(GROUP_QUERY)), plan.fed_back()
    covered = {node.output[at]: node.input[at + 2] for node in nodes for at in (1, 2)[: len(node.output) - 1]}
    if covered != caches or any(piece.kind != "grows" or piece.row_axis != 0 for piece in plan.pieces):
        return False
    for node in nodes:
        # Lengths that come from a shape would be the buffer's, or the same for all rows.
        sources = set(flow.reads(node.input[5]))
        by_shape = flow.upstream(node.input[5:7], lambda each: each.input) & set(caches.values())
        if not sources or sources - plan.made.keys() or by_shape or any(node.input[10:11]):
            return False
    # Nothing else may look at the caches or the mask, whose sizes will no longer be the rows' lengths.
    seen = flow.upstream(
        flow.outputs,
        lambda node: [*node.input[:3], *node.input[7:]] if operator_name(node) == GROUP_QUERY else node.input,
    )
    readers = {name for node in flow.facts.nodes for name in node.input}
    return seen.isdisjoint([*caches.values(), plan.input_for("mask")]) and readers.isdisjoint(caches)
