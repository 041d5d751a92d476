"""The operators of detectors. They give Paddle's rows in Paddle's order, for any number of boxes."""

import math
from typing import Any

import numpy as np

from tensorbind.paddle.lowering import segments
from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.suppression import Rule, area, corners, suppress
from tensorbind.paddle.lowering.writer import END, CannotLowerError, Value, Writer

_MOST_GROWTH = math.log(1000 / 16)


def _offsets(g: Writer, boxes: Value, counts: Value | None) -> Value:
    """Where each picture's boxes start. Before Paddle 2, a LoD said so."""
    return segments.offsets_of(g, counts) if counts else g.levels(boxes.lod)[-1]


def _count(mask: Value, axis: int) -> Value:
    return mask.cast(np.int32).reduce("Sum", axis)


@lowers("multiclass_nms3")
def multiclass_nms(g: Writer, op: Call) -> tuple[Value, ...]:
    if op.bboxes.declared[-1] not in (4, -1):
        raise CannotLowerError("on polygons")
    # The classes share their boxes, or else each has its own and the pictures' rows are packed.
    is_shared = op.scores.rank == 3
    if is_shared:
        scores, firsts = op.scores, g.count(op.scores.size(0)) * op.scores.size(2)
    else:
        offsets = _offsets(g, op.bboxes, op.rois_num)
        rows = segments.padded_places(g, offsets, segments.lengths_of(offsets).reduce("Max"))
        scores, firsts = (
            segments.with_last_row(g, op.scores, -math.inf)[rows].transpose(0, 2, 1),
            offsets[:-1],
        )
    pictures, classes, width = (scores.size(axis) for axis in range(3))

    # A group is one class in one picture. Only those with a candidate are looked at.
    scores = scores.reshape(pictures * classes, width)
    every = g.count(pictures * classes)
    passing = _count(scores > op.score_threshold, 1)
    groups = g.places((passing > 0) & ~(every % classes).equals(op.background_label))

    def nothing() -> list[Value]:
        return [g.fill(0, scores.dtype, 0, 6), g.sizes(), g.fill(0, np.int32, pictures)]

    def detections() -> list[Value]:
        picture, label, found = groups / classes, groups % classes, scores[groups]
        found = g("Where", found > op.score_threshold, found, -math.inf)  # A NaN would upset the order.
        depth = passing[groups].reduce("Max")
        best, places = g.top(found, depth if op.nms_top_k < 0 else g("Min", depth, op.nms_top_k))
        index = firsts[picture].unsqueeze(1) + places
        if not is_shared:
            index = index * classes + label.unsqueeze(1)
        is_candidate = best > op.score_threshold
        boxes = op.bboxes.reshape(-1, 4)[g("Where", is_candidate, index, 0)]
        rule = Rule(op.nms_threshold, op.nms_eta, int(not op.normalized), op.keep_top_k)
        kept = g.places(suppress(g, boxes, is_candidate, rule))
        best, index, depth = best.reshape(-1), index.reshape(-1), best.size(1)
        if op.keep_top_k >= 0:
            kept = kept[_best_of_each(g, best[kept], picture[kept / depth], pictures, op.keep_top_k)]
        if not is_shared:  # These come in the order of their rows, not of their scores.
            kept = kept[_ascending(g, kept / depth * width + places.reshape(-1)[kept])]
        columns = (
            label[kept / depth].cast(best.dtype).unsqueeze(1),
            best[kept].unsqueeze(1),
            boxes.reshape(-1, 4)[kept],
        )
        counts = _tally(g, picture[kept / depth], pictures).cast(np.int32)
        return [g("Concat", *columns, axis=1), index[kept], counts]

    has_any = (g("Size", groups) > 0) & g.constant(op.nms_top_k != 0)
    out, index, counts = g.branch(has_any, detections, nothing)
    out = out.reshape(out.size(0), 6)
    return out, index.cast(np.int32).reshape(g("Size", index), 1), counts


