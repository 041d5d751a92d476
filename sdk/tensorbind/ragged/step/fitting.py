"""Match Ragged settings to a padded model's declared shapes, or say why they do not fit."""

from dataclasses import replace
from typing import Any

import numpy as np

from tensorbind.config.ragged import Ragged
from tensorbind.errors import ConfigError
from tensorbind.graph.specs import Dim, TensorSpec
from tensorbind.ragged.step import checks
from tensorbind.ragged.step.layout import LengthAxis, PaddedLayout, PaddedTensor


def fit(ragged: Ragged, inputs: checks.Specs, outputs: checks.Specs) -> PaddedLayout:
    fitter = _Fitter(ragged, inputs)
    tensors, shared = dict(fitter.packed), []
    for setting, name, source in ragged.made():
        tensors[name] = fitter.made(setting, inputs[name], source)
    for name, value in ragged.fill.items():
        tensors[name] = fitter.filled(inputs[name], value)
    for name, spec in inputs.items():
        if name not in tensors and not fitter.is_left_unset(spec):
            if tensor := fitter.other_input(spec):
                tensors[name] = tensor
            else:
                shared.append(name)
    results = {name: fitter.output(spec) for name, spec in outputs.items() if name not in ragged.drop}
    for name, lengths in ragged.output_lengths.items():
        spec = outputs[lengths]
        if checks.element_type(spec).kind != "int" or any(dim != 1 for dim in (spec.shape or [])[1:]):
            raise ConfigError(
                f"ragged.output_lengths takes the lengths of {name!r} from {lengths!r}, which is "
                f"{spec.dtype} {spec.shape_text}. Name an output with one integer for each sequence."
            )
    fixed_batch = fitter.batch if isinstance(fitter.batch, int) else None
    return PaddedLayout(fitter.length_axes, fixed_batch, tensors, shared, results)


