"""BatchPredictor adds a model's outputs to record batches."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import tensorbind as tb
from tensorbind.arrow import BatchPredictor, loaded
from tests.ragged.padded import AXES, MIXER, echo, lookup, mixer


def words(device="cpu", **options):
    ragged = tb.Ragged(inputs="ids", pad_value=0)
    return BatchPredictor(tb.Config(lookup(16), device=device, threads=1, ragged=ragged), **options)


def apply(function, **columns):
    batch = pa.record_batch(columns)
    result = function(batch)
    result.validate(full=True)
    assert result.schema == function.schema(batch.schema)
    return result.to_pydict()


def test_list_columns_are_sequences_and_other_columns_pass_through(device):
    ids = pa.array([[1, 2], [], [3]], pa.list_(pa.int32()))
    assert apply(words(device), key=["a", "b", "c"], ids=ids) == {
        "key": ["a", "b", "c"],
        "ids": [[1, 2], [], [3]],
        "y": [[101, 102], [], [103]],
    }


def test_columns_can_be_renamed_chosen_and_pooled():
    function = words(inputs={"ids": "tokens"}, outputs={"y": "score"}, pool={"y": "mean"}, keep="key")
    assert apply(function, key=[1, 2], tokens=[[1, 2], [5]]) == {"key": [1, 2], "score": [101.5, 105]}


def test_plain_inner_lists_are_axes_and_further_ones_are_levels():
    config = tb.Config(mixer(), ragged=tb.Ragged(**MIXER))
    function = BatchPredictor(config, outputs="total", keep=[])
    assert apply(function, x=[[[1.0, 2.0]], [[1.0, 1.0], [2.0, 2.0]]]) == {"total": [[2, 3], [5, 5]]}
    assert apply(function, x=[[[[1.0, 2.0]], []], []]) == {"total": [[[2, 3], [0, 0]], []]}
    documents = pa.array([[], []], pa.list_(pa.list_(pa.list_(pa.float32()))))
    assert apply(function, x=documents) == {"total": [[], []]}
    assert apply(function, x=pa.array([[]], pa.list_(pa.list_(pa.float32())))) == {"total": [[0, 0]]}


def test_dense_inputs_take_flat_lists_single_numbers_strings_and_constants():
    model = echo(picture=["n", 2, 2], age=["n", 1], tag=(object, ["n"]), scale=[])
    outputs = ["picture_out", "age_out", "tag_out"]
    function = BatchPredictor(model, outputs=outputs, constants={"scale": np.array(2.0)}, keep=[])
    function = pickle.loads(pickle.dumps(function))
    assert apply(function, picture=[[1.0, 2, 3, 4]], age=[30.0], tag=["é"]) == {
        "picture_out": [[[1, 2], [3, 4]]],
        "age_out": [[30]],
        "tag_out": ["é"],
    }


def test_lod_reaches_outputs_without_ragged_settings():
    rows = [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]]]
    assert apply(BatchPredictor(echo(x=["n", 2])), x=rows)["x_out"] == rows


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_batch_is_filled_up(batch):
    rows = [[1.0], None, [2.0], [3.0], [4.0]]
    assert apply(BatchPredictor(echo(x=[batch, 1])), x=rows)["x_out"] == rows


@pytest.mark.parametrize("batch_size", [None, 2])
def test_null_rows_get_null_results(batch_size):
    assert apply(words(batch_size=batch_size), ids=[None, None, [1], None, [2, 3]])["y"] == [
        None,
        None,
        [101],
        None,
        [102, 103],
    ]
    with pytest.raises(tb.ArgumentError, match="Column 'ids' is null in row 3"):
        apply(words(batch_size=batch_size, nulls="error"), ids=[[1], [1], [1], None])


def test_streams_are_lazy_and_earlier_results_never_change():
    source = (pa.record_batch({"ids": [[word]]}) for word in range(10))
    results = words()(source)
    held = [next(results) for _ in range(6)]
    assert [batch["y"].to_pylist() for batch in held] == [[[100 + word]] for word in range(6)]
    assert len(list(source)) == 4


def test_tables_give_tables_even_with_no_rows():
    table = pa.table({"ids": pa.chunked_array([[[1]], [], [[2], [3]]], pa.list_(pa.int64()))})
    assert words()(table)["y"].to_pylist() == [[101], [102], [103]]
    assert words()(table[:0]).schema == words()(table).schema
    assert words()(table.to_batches()[0][:0]).schema == words()(table).schema


def test_copies_of_the_function_share_one_load_until_the_file_changes(tmp_path):
    path, batch = tmp_path / "model.onnx", pa.record_batch({"x": [1.0]})
    path.write_bytes(echo(x=["n"]))
    config = tb.Config(path)
    function = BatchPredictor(config)
    function(batch)
    with loaded.Job(config).borrowed() as first:
        pass
    pickle.loads(pickle.dumps(function))(batch)
    with loaded.Job(config).borrowed() as second:
        assert second is first
    path.write_bytes(echo(x=(np.float64, ["rows"])))
    assert function(batch)["x_out"].type == pa.float64()


def test_a_worker_keeps_to_its_share_of_the_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with loaded.Job(tb.Config(echo(share=["n"]))).borrowed() as predictor:
        assert predictor.threads() == 1


def test_threads_and_processes_each_get_their_own_results():
    function, batches = words(), [pa.record_batch({"ids": [[n % 10] * (n % 7)]}) for n in range(200)]
    expected = [[[100 + n % 10] * (n % 7)] for n in range(200)]
    with ThreadPoolExecutor(4) as threads:
        assert [result["y"].to_pylist() for result in threads.map(function, batches)] == expected
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert [result["y"].to_pylist() for result in process.map(function, batches[:5])] == expected[:5]


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({}, {"id": [[1]]}, "needs exactly one column named 'ids'.*Did you mean 'id'"),
        ({"inputs": {"idz": "ids"}}, {"ids": [[1]]}, "no input 'idz'"),
        ({"outputs": "z"}, {"ids": [[1]]}, "no output 'z'"),
        ({"keep": "key"}, {"ids": [[1]]}, "no column to keep named 'key'"),
        ({"pool": {"y": "median"}}, {"ids": [[1]]}, "'mean'"),
        ({"batch_size": 0}, {"ids": [[1]]}, "batch_size"),
        ({}, {"ids": [[1]], "y": [0]}, "two columns named 'y'"),
        ({}, {"ids": [1]}, "takes sequences"),
        ({}, {"ids": [[1.5]]}, "takes int64, but the data is float64"),
        ({}, {"ids": [[1], [None]]}, "Column 'ids' has a null in row 1"),
        ({}, {"ids": [[1], [1] * 17]}, "Sequence 1 of input 'ids' is too long"),
        ({"batch_size": 2}, {"ids": [[1], [1], [1] * 17]}, r"Row 2 of input 'ids'"),
    ],
)
def test_bad_settings_and_columns_are_named(options, columns, message):
    with pytest.raises(tb.TensorbindError, match=message):
        words(**options)(pa.record_batch(columns))
    assert apply(words(), ids=[[1]])["y"] == [[101]]


def test_uneven_lists_for_a_padded_model_point_to_ragged():
    with pytest.raises(tb.ShapeError, match=r"Column 'x' needs lists of one length.*ragged"):
        apply(BatchPredictor(echo(x=AXES)), x=[[1.0], [2.0, 3.0]])


def test_an_output_with_other_rows_is_refused():
    with pytest.raises(tb.ShapeError, match=r"Output 'k_out' has shape \[3\] for 1 rows"):
        apply(BatchPredictor(echo(x=["n"], k=[3]), constants={"k": [1, 2, 3]}), x=[1.0])


def test_what_is_not_a_batch_is_refused():
    with pytest.raises(tb.ArgumentError, match="Expected Arrow record batches"):
        words()({"ids": [[1]]})