def _ascending(g: Writer, keys: Value) -> Value:
    return g.top(keys, keys.size(0), largest=False)[1]


def _tally(g: Writer, owners: Value, count: Value) -> Value:
    return g(
        "ScatterElements",
        g.fill(0, np.int64, count),
        owners,
        g.fill(1, np.int64, owners.shape()),
        reduction="add",
    )


def _best_of_each(g: Writer, scores: Value, owners: Value, count: Value, most: int) -> Value:
    """The places of each owner's highest scores, in their present order, which is that of the owners."""
    lengths = _tally(g, owners, count)
    longest = lengths.reduce("Max")
    rows = segments.padded_places(g, segments.offsets_of(g, lengths), longest)
    _, best = g.top(segments.with_last_row(g, scores, -math.inf)[rows], g("Min", longest, most))
    chosen = g("GatherElements", rows, best, axis=1).reshape(-1)
    chosen = chosen[g.places(chosen >= 0)]
    return chosen[_ascending(g, chosen)]


@lowers("roi_align")
def roi_align(g: Writer, op: Call) -> Value:
    offsets = _offsets(g, op.boxes, op.boxes_num).reshape(op.x.size(0) + 1)
    boxes = segments.checked(op.boxes, offsets)
    pooled = g(
        "RoiAlign",
        op.x,
        boxes,
        segments.segment_of_each_row(g, offsets),
        coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
        output_height=op.pooled_height,
        output_width=op.pooled_width,
        sampling_ratio=max(op.sampling_ratio, 0),
        spatial_scale=float(op.spatial_scale),
    )
    if op.sampling_ratio > 0 or not op.aligned:
        return pooled
    # A flat box gets no samples, and Paddle's average of them is NaN. A detector then finds nothing in it.
    scaled = boxes * op.spatial_scale - 0.5
    samples = g("Ceil", (scaled.part(1, 2, 4) - scaled.part(1, 0, 2)) / [op.pooled_width, op.pooled_height])
    is_flat = samples.reduce("Prod", 1).equals(0)
    return pooled * g("Where", is_flat, g.constant(math.nan, pooled.dtype), 1).unsqueeze(1, 2, 3)


@lowers("yolo_box")
def yolo_box(g: Writer, op: Call) -> tuple[Value, Value]:
    anchors = np.reshape(op.anchors, (-1, 1, 1, 2))
    pictures, count, grid = op.x.size(0), len(anchors), op.x.shape(2)
    overlaps, rest = op.x.part(1, 0, count), op.x.part(1, count * op.iou_aware, END)
    x = rest.reshape(pictures, count, 5 + op.class_num, grid).transpose(0, 1, 3, 4, 2)
    confidence = g("Sigmoid", x.part(4, 4, 5))
    if op.iou_aware:
        weighed = g("Pow", g("Sigmoid", overlaps).unsqueeze(4), op.iou_aware_factor)
        confidence = g("Pow", confidence, 1 - op.iou_aware_factor) * weighed

    # From here on, a pair is along x and then y.
    cells = g("NonZero", g.fill(True, bool, grid))[[1, 0]].transpose(1, 0).reshape(grid, 2).cast(x.dtype)
    limits = g("Gather", op.img_size, [[[[1, 0]]]], axis=1).cast(x.dtype)
    unit = limits / grid[[1, 0]].cast(x.dtype)
    centres = (cells + g("Sigmoid", x.part(4, 0, 2)) * op.scale_x_y - (op.scale_x_y - 1) / 2) * unit
    halves = g("Exp", x.part(4, 2, 4)) * (anchors / op.downsample_ratio / 2) * unit
    low, high = centres - halves, centres + halves
    if op.clip_bbox:
        low, high = g("Max", low, 0), g("Min", high, limits - 1)
    is_dropped, total = confidence < op.conf_thresh, grid.reduce("Prod") * count
    boxes = g("Where", is_dropped, 0, g("Concat", low, high, axis=4))
    scores = g("Where", is_dropped, 0, confidence) * g("Sigmoid", x.part(4, 5, END))
    return boxes.reshape(pictures, total, 4), scores.reshape(pictures, total, op.class_num)


