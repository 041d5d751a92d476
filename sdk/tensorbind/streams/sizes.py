"""What a server must know to share out streams. Only the thread that steps them may ask about memory."""

import math
from collections.abc import Mapping
from typing import Any

from tensorbind.predictor.rows import shape_in
from tensorbind.streams.streams import Stream, Streams


def row_axes(streams: Streams) -> dict[str, int]:
    """The axis of each input on which a stream must have one row."""
    return streams._reader.row_axes()


def state_bytes(stream: Stream) -> int:
    """The size of a stream's own state."""
    streams = stream._owner
    block, _, length, _ = streams._row(stream)
    return sum(
        math.prod(shape_in(block, piece, 1, length)) * block.regions[piece.input].dtype.itemsize
        for piece in streams._plan.pieces
        if block is not None
    )


def cache_bytes(streams: Streams, inputs: Mapping[Stream, Mapping[str, Any]]) -> int:
    """What a cache that is kept in place needs for this step, or 0. Each row is as long as the longest."""
    plan, stepper = streams._plan, streams._model.stepper
    if not plan.in_place:
        return 0
    streams._forget_ended()
    rows = [row for row in streams._rows.values() if row.block is not None]
    count = len({row[:2] for row in rows}) + sum(streams._row(each).block is None for each in inputs)
    grown = [streams._row(each).length + (stepper.tokens_in(given) or 0) for each, given in inputs.items()]
    longest = max(*grown, *(row.length for row in rows), 0)
    token = sum(
        dtype.itemsize * math.prod(size for size in piece.shape if isinstance(size, int) and size)
        for piece in plan.pieces
        if (dtype := stepper.specs[piece.input].dtype) is not None
    )
    return count * min(longest, plan.limit or longest) * token
