"""Match a record batch's columns to a model's inputs, and its outputs to new columns."""

import logging
import math
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from tensorbind.arrow.arrays import arrow_type, depth_of, pack, unpack
from tensorbind.arrow.options import BatchOptions
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ConfigError, ShapeError, UnknownNameError, suggestion
from tensorbind.graph.analysis.rows import UNREADABLE, Rows
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor import Predictor
from tensorbind.predictor.predictor import session_of
from tensorbind.ragged.pooling import pool, pooled_type
from tensorbind.runtime.session import Session

_logger = logging.getLogger("tensorbind")
_obstacles = WeakKeyDictionary[Session, dict[Hashable, str | None]]()


class Columns:
    """The mapping for one schema. Making it refuses names that do not exist."""

    def __init__(self, options: BatchOptions, predictor: Predictor, schema: pa.Schema) -> None:
        self._options = options
        self._predictor = predictor
        self._schema = schema
        inputs = {spec.name: spec for spec in predictor.input_specs()}
        outputs = {spec.name: spec for spec in predictor.output_specs()}
        wanted = dict(options.outputs or {name: name for name in outputs})
        _check_known([*options.inputs, *options.constants], list(inputs), "The model has no input")
        _check_known(list(wanted), list(outputs), "The model has no output")
        _check_known(list(options.pool), list(wanted), "There is no output to pool named")

        self.inputs = [
            (spec, options.inputs.get(name, name))
            for name, spec in inputs.items()
            if name not in options.constants
            and (name in options.inputs or name in schema.names or not spec.optional)
        ]
        if not self.inputs:
            raise ConfigError("No input of the model is read from a column. Take one out of constants.")
        for spec, column in self.inputs:
            if schema.names.count(column) != 1:
                raise UnknownNameError(
                    f"Input {spec.name!r} needs exactly one column named {column!r}. Name another with "
                    f"inputs={{{spec.name!r}: column}}. {suggestion(column, schema.names)}"
                )
        self.outputs = [(outputs[name], column) for name, column in wanted.items()]
        for spec, _ in self.inputs + self.outputs:
            if spec.kind != "tensor":
                raise ConfigError(
                    f"{spec.name!r} is a {spec.kind}, which has no column type. Give it in constants if it "
                    "is an input, or list the other outputs in outputs."
                )
        _check_known(list(options.keep or ()), schema.names, "There is no column to keep named")
        self.kept = (
            list(range(len(schema))) if options.keep is None else list(map(schema.names.index, options.keep))
        )
        self.names = [schema.names[index] for index in self.kept] + list(wanted.values())
        for column in wanted.values():
            if self.names.count(column) > 1:
                raise ConfigError(
                    f"The result would have two columns named {column!r}. Rename the output with "
                    "outputs={output: column}, or list the columns to keep."
                )

    @property
    def fixed_rows(self) -> int | None:
        """The batch size, if the model takes only one."""
        sizes = [
            spec.shape[0] for spec, column in self.inputs if spec.shape and not self._levels(spec, column)
        ]
        return next((size for size in sizes if isinstance(size, int)), None)

    @property
    def joins(self) -> bool:
        """Whether rows may share a run. The first call for a model and its columns reads the graph."""
        session = session_of(self._predictor)
        key = tuple(tuple(spec.name for spec, _ in side) for side in (self.inputs, self.outputs))
        known = _obstacles.setdefault(session, {})
        if key not in known:
            known[key] = _row_obstacle(session, *key)
            if known[key] and self._options.batch_size != 1:
                _logger.warning("Each row runs alone, because %s.", known[key])
        return known[key] is None

    def run(self, batch: pa.RecordBatch) -> list[pa.Array]:
        """The new columns, over the predictor's results. The batch has rows, and no null in an input."""
        predictor = self._predictor
        for spec, column in self.inputs:
            values, lod = self._read(spec, batch.column(column), f"Column {column!r}")
            if lod and lod[-1] == [0]:
                # Documents with no sentences: nothing to run, and the results are the same empty lists.
                empty = batch.column(column).to_pylist()
                return [pa.array(empty, self.declared_type(output)) for output, _ in self.outputs]
            handle = predictor.get_input_handle(spec.name)
            handle.copy_from_cpu(values)
            handle.set_lod(lod)
        for name, value in self._options.constants.items():
            handle = predictor.get_input_handle(name)
            handle.copy_from_cpu(value)
            handle.set_lod([])
        predictor.run()
        return [self._write(spec, len(batch)) for spec, _ in self.outputs]

    def release(self) -> None:
        """Leave nothing set that a later user of the predictor, with other columns, would not overwrite."""
        for spec in self._predictor.input_specs():
            if spec.optional:
                self._predictor.get_input_handle(spec.name).unset()

    def declared_type(self, spec: TensorSpec) -> pa.DataType:
        """The type of an output's column, from the model's declarations."""
        if not spec.shape:
            raise ConfigError(
                f"The model does not declare the rows and rank of output {spec.name!r}. Run the function on "
                "a few rows and take the schema of the result."
            )
        dtype, depth = spec.dtype or DataType.FLOAT32, len(spec.shape) - 1 + self._output_levels(spec)
        if how := self._options.pool.get(spec.name):
            dtype, depth = pooled_type(dtype, how), depth - 1
        kind = arrow_type(dtype, f"Output {spec.name!r}")
        for _ in range(depth):
            kind = pa.list_(kind)
        return kind

    def _levels(self, spec: TensorSpec, column: str) -> int:
        """How many of the column's lists are LoD levels."""
        if spec.shape is None:
            return int(spec.ragged)
        return max(depth_of(self._schema.field(column).type) + 1 - len(spec.shape), int(spec.ragged))

    def _output_levels(self, spec: TensorSpec) -> int:
        config = self._predictor.config()
        levels = {source.name: self._levels(source, column) for source, column in self.inputs}
        if config.ragged:
            return levels.get(config.ragged.inputs[0], 1) - (not spec.ragged)
        rows = (spec.shape or [None])[0]
        alike = (
            source.name
            for source, _ in self.inputs
            if isinstance(rows, str) and (source.shape or [])[:1] == [rows]
        )
        return levels.get(config.output_lod.get(spec.name, "")) or max(
            map(levels.__getitem__, alike), default=0
        )

    def _read(self, spec: TensorSpec, column: pa.Array, subject: str) -> tuple[Array, list[list[int]]]:
        depth = depth_of(column.type)
        if spec.ragged and not depth:
            raise ShapeError(
                f"{subject} is {column.type}, but input {spec.name!r} takes sequences. Give lists."
            )
        most = depth + 1 - spec.ragged
        rank = most if spec.shape is None else min(max(len(spec.shape), 1), most)
        values, lod = unpack(column, subject, rank=rank, allow_copy=True)
        axes: list[Any] = (spec.shape or [])[1:]
        if axes and all(isinstance(size, int) for size in axes):
            # A table stores a picture as one flat list, and a single feature as a plain column. Any other
            # shape is the column's own word, and may differ from the model's only by axes of 1.
            stated, wanted = ([size for size in shape if size != 1] for shape in (values.shape[1:], axes))
            is_flat = rank <= 2 and math.prod(stated) == math.prod(axes)
            if not len(values) or (rank <= len(axes) and (is_flat or stated == wanted)):
                values = values.reshape(len(values), *axes)
        return values, lod

    def _write(self, spec: TensorSpec, rows: int) -> pa.Array:
        handle, subject = self._predictor.get_output_handle(spec.name), f"Output {spec.name!r}"
        lod = handle.lod()
        if how := self._options.pool.get(spec.name):
            if not lod:
                raise ConfigError(f"{subject} has no sequences to pool. Remove it from pool.")
            values, lod = pool(handle, how), lod[:-1]
        elif spec.is_bindable and not handle.place().is_cuda:
            values = np.asarray(handle.data())
        else:
            values = handle.copy_to_cpu()
        if (len(lod[0]) - 1 if lod else len(values) if values.ndim else None) != rows:
            raise ShapeError(
                f"{subject} has shape {list(values.shape)} for {rows} rows, so it cannot be a column. "
                "List the other outputs in outputs."
            )
        # Spark reads no fixed-size lists.
        return pack(values, lod, subject, fixed_size=False, allow_copy=True)


def _row_obstacle(session: Session, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> str | None:
    if (ragged := session.config.ragged) is not None:
        # For a padded model, the predictor decides which sequences share a run.
        return "the model takes packed data, and may not keep its sequences apart" if ragged.offsets else None
    if session.graph is None:
        return UNREADABLE
    return Rows(session.graph, dict.fromkeys(inputs, 0)).obstacle(dict.fromkeys(outputs, 0))


def _check_known(names: list[str], known: list[str], problem: str) -> None:
    for name in names:
        if name not in known:
            raise UnknownNameError(f"{problem} {name!r}. {suggestion(name, known)}")