@lowers("generate_proposals")
def generate_proposals(g: Writer, op: Call) -> tuple[Value, ...]:
    if op.nms_thresh <= 0:
        raise CannotLowerError("with an nms_thresh of 0, for which Paddle leaves the order open")
    offset, pictures = int(op.pixel_offset), op.scores.size(0)
    scores = g("Flatten", op.scores.transpose(0, 2, 3, 1))
    total = scores.size(1)
    scores, places = g.top(scores, g("Min", total, op.pre_nms_top_n) if op.pre_nms_top_n > 0 else total)
    deltas = op.bbox_deltas.transpose(0, 2, 3, 1).reshape(-1, 4)[
        places + (g.count(pictures) * total).unsqueeze(1)
    ]
    deltas, anchors = op.variances.reshape(-1, 4)[places] * deltas, op.anchors.reshape(-1, 4)[places]

    sizes = anchors.part(2, 2, 4) - anchors.part(2, 0, 2) + offset
    centres = deltas.part(2, 0, 2) * sizes + (anchors.part(2, 0, 2) + sizes * 0.5)
    halves = g("Exp", g("Min", deltas.part(2, 2, 4), _MOST_GROWTH)) * sizes / 2
    limits = g("Gather", op.im_shape, [[1, 0]], axis=1)
    low, high = (
        g("Max", g("Min", each, limits - offset), 0) for each in (centres - halves, centres + halves - offset)
    )
    is_fit = high - low + offset >= max(op.min_size, 1)
    if offset:
        is_fit = is_fit & (low + (high - low + offset) / 2 <= limits)
    boxes = g("Concat", low, high, axis=2)
    rule = Rule(op.nms_thresh, op.eta, offset, op.post_nms_top_n if op.post_nms_top_n > 0 else -1)
    is_kept = suppress(g, boxes, _count(is_fit, 2).equals(2), rule)

    # A picture with no proposal gets one of zeros.
    is_kept = g("Concat", is_kept, _count(is_kept, 1).equals(0).unsqueeze(1), axis=1)
    rows = g("Pad", g("Concat", boxes, scores.unsqueeze(2), axis=2), [0, 0, 0, 0, 1, 0]).reshape(-1, 5)
    rows, counts = rows[g.places(is_kept)], _count(is_kept, 1)
    return rows.part(1, 0, 4), rows.part(1, 4, 5), counts


@lowers("distribute_fpn_proposals")
def distribute_proposals(g: Writer, op: Call) -> tuple[Any, ...]:
    boxes, offsets = op.fpn_rois, _offsets(g, op.fpn_rois, op.rois_num)
    side = g("Sqrt", area(g, corners(g, boxes), int(op.pixel_offset)))
    octaves = g("Log", (side / op.refer_scale + 1e-6).cast(np.float64)) / math.log(2)
    levels = g("Clip", g("Floor", octaves.cast(boxes.dtype) + op.refer_level), op.min_level, op.max_level)
    chosen = [g.places(levels.equals(level)) for level in range(op.min_level, op.max_level + 1)]
    owners = segments.segment_of_each_row(g, offsets)
    counts = [_tally(g, owners[places], offsets.size(0) - 1) for places in chosen]
    order = g("Concat", *chosen, axis=0)
    restoring = g("ScatterElements", order, order, g.count(order.size(0))).cast(np.int32).unsqueeze(1)
    parts = [boxes[p].with_lod((segments.offsets_of(g, n),)) for p, n in zip(chosen, counts, strict=True)]
    return parts, [each.cast(np.int32) for each in counts], restoring