class _Fitter:
    def __init__(self, ragged: Ragged, inputs: checks.Specs) -> None:
        self.ragged = ragged
        self.usual_batch, self.usual_length = (1, 0) if ragged.time_major else (0, 1)
        self.described = {source for setting, _, source in ragged.made() if setting in ("mask", "lengths")}
        self.batch: Dim = None
        self.length_axes: list[LengthAxis] = []
        self.packed: dict[str, PaddedTensor] = {}
        for name in ragged.inputs:
            self.packed[name] = self._packed(inputs[name])
        for seq_axis in self.length_axes:
            self._settle(seq_axis, inputs)

    def made(self, setting: Any, spec: TensorSpec, source: str) -> PaddedTensor:
        seq_axis = self.packed[source].seq_axis
        batch = self._batch_axis(spec)
        length = None
        if setting != "lengths":
            length = self._length_axis(spec, seq_axis, batch)
        elif spec.shape is None:
            batch = 0
        tensor = PaddedTensor(spec, setting, batch, length, seq_axis)
        missing = batch is None or (length is None and setting != "lengths")
        if missing or any(dim != 1 for dim in tensor.element_dims()):
            unit = "sequence" if setting == "lengths" else "element"
            raise ConfigError(
                f"ragged.{setting} makes one value for each {unit} of {source!r} "
                f"{self.packed[source].spec.shape_text}, but {spec.name!r} has shape {spec.shape_text}. "
                f"Name the input that takes the {setting}."
            )
        if setting != "mask":
            return tensor
        values = [checks.constant(value, spec, "mask_values") for value in self.ragged.mask_values]
        return replace(tensor, value=np.stack(values))

    def filled(self, spec: TensorSpec, value: float) -> PaddedTensor:
        tensor = PaddedTensor(spec, "fill", None, value=checks.constant(value, spec, "fill"))
        if spec.shape is not None and all(isinstance(dim, int) for dim in spec.shape):
            return tensor
        batch = self._batch_axis(spec)
        seq_axis, length = next(iter(self._named_lengths(spec)), (0, None))
        if length is None and len(spec.shape or ()) <= 2:
            length = self._axis(spec, None, self.usual_length, batch)
        tensor = replace(tensor, batch_axis=batch, length_axis=length, seq_axis=seq_axis)
        if not all(isinstance(dim, int) for dim in tensor.element_dims()):
            raise ConfigError(
                f"ragged.fill cannot size {spec.name!r} {spec.shape_text}: it has an axis that is neither "
                "fixed, the batch nor the length. Remove it from fill and set it as an ordinary input."
            )
        return tensor

    def is_left_unset(self, spec: TensorSpec) -> bool:
        return spec.optional and bool(self._named_lengths(spec)) and spec.name not in self.ragged.shared

    def other_input(self, spec: TensorSpec) -> PaddedTensor | None:
        """Its tensor if it has a row for each sequence, or None if all runs share it."""
        name = spec.name
        if name in self.ragged.shared or spec.kind != "tensor":
            return None
        if name in self.ragged.per_sequence:
            return self._per_sequence(spec)
        first = self.packed[self.ragged.inputs[0]].spec
        all_fixed = self.length_axes[0].fixed is not None and spec.shape == (first.shape or [])[:2]
        if self._named_lengths(spec) or all_fixed:
            raise ConfigError(
                f"Input {name!r} {spec.shape_text} has a value for each padded element, but Ragged does not "
                f"say where it comes from. Add it to inputs, or have it made: mask={name!r}, "
                f"positions={name!r} or fill={{{name!r}: 0}}."
            )
        if (axis := self._batch_axis(spec)) is None:
            return None
        dim = spec.shape[axis] if spec.shape else None
        if isinstance(dim, str) and isinstance(self.batch, str) and dim != self.batch:
            raise ConfigError(
                f"Axis {dim!r} of input {name!r} may or may not be the batch, {self.batch!r}. Add "
                f"per_sequence=[{name!r}] to Ragged if it has a row for each sequence, or shared=[{name!r}] "
                "if every run takes it whole."
            )
        return self._per_sequence(spec)

    def output(self, spec: TensorSpec) -> PaddedTensor:
        name = spec.name
        if name in self.ragged.per_sequence or name in self.ragged.output_lengths.values():
            return self._per_sequence(spec)
        if name in self.ragged.outputs or name in self.ragged.output_lengths:
            return self._declared_output(spec)
        batch, named = self._batch_axis(spec), self._named_lengths(spec)
        if spec.kind != "tensor" or spec.optional or batch is None or len(named) > 1:
            what = (
                spec.shape_text
                if spec.kind == "tensor" and not spec.optional
                else "is no plain tensor, so it"
            )
            raise ConfigError(
                f"Output {name!r} {what} has neither a row for each sequence nor one for each element, and "
                f"cannot be put together from several runs. Leave it out with drop=[{name!r}], or, if its "
                "declared shape is wrong, add it to per_sequence or outputs in Ragged."
            )
        axes = [self._axis(spec, seq_axis.dim, self.usual_length, batch) for seq_axis in self.length_axes]
        found = [(seq_axis, axis) for seq_axis, axis in enumerate(axes) if axis is not None]
        found = [(seq_axis, axis) for seq_axis, axis in found if not named or axis == named[0][1]]
        if not found:
            return self._per_sequence(spec)
        seq_axis, axis = found[0]
        size = (spec.shape or [None, None])[axis]
        # With a fixed length of 128, [batch, 128] may as well be an embedding.
        if len(found) > 1 or (isinstance(size, int) and len(spec.shape or ()) == 2):
            raise ConfigError(
                f"The shape of output {name!r}, {spec.shape_text}, does not tell what its rows are. Add "
                f"outputs={{{name!r}: {self.length_axes[seq_axis].inputs[0]!r}}} to Ragged if it has one "
                f"for each element of that input, or per_sequence=[{name!r}] if it has one for each sequence."
            )
        guessed = not named and self.length_axes[seq_axis].fixed is None
        return PaddedTensor(
            spec,
            "packed",
            batch,
            axis,
            seq_axis,
            source=self.length_axes[seq_axis].inputs[0],
            guessed=guessed,
        )

    def _declared_output(self, spec: TensorSpec) -> PaddedTensor:
        name = spec.name
        if spec.shape is not None and len(spec.shape) < 2:
            raise ConfigError(
                f"Ragged is told to pack output {name!r}, but its shape, {spec.shape_text}, has no axis for "
                "the length. Remove it from outputs and output_lengths."
            )
        source = self.ragged.outputs.get(name)
        seq_axis = self.packed[source].seq_axis if source else 0
        batch = self._batch_axis(spec)
        batch = self.usual_batch if batch is None else batch
        length = self._length_axis(spec, seq_axis, batch)
        length = int(batch == 0) if length is None else length
        if source:
            return PaddedTensor(spec, "packed", batch, length, seq_axis, source=source)
        return PaddedTensor(spec, "own_lengths", batch, length, source=self.ragged.output_lengths[name])

    def _per_sequence(self, spec: TensorSpec) -> PaddedTensor:
        if spec.shape == [] or self._named_lengths(spec):
            raise ConfigError(
                f"{spec.name!r} {spec.shape_text} cannot have one row for each sequence: it "
                f"{'has the padded length as an axis' if spec.shape else 'is a scalar'}. "
                "Remove it from ragged.per_sequence."
            )
        batch = 0 if spec.shape is None else self._batch_axis(spec) or 0
        return PaddedTensor(spec, "per_sequence", batch, source=self.ragged.inputs[0])

    def _packed(self, spec: TensorSpec) -> PaddedTensor:
        shape = [None, None] if spec.shape is None else spec.shape
        if len(shape) < 2:
            raise ConfigError(
                f"ragged.inputs names {spec.name!r}, but its shape, {spec.shape_text}, has no room for a "
                "batch and a length. If the model takes packed data, name the input for its offsets in "
                "offsets."
            )
        length = self.usual_length
        later = [axis for axis in range(2, len(shape)) if not isinstance(shape[axis], int)]
        if (chosen := self.ragged.length_axis) is not None:
            if not -len(shape) <= chosen < len(shape) or (length := chosen % len(shape)) == self.usual_batch:
                raise ConfigError(
                    f"ragged.length_axis is {chosen}, but {spec.name!r} has shape {spec.shape_text}. "
                    "Give one of its axes other than the batch."
                )
        elif isinstance(shape[length], int) and later:  # As in [batch, channels, time].
            if len(later) > 1:
                raise ConfigError(
                    f"The length of {spec.name!r} {spec.shape_text} could be any of the axes {later}. "
                    "Name it with length_axis in Ragged."
                )
            length = later[0]
        batch, dim = shape[self.usual_batch], shape[length]
        if isinstance(dim, str) and dim == batch:  # Some exporters give every free axis one name.
            batch = dim = None
        if "batch" in str(dim).lower() and "batch" not in str(batch).lower() and chosen is None:
            raise ConfigError(
                f"{spec.name!r} has shape {spec.shape_text}, so Ragged would take its batch for the length "
                f"and mix the sequences. Set time_major={not self.ragged.time_major}, or "
                f"length_axis={length} if that axis is the length."
            )
        if isinstance(batch, int) and isinstance(self.batch, int) and batch != self.batch:
            raise ConfigError(
                f"ragged.inputs have fixed batches of {self.batch} and of {batch} ({spec.name!r}), so their "
                "sequences cannot pair up. Remove one, or set time_major if the length comes first."
            )
        if self.batch is None or isinstance(batch, int):
            self.batch = batch
        pad = self.ragged.pad_value
        pad = pad.get(spec.name) if isinstance(pad, dict) else pad
        value = checks.constant(pad or 0, spec, "pad_value")
        return PaddedTensor(spec, "packed", self.usual_batch, length, self._join_track(spec.name, dim), value)

    def _join_track(self, name: str, dim: Dim) -> int:
        for index, seq_axis in enumerate(self.length_axes):
            described = not self.described.isdisjoint(seq_axis.inputs)
            # An input with no mask of its own is covered by the mask of one that is declared alike.
            covered = described != (name in self.described)
            if seq_axis.dim == dim and (covered or (isinstance(dim, str) and not described)):
                seq_axis.inputs.append(name)
                return index
        self.length_axes.append(LengthAxis([name], dim))
        return len(self.length_axes) - 1

    def _settle(self, seq_axis: LengthAxis, inputs: checks.Specs) -> None:
        ragged, pad = self.ragged, self.ragged.pad_value
        given = self.described | set(pad if isinstance(pad, dict) else () if pad is None else seq_axis.inputs)
        wanted = ragged.padding != "auto" or bool(ragged.buckets) or not given.isdisjoint(seq_axis.inputs)
        seq_axis.pads = ragged.padding != "none" and (wanted or seq_axis.fixed is not None)
        if seq_axis.fixed is not None and not seq_axis.pads:
            raise ConfigError(
                f"ragged.padding is 'none', but {seq_axis.inputs[0]!r} has a fixed length of "
                f"{seq_axis.fixed}, which only padding can reach. Remove the setting, or export the model "
                "with a free length."
            )
        limits = (checks.length_limit(ragged, seq_axis.inputs, inputs), seq_axis.fixed)
        seq_axis.limit = min((limit for limit in limits if limit is not None), default=None)

    def _named_lengths(self, spec: TensorSpec) -> list[tuple[int, int]]:
        """For each axis that bears a length's name: which length, and the axis."""
        names = [seq_axis.dim for seq_axis in self.length_axes]
        dims = enumerate(spec.shape or ())
        return [(names.index(dim), axis) for axis, dim in dims if isinstance(dim, str) and dim in names]

    def _batch_axis(self, spec: TensorSpec) -> int | None:
        return self._axis(spec, self.batch, self.usual_batch, None)

    def _length_axis(self, spec: TensorSpec, seq_axis: int, batch: int | None) -> int | None:
        """In a tensor that is known to have one, any axis of the fixed length will do."""
        fixed = self.length_axes[seq_axis].fixed
        equal = (
            axis for axis, dim in enumerate(spec.shape or ()) if fixed and dim == fixed and axis != batch
        )
        found = self._axis(spec, self.length_axes[seq_axis].dim, self.usual_length, batch)
        return next(equal, None) if found is None else found

    def _axis(self, spec: TensorSpec, dim: Dim, usual: int, taken: int | None) -> int | None:
        """The axis that is declared as `dim`, or else a free one that has no other meaning."""
        if spec.shape is None:
            return usual
        axes = {axis: size for axis, size in enumerate(spec.shape) if axis != taken}
        if isinstance(dim, str) and dim in axes.values():
            return next(axis for axis, size in axes.items() if size == dim)
        meant = {self.batch, *(seq_axis.dim for seq_axis in self.length_axes)} - {None}
        free = [axis for axis, size in axes.items() if not isinstance(size, int) and size not in meant]
        if isinstance(dim, int):
            free = [axis for axis in (usual, 0) if axes.get(axis) == dim] or free
        return usual if usual in free else next(iter(free), None)
