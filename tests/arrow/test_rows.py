"""A row's result depends on no other row, and on no accident of how its column is stored."""

import numpy as np
import pyarrow as pa
import pytest

import tensorbind as tb
from tensorbind.arrow import BatchPredictor, loaded
from tests.support import graphs

CENTRED = "{ m = ReduceMean(x, first) y = Sub(x, m) z = Neg(x) }"
STRINGS = graphs.model("(string[n] x) => (string[n] y) { y = Identity(x) }")
WORDS = ["a", None, "b", "a", None]


def runs_of(model):
    with loaded.Job(tb.Config(model)).borrowed() as predictor:
        return predictor.stats()["runs"]


@pytest.mark.parametrize("rows", ["n", "3"])
def test_a_model_that_mixes_rows_runs_each_alone_and_the_log_says_why(rows, caplog):
    model = graphs.model(f"(float[{rows}] x) => (float[{rows}] y, float[{rows}] z) {CENTRED}", first=[0])
    result = BatchPredictor(model)(pa.table({"x": [1.0, None, 4.0, 16.0]}))
    assert result["y"].to_pylist() == [0, None, 0, 0]
    assert caplog.text.count("Each row runs alone, because its ReduceMean node may mix rows") == 1


def test_only_the_outputs_that_are_asked_for_must_keep_rows_apart():
    model = graphs.model(f"(float[k] x) => (float[k] y, float[k] z) {CENTRED}", first=[0])
    assert BatchPredictor(model, outputs="z")(pa.table({"x": [1.0, 2.0]}))["z"].to_pylist() == [-1, -2]
    assert runs_of(model) == 1


def test_hits_that_happen_to_be_as_many_as_the_rows_are_not_dealt_out():
    model = graphs.model(
        "(float[n, 2] x) => (float[k] y) { f = Reshape(x, flat) c = Cast<to = 9>(f) y = Compress(f, c) }",
        flat=[-1],
    )
    with pytest.raises(tb.ShapeError, match="cannot be a column"):
        BatchPredictor(model)(pa.table({"x": [[1.0, 2.0], [0.0, 0.0]]}))


@pytest.mark.parametrize(
    "column",
    [
        pa.array(WORDS, pa.string_view()),
        pa.array(WORDS).dictionary_encode(null_encoding="encode"),
        pa.DictionaryArray.from_arrays(
            pa.array([0, None, 1, 0, 2]), pa.array(["a", "b", None], pa.string_view())
        ),
    ],
    ids=["view", "null among a dictionary's values", "dictionary of views"],
)
def test_null_rows_propagate_in_every_encoding(column):
    assert BatchPredictor(STRINGS)(pa.record_batch({"x": column}))["y"].to_pylist() == WORDS
    with pytest.raises(tb.ArgumentError, match="null in row 1"):
        BatchPredictor(STRINGS, nulls="error")(pa.record_batch({"x": column}))


def test_null_rows_of_a_list_view_propagate():
    column = pa.array([[1.0], None, [2.0]], pa.list_view(pa.float32()))
    assert BatchPredictor(graphs.NEGATE)(pa.record_batch({"x": column}))["y"].to_pylist() == [
        [-1],
        None,
        [-2],
    ]


@pytest.mark.parametrize("values", [[None, None, 1.0, None], [None]])
def test_a_run_of_only_nulls_needs_no_declared_rank(values):
    model = graphs.model("(float[n] x, int64[k] axes) => (float[] y) { y = Unsqueeze(x, axes) }")
    function = BatchPredictor(model, constants={"axes": [1]}, batch_size=1)
    result = function(pa.table({"x": pa.array(values, pa.float32())}))
    assert result["y"].to_pylist() == [value and [value] for value in values]


@pytest.mark.parametrize("as_tensor", [False, True])
def test_only_a_flat_row_is_folded_into_other_axes(as_tensor):
    function = BatchPredictor(
        graphs.model("(float[n, 1, 2, 3] x) => (float[n, 1, 2, 3] y) { y = Identity(x) }")
    )

    def result(*shape):
        rows = graphs.floats(1, *shape)
        column = pa.FixedShapeTensorArray.from_numpy_ndarray(rows) if as_tensor else rows.tolist()
        return function(pa.record_batch({"x": column}))["y"].to_pylist()

    assert result(6) == result(2, 3) == graphs.floats(1, 1, 2, 3).tolist()
    for shape in (3, 2), (1, 6), (1, 3, 2):
        with pytest.raises(tb.ShapeError):
            result(*shape)


def test_the_schemas_metadata_stays():
    table = pa.table({"x": np.ones((1, 2)).tolist()}, metadata={"pandas": "{}"})
    function = BatchPredictor(graphs.NEGATE)
    assert function(table).schema.metadata == function.schema(table.schema).metadata == {b"pandas": b"{}"}
