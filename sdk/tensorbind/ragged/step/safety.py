"""Which sequences may share a run without changing one another's results."""

import logging

import onnx

from tensorbind.config.ragged import Ragged
from tensorbind.graph.analysis.rows import UNREADABLE, Padding, Rows
from tensorbind.graph.analysis.tracing import Level
from tensorbind.ragged.step.layout import PaddedLayout
from tensorbind.ragged.step.trial import Trial

_logger = logging.getLogger("tensorbind")


def examine(model: onnx.ModelProto | None, ragged: Ragged, layout: PaddedLayout, trial: Trial) -> None:
    """Note the answer in `layout`, and log why if it costs speed. Runs the model if rows are independent."""
    rows = {name: each.batch_axis for name, each in layout.inputs.items() if each.batch_axis is not None}
    outputs = {name: each.batch_axis or 0 for name, each in layout.outputs.items()}
    if model is None or (obstacle := Rows(model, rows).obstacle(outputs)):
        if ragged.max_batch != 1:
            _logger.warning(
                "Each sequence runs alone, because %s.", UNREADABLE if model is None else obstacle
            )
        return
    layout.joins = True
    wanted = [number for number, axis in enumerate(layout.length_axes) if axis.pads and axis.fixed is None]
    verdicts = {number: _padding(model, ragged, layout, rows, number) for number in wanted}
    reasons = [reason for level, reason in verdicts.values() if level is Level.SPOILT]
    if widens := frozenset(number for number, (level, _) in verdicts.items() if level < Level.SPOILT):
        level, reason = max(verdicts[number] for number in widens)
        is_harmless = trial.padding_is_harmless(widens, is_masked=level < Level.UNKNOWN)
        if is_harmless is False:
            reasons.append(
                "padding changed the outcome in a trial" + f", and {reason}" * (level > Level.PROVED)
            )
        elif is_harmless is None and level > Level.PROVED:
            reasons.append(f"{reason}, and the model does not run on made-up inputs to show otherwise")
        else:
            layout.rests_on_trial = level > Level.PROVED
            for number in widens:
                layout.length_axes[number].widens = True
    if reasons:
        _logger.warning("Only sequences of equal length run together, because %s.", reasons[0])


def _padding(
    model: onnx.ModelProto, ragged: Ragged, layout: PaddedLayout, rows: dict[str, int], number: int
) -> tuple[Level, str]:
    padded, lengths, cut = {}, [], {}
    for name, each in layout.inputs.items():
        if each.seq_axis == number and each.role == "lengths":
            lengths.append(name)
        elif each.seq_axis == number and each.length_axis is not None:
            fill = ragged.first_position if each.role == "positions" else each.value.ravel().tolist()[-1]
            padded[name] = each.length_axis, fill if each.spec.is_bindable else None
    for name, each in layout.outputs.items():
        cut[name] = each.length_axis if each.seq_axis == number else None
    return Padding(model, padded, rows, lengths, left=ragged.padding == "left").verdict(cut)
