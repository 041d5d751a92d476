"""BatchPredictor: a model as a function over Arrow record batches."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from tensorbind.arrow import loaded
from tensorbind.arrow.columns import Columns
from tensorbind.arrow.options import BatchOptions
from tensorbind.arrow.rows import bytes_of, null_rows, rows_of
from tensorbind.config import Config
from tensorbind.dtypes import Array
from tensorbind.errors import ArgumentError, ConfigError, RunError
from tensorbind.predictor.predictor import as_config
from tensorbind.ragged.pooling import Pooling

_MOST_ROWS = 4096
_MOST_INPUT_BYTES = 4 << 20


class BatchPredictor:
    """Adds a model's outputs to record batches as columns. It is picklable and safe to call from threads.

    The model is loaded on first use, once in each process, however many copies of the function arrive there.

    - `inputs`: for an input, its column, if the names differ.
    - `outputs`: the outputs to add, or for each its column. By default all.
    - `pool`: for an output with sequences, how to reduce each to one row.
    - `constants`: for an input that no column holds, its value.
    - `keep`: the columns to pass through, with no copy. By default all.
    - `nulls`: whether a row with a null input gets null outputs, or is an error.
    - `batch_size`: the most rows in one run. By default 4,096, or fewer if they pass 4 MiB.
    """

    _version: str | None = None

    def __init__(
        self,
        config: Config | str | os.PathLike[str] | bytes,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: str | Sequence[str] | Mapping[str, str] | None = None,
        pool: Mapping[str, Pooling] | None = None,
        constants: Mapping[str, Any] | None = None,
        keep: str | Sequence[str] | None = None,
        nulls: Literal["propagate", "error"] = "propagate",
        batch_size: int | None = None,
    ) -> None:
        self._config = as_config(config)
        if self._config.state:
            raise ConfigError(
                "Batches reach workers in no fixed order, so the Config cannot have state. Remove it."
            )
        given = {"inputs": inputs, "outputs": outputs, "pool": pool, "constants": constants, "keep": keep}
        settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        self._options = BatchOptions(**settings, nulls=nulls, batch_size=batch_size)

    def __call__(self, data: Any) -> Any:
        """A RecordBatch for a RecordBatch, a Table for a Table, and for an iterable of batches a lazy one.

        The inputs are copied once. The new columns hold the results with no copy, and belong to the caller.
        """
        if isinstance(data, pa.RecordBatch):
            pieces = list(self._results([data]))
            if len(pieces) == 1:
                return pieces[0]
            if not pieces:
                return pa.RecordBatch.from_pylist([], self.schema(data.schema))
            columns = [pa.concat_arrays(parts) for parts in zip(*(p.columns for p in pieces), strict=True)]
            return pa.RecordBatch.from_arrays(columns, schema=pieces[0].schema)
        if isinstance(data, pa.Table):
            pieces = list(self._results(data.to_batches()))
            return pa.Table.from_batches(pieces, None if pieces else self.schema(data.schema))
        if not isinstance(data, Iterable) or isinstance(data, Mapping | str) or hasattr(data, "columns"):
            raise _not_batches(data)
        return self._results(data)

    def schema(self, schema: pa.Schema) -> pa.Schema:
        """The schema of the results for batches of `schema`. Loads the model."""
        if not isinstance(schema, pa.Schema):
            raise ArgumentError(
                f"Expected a pyarrow.Schema, not {reprlib.repr(schema)}. For a Spark DataFrame, use "
                "pyspark.sql.pandas.types.to_arrow_schema(frame.schema)."
            )
        with self._columns(loaded.Job(self._config, self._version), schema) as columns:
            return _extended(schema, columns, [columns.declared_type(spec) for spec, _ in columns.outputs])

    def __repr__(self) -> str:
        return f"BatchPredictor({self._config!r})"

    def __getstate__(self) -> dict[str, Any]:
        # The tasks of a job are copies of one pickle, so that is where the job's version is fixed.
        return vars(self) | {"_version": self._version or loaded.current_version(self._config)}

    @contextmanager
    def _columns(self, job: loaded.Job, schema: pa.Schema) -> Iterator[Columns]:
        with job.borrowed() as predictor:
            columns = Columns(self._options, predictor, schema)
            try:
                yield columns
            finally:
                columns.release()

    def _results(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        seen, job = 0, loaded.Job(self._config, self._version)
        kinds: list[pa.DataType] | None = None
        # Rows that are all null take their type from a run, if the model does not declare it.
        waiting: list[tuple[pa.RecordBatch, Columns]] = []
        for batch in batches:
            if not isinstance(batch, pa.RecordBatch):
                raise _not_batches(batch)
            with self._columns(job, batch.schema) as columns:
                for piece, new in self._runs(batch, columns, seen):
                    if new is not None:
                        kinds = [array.type for array in new]
                    elif kinds is None and all(spec.shape for spec, _ in columns.outputs):
                        kinds = [columns.declared_type(spec) for spec, _ in columns.outputs]
                    if new is None:
                        waiting.append((piece, columns))
                    while waiting and kinds is not None:
                        yield _with_nulls(*waiting.pop(0), kinds)
                    if new is not None:
                        yield _with_columns(piece, columns, new)
            seen += len(batch)
        for piece, columns in waiting:
            yield _with_nulls(piece, columns, [pa.null()] * len(columns.outputs))

    def _runs(
        self, batch: pa.RecordBatch, columns: Columns, first_row: int
    ) -> Iterator[tuple[pa.RecordBatch, list[pa.Array] | None]]:
        """Pieces of `batch`, each with its new columns."""
        size = self._rows_per_run(batch, columns)
        for start in range(0, len(batch), size):
            piece = batch.slice(start, size)
            if columns.joins or len(piece) == 1:
                yield piece, self._new_columns(piece, columns, first_row + start)
                continue
            rows = [
                self._new_columns(piece.slice(at, 1), columns, first_row + start + at)
                for at in range(len(piece))
            ]
            nulls = [pa.nulls(1, array.type) for array in next(filter(None, rows), [])]
            parts = zip(*(row or nulls for row in rows), strict=True)
            yield piece, list(map(pa.concat_arrays, parts)) or None

    def _rows_per_run(self, batch: pa.RecordBatch, columns: Columns) -> int:
        if size := columns.fixed_rows or self._options.batch_size:
            return size
        nbytes = sum(bytes_of(batch.column(column)) for _, column in columns.inputs)
        return int(min(max(_MOST_INPUT_BYTES * len(batch) // max(nbytes, 1), 1), _MOST_ROWS))

    def _new_columns(self, batch: pa.RecordBatch, columns: Columns, first_row: int) -> list[pa.Array] | None:
        """None if every row is null, so that nothing runs."""
        count, missing = len(batch), np.zeros(len(batch), bool)
        batch = batch.select(list({column: None for _, column in columns.inputs}))
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if (nulls := null_rows(column)) is not None:
                missing |= nulls
                if self._options.nulls == "error":
                    raise ArgumentError(
                        f"Column {name!r} is null in row {first_row + missing.argmax()}. Drop such rows, or "
                        "pass nulls='propagate' to give them null results."
                    )
        present = np.flatnonzero(~missing)
        if not len(present):
            return None
        # A model with a fixed batch gets repeated rows to fill it.
        rows = np.resize(present, columns.fixed_rows or len(present))
        whole = len(present) == len(rows) == count
        try:
            results = columns.run(batch if whole else rows_of(batch, rows))
        except (ArgumentError, RunError) as error:
            if first_row or len(present) < count:
                raise _with_real_row(error, first_row, rows, batch.schema) from error
            raise
        if whole:
            return results
        places = pa.array((~missing).cumsum() - 1, mask=missing)
        return [result.take(places) for result in results]


def _with_real_row(error: Exception, first_row: int, rows: Array, schema: pa.Schema) -> Exception:
    """The predictor counts the rows of one run, which starts part-way and leaves out null rows."""
    named = getattr(error, "sequence", None)
    inner = [getattr(kind, "value_type", None) for kind in schema.types]
    nested = any(
        kind is not None and (pa.types.is_list(kind) or pa.types.is_large_list(kind)) for kind in inner
    )
    if named is None or nested:
        return type(error)(f"{error} Rows and sequences are counted from row {first_row}, without null rows.")
    return type(error)(f"Row {first_row + rows[named[0]]}{named[1]}")


def _with_columns(batch: pa.RecordBatch, columns: Columns, new: list[pa.Array]) -> pa.RecordBatch:
    schema = _extended(batch.schema, columns, [array.type for array in new])
    return pa.RecordBatch.from_arrays([*map(batch.column, columns.kept), *new], schema=schema)


def _with_nulls(batch: pa.RecordBatch, columns: Columns, kinds: list[pa.DataType]) -> pa.RecordBatch:
    return _with_columns(batch, columns, [pa.nulls(len(batch), kind) for kind in kinds])


def _extended(schema: pa.Schema, columns: Columns, kinds: list[pa.DataType]) -> pa.Schema:
    new = [pa.field(column, kind) for (_, column), kind in zip(columns.outputs, kinds, strict=True)]
    return pa.schema([*map(schema.field, columns.kept), *new], schema.metadata)


def _not_batches(data: object) -> ArgumentError:
    return ArgumentError(
        f"Expected Arrow record batches, not {type(data).__name__} {reprlib.repr(data)}. "
        "Pass a RecordBatch, a Table or an iterable of RecordBatches."
    )
