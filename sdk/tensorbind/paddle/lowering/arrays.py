"""Lists of tensors, which Paddle calls arrays, and the choice between the results of two branches."""

from dataclasses import replace
from typing import Any

from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.writer import Value, Writer, element_type


def empty_array(g: Writer, element: Any) -> Value:
    result = g.new(element, is_array=True)
    g.add("SequenceEmpty", [], [result], dtype=element_type(element))
    return result


@lowers("create_array")
def create_array(g: Writer, op: Call) -> Value:
    return empty_array(g, op.results[0][0].element)


@lowers("array_write_")
def write(g: Writer, op: Call) -> Value:
    place = g.scalar(op.i)
    longer = replace(g("SequenceInsert", op.array, op.x, place), is_array=True)
    return g.branch(
        place < g("SequenceLength", op.array),
        lambda: [replace(g("SequenceErase", longer, place + 1), is_array=True)],
        lambda: [longer],
    )[0]


@lowers("array_read", "slice_array_dense")
def read(g: Writer, op: Call) -> Value:
    return g("SequenceAt", op.array, g.scalar(op.get("i") or op.starts))


@lowers("array_length")
def length(g: Writer, op: Call) -> Value:
    return op.like_declared(g("SequenceLength", op.array))


@lowers("array_to_tensor")
def to_tensor(g: Writer, op: Call) -> Value:
    return g("ConcatFromSequence", op.array, axis=op.axis, new_axis=int(op.use_stack))


@lowers("/select_input")
def select_input(g: Writer, op: Call) -> Value:
    """A side that is never read may be a placeholder of another type."""
    first, second = (each if each.is_array else each.cast(op.results[0][0].element) for each in op.x)
    return g.branch(g.scalar(op.mask, bool), lambda: [second], lambda: [first])[0]
