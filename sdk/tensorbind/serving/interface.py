"""A model's tensors as clients see them: its own declarations, narrowed by its configuration."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorbind.config.base import brief
from tensorbind.errors import ConfigError, ModelError, suggestion
from tensorbind.graph.specs import TensorSpec
from tensorbind.serving.class_tables import ClassTable
from tensorbind.serving.logs import log
from tensorbind.serving.protocol.tensors import DATATYPES, WIRE_NAMES, Shape
from tensorbind.serving.repository.model_config import BACKEND, inside
from tensorbind.serving.repository.plan import Plan
from tensorbind.text import decode

LOD_SUFFIX = ".lod"
TYPE_NAMES = ("", *DATATYPES)


@dataclass(frozen=True, slots=True)
class Port:
    """One input or output. In shapes, -1 is any size and None is any rank."""

    name: str
    datatype: str
    shape: Shape | None
    optional: bool = False
    ragged: bool = False
    lod_of: str = ""
    """The ragged tensor whose offsets this one holds."""
    inner_shape: Shape | None = None
    """The shape inside the model, where the configuration reshapes it."""
    labels: tuple[str, ...] = ()
    source: str = ""
    """The output of the predictor that it shows, if that has another name."""

    def admits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        # Mostly the first axis alone is free.
        return (shape[1:] == self.shape[1:] and self.shape[:1] == (-1,)) or all(map(_fits, self.shape, shape))

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "datatype": self.datatype,
            "shape": [-1] if self.shape is None else self.shape,
        }


def _fits(declared: int, size: int) -> bool:
    return declared == size or declared < 0


def reshaped(shape: Shape, source: Shape, target: Shape) -> Shape:
    """`shape`, which follows the pattern `source`, in the pattern `target`. Free sizes keep their order."""
    free = (size for size, declared in zip(shape, source, strict=True) if declared < 0)
    return tuple(next(free) if size < 0 else size for size in target)


class Interface:
    """`state` maps the outputs that are fed back to their inputs. `tables` stand in for outputs of maps."""

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        state: Mapping[str, str],
        tables: Mapping[str, ClassTable],
    ) -> None:
        declared, self._is_onnx = plan.declared, plan.backend == BACKEND
        controls = {control.name for control in declared.sequence_batching.control_input}
        self.is_ragged = self._is_onnx and plan.config.ragged is not None
        self.is_stateful = bool(
            state or controls or (not self._is_onnx and declared.HasField("sequence_batching"))
        )
        self.max_batch_size: int = 0 if self.is_ragged else declared.max_batch_size
        """Above 0, the first axis of every tensor is the batch, and no request may have more rows."""
        self.classifies_rows = bool(self.max_batch_size or not declared.output)
        self._folder = plan.folder

        hidden = {*state.values(), *controls}
        inputs = [spec for spec in inputs if spec.name not in hidden]
        if unusable := [spec for spec in inputs if not (spec.optional or _travels(spec))]:
            raise ModelError(f"{_cannot_travel(unusable[0])} Export the model with plain tensor inputs.")
        inputs = [spec for spec in inputs if _travels(spec)]
        listed, sources = {entry.name for entry in declared.output}, {t.source: t for t in tables.values()}
        outputs = [
            *(spec for spec in outputs if spec.name not in sources or sources[spec.name].is_output),
            *(
                replace(spec, name=n)
                for n, table in tables.items()
                for spec in outputs
                if spec.name == table.source
            ),
        ]
        outputs = [spec for spec in outputs if spec.name in listed or spec.name not in state]
        for spec in outputs:
            if not _travels(spec):
                log(logging.WARNING, "output left out", model=plan.name, cause=_cannot_travel(spec))
        outputs = [spec for spec in outputs if _travels(spec)]
        self.is_batched = bool(self.max_batch_size) or (
            self._is_onnx and not self.is_ragged and _implies_a_batch(declared, inputs, outputs)
        )
        """Whether the configuration's dims leave out the first axis."""
        self.classifies_rows |= self.is_batched

        self.inputs = self._ports(inputs, declared.input, "input", hidden)
        self.required = frozenset(name for name, port in self.inputs.items() if not port.optional)
        self.outputs = self._ports(outputs, declared.output, "output", ())
        for name, table in tables.items():
            if port := self.outputs.get(name):
                self.outputs[name] = replace(port, source=table.source, labels=port.labels or table.labels)
        if listed:
            self.outputs = {
                name: port for name, port in self.outputs.items() if (port.lod_of or name) in listed
            }
        if not self.outputs and self._is_onnx:
            raise ModelError(
                "The protocol can carry none of its outputs. Export it with plain tensor outputs."
            )

    @classmethod
    def as_declared(cls, plan: Plan) -> "Interface":
        """For a model that has no graph, so that its configuration says everything."""

        def spec(entry: Any, role: str) -> TensorSpec:
            if not 0 < entry.data_type < len(TYPE_NAMES):
                raise ConfigError(
                    f"The configuration's {role} {brief(entry.name)} needs a data_type. Add it."
                )
            dtype = DATATYPES[TYPE_NAMES[entry.data_type]]
            return TensorSpec(entry.name, dtype, None, optional=role == "input" and entry.optional)

        declared = plan.declared
        if not declared.input and not declared.output:
            raise ConfigError("The configuration lists no input and no output. Declare them in config.pbtxt.")
        inputs = [spec(entry, "input") for entry in declared.input]
        return cls(plan, inputs, [spec(entry, "output") for entry in declared.output], {}, {})

    def _ports(
        self, specs: Iterable[TensorSpec], entries: Any, role: str, state: Collection[str]
    ) -> dict[str, Port]:
        ports = {spec.name: self._port(spec, role) for spec in specs}
        for entry in entries:
            if entry.name in state:
                raise ConfigError(
                    f"The configuration lists {entry.name!r} as an input, but the server feeds it. Drop it."
                )
            if entry.name not in ports:
                raise ConfigError(
                    f"The configuration has {role} {brief(entry.name)}, which the model lacks. "
                    + suggestion(entry.name, ports)
                )
            ports[entry.name] = self._configured(ports[entry.name], entry, role)
        for name in [name for name, port in ports.items() if port.ragged]:
            if name + LOD_SUFFIX in ports:
                raise ModelError(f"{name + LOD_SUFFIX!r} is needed for the offsets of {name!r}. Rename it.")
            ports[name + LOD_SUFFIX] = Port(name + LOD_SUFFIX, "INT64", (-1,), optional=True, lod_of=name)
        return ports

    def _port(self, spec: TensorSpec, role: str) -> Port:
        shape = None if spec.shape is None else tuple(dim if type(dim) is int else -1 for dim in spec.shape)
        batch = self.max_batch_size
        if (
            batch
            and role == "input"
            and shape is not None
            and not (shape and _fits(shape[0], 1 if batch == 1 else -1))
        ):
            raise ConfigError(
                f"max_batch_size is {batch}, but input {spec.name!r} has shape {spec.shape_text}, with no "
                "free first axis. Set max_batch_size to 0."
            )
        assert spec.dtype is not None
        return Port(spec.name, WIRE_NAMES[spec.dtype], shape, spec.optional, spec.ragged)

    def _configured(self, port: Port, entry: Any, role: str) -> Port:
        subject = f"The configuration's {role} {port.name!r}"
        if entry.data_type not in (0, TYPE_NAMES.index(port.datatype)):
            raise ConfigError(
                f"{subject} has another data_type than the model's, {port.datatype}. Correct it."
            )
        if role == "output" and entry.label_filename:
            port = replace(port, labels=_labels(inside(self._folder, entry.label_filename, "label_filename")))
        if role == "input" and entry.allow_ragged_batch and not port.ragged and self._is_onnx:
            raise ConfigError(
                f"{subject} allows ragged batches. Declare them under ragged in tensorbind.toml."
            )
        if self.is_ragged or not entry.dims:
            return port
        batch = (-1,) if self.is_batched else ()
        outer = batch + tuple(max(size, -1) for size in entry.dims)
        inner = (
            batch + tuple(max(size, -1) for size in entry.reshape.shape)
            if entry.HasField("reshape")
            else outer
        )
        if port.shape is not None and len(port.shape) == len(batch) and inner == (*batch, 1):
            inner = batch  # Triton has no scalars, and declares one element.
        if (inner.count(-1), abs(math.prod(inner))) != (outer.count(-1), abs(math.prod(outer))):
            raise ConfigError(f"{subject} cannot be reshaped between {brief(outer)} and {brief(inner)}.")
        own = port.shape
        if own is not None:
            if len(own) != len(inner) or any(
                min(pair) >= 0 and pair[0] != pair[1] for pair in zip(own, inner, strict=True)
            ):
                raise ConfigError(
                    f"{subject} comes to shape {brief(list(inner))}, but the model has {list(own)}. "
                    "With max_batch_size above 0, dims leave out the first axis."
                )
            if inner == outer:
                return replace(port, shape=tuple(map(max, own, inner)))
        return replace(port, shape=outer, inner_shape=None if inner == outer else inner)

    def describe(self, config: Any, max_rows: int) -> None:
        """Complete a ModelConfig message with the tensors that it does not list."""
        config.max_batch_size = self.max_batch_size or (max_rows if self.is_batched else 0)
        for ports, entries in ((self.inputs, config.input), (self.outputs, config.output)):
            listed = {entry.name: entry for entry in entries}
            for name, port in ports.items():
                entry = listed[name] if name in listed else entries.add(name=name)
                entry.data_type = TYPE_NAMES.index(port.datatype)
                entry.dims[:] = [-1] if port.shape is None else port.shape[1 if self.is_batched else 0 :]
                if ports is self.inputs:
                    entry.optional = port.optional


def _implies_a_batch(declared: Any, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> bool:
    """As Triton completes a configuration: every first axis is free, and no declared dims include it."""
    for specs, entries in ((inputs, declared.input), (outputs, declared.output)):
        ranks = {e.name: len(e.reshape.shape if e.HasField("reshape") else e.dims) for e in entries if e.dims}
        for spec in specs:
            if not spec.shape or type(spec.shape[0]) is int or ranks.get(spec.name, 0) >= len(spec.shape):
                return False
    return True


def _travels(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and spec.dtype in WIRE_NAMES


def _cannot_travel(spec: TensorSpec) -> str:
    what = f"of type {spec.dtype}" if spec.kind == "tensor" else f"a {spec.kind}"
    return f"{spec.name!r} is {what}, which the protocol cannot carry."


def _labels(path: Path) -> tuple[str, ...]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"label_filename {path.name!r} cannot be read: {error.strerror}.") from None
    return tuple(decode(data, f"label_filename {path.name!r}", ConfigError).splitlines())
