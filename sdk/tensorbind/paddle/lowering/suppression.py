"""Non-maximum suppression by Paddle's rules, in many groups of boxes at once."""

import math
from dataclasses import dataclass

import numpy as np

from tensorbind.paddle.lowering.writer import END, Value, Writer


@dataclass(frozen=True)
class Rule:
    threshold: float
    eta: float
    """After each box that is kept, a threshold above 0.5 is multiplied by this."""
    offset: int
    """1 if a box includes its last row and column of pixels."""
    most: int
    """Boxes of a group beyond this many are of no use. It is negative for no limit."""


def corners(g: Writer, boxes: Value) -> list[Value]:
    return [g("Gather", boxes, column, axis=-1) for column in range(4)]


def suppress(g: Writer, boxes: Value, is_candidate: Value, rule: Rule) -> Value:
    """Which to keep of boxes [groups, places, 4], of which each group has its best first."""

    def flags(places: Value) -> list[Value]:
        nothing = g.fill(False, bool, g("Size", is_candidate))
        return [g("ScatterElements", nothing, places, g.fill(True, bool, places.shape()))]

    def by_onnxruntime() -> list[Value]:
        ranks = g("Where", is_candidate, -g.count(boxes.size(1)).cast(np.float32), -math.inf).unsqueeze(1)
        limits = [rule.most if rule.most >= 0 else END], [float(rule.threshold)], [-1e30]
        kept = g("NonMaxSuppression", boxes.cast(np.float32), ranks, *limits)
        return flags(g("Gather", kept, 0, axis=1) * boxes.size(1) + g("Gather", kept, 2, axis=1))

    def in_turns() -> list[Value]:
        return flags(_in_turns(g, boxes, is_candidate, rule))

    # onnxruntime's kernel has none of these options, and treats flat and inverted boxes in another way.
    if rule.offset or (rule.eta < 1 and rule.threshold > 0.5) or not 0 <= rule.threshold <= 1:
        return in_turns()[0].reshape(is_candidate.shape())
    left, top, right, bottom = corners(g, boxes)
    odd = (is_candidate & ~((right > left) & (bottom > top))).cast(np.int32).reduce("Sum")
    return g.branch(odd > 0, in_turns, by_onnxruntime)[0].reshape(is_candidate.shape())


def _in_turns(g: Writer, boxes: Value, is_candidate: Value, rule: Rule) -> Value:
    """Each turn keeps the best box that is left in every group, and drops those that overlap too much."""
    sides, width = corners(g, boxes.reshape(-1, 4)), g("Max", boxes.size(1), 1)

    def turn(left: Value, worst: Value, kept: Value, threshold: Value, done: Value) -> list[Value]:
        groups = left / width
        is_best = ~groups.equals(g.sizes(-1, groups[:-1]))
        best = left[g.places(is_best)]
        rivals = best[g("CumSum", is_best.cast(np.int64), 0) - 1]
        overlap = _overlap(g, [side[left] for side in sides], [side[rivals] for side in sides], rule.offset)
        worst = g("Where", overlap <= worst, worst, overlap)  # A NaN drops the box, as in Paddle.
        if rule.eta < 1:
            threshold = g("Where", threshold > 0.5, threshold * rule.eta, threshold)
        stay = g.places((worst <= threshold) & ~is_best)
        again = (g("Size", stay) > 0) & ~(done + 1).equals(rule.most)
        return [again, left[stay], worst[stay], g("Concat", kept, best, axis=0), threshold, done + 1]

    left = g.places(is_candidate)
    worst, threshold = (
        g.fill(-math.inf, boxes.dtype, left.shape()),
        g.constant(np.float32(rule.threshold), boxes.dtype),
    )
    return g.loop(g("Size", left) > 0, [left, worst, g.sizes(), threshold, g.constant(0)], turn)[2]


def _overlap(g: Writer, first: list[Value], second: list[Value], offset: int) -> Value:
    """Intersection over union."""
    is_apart = (
        (second[0] > first[2]) | (second[2] < first[0]) | (second[1] > first[3]) | (second[3] < first[1])
    )
    width, height = (
        g("Min", first[k + 2], second[k + 2]) - g("Max", first[k], second[k]) + offset for k in (0, 1)
    )
    shared = width * height
    return g("Where", is_apart, 0, shared / (area(g, first, offset) + area(g, second, offset) - shared))


def area(g: Writer, sides: list[Value], offset: int) -> Value:
    """An inverted box has none."""
    width, height = sides[2] - sides[0], sides[3] - sides[1]
    return g("Where", (width < 0) | (height < 0), 0, (width + offset) * (height + offset))
