"""Operations on rows for every type of column. pyarrow lacks some of them for views and dictionaries."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from tensorbind.dtypes import Array


def null_rows(column: pa.Array) -> Array | None:
    """Whether each row is null, or None if none is."""
    if isinstance(column, pa.DictionaryArray) and column.dictionary.null_count:
        nulls = column.dictionary.is_null().take(column.indices).fill_null(True)
    elif column.null_count:
        nulls = column.is_null()
    else:
        return None
    return np.asarray(nulls.to_numpy(zero_copy_only=False)) if nulls.true_count else None


def rows_of(batch: pa.RecordBatch, rows: Array) -> pa.RecordBatch:
    """A copy of these rows."""
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:
        edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        spans = [(int(rows[start]), end - start) for start, end in pairwise(edges)]
        columns = [pa.concat_arrays([column.slice(*span) for span in spans]) for column in batch.columns]
        return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def bytes_of(column: pa.Array) -> int:
    """The size of a column's values. An old pyarrow knows only that of a view's whole buffers."""
    try:
        return int(column.nbytes)
    except pa.ArrowTypeError:
        return int(column.get_total_buffer_size())
