"""Ragged batches through the other ways to run a predictor."""

import numpy as np
import pytest

import tensorbind as tb
from tests.ragged.padded import AXES, MIXER, as_lists, check_mixer, echo, load, mixer, run, sequences


def packed(data):
    tensor = tb.Tensor(dtype="float32")
    tensor.copy_from_sequences(data)
    return tensor


def test_tensors_and_lists_of_sequences_work_in_every_kind_of_run(device):
    predictor, data = load(echo(x=AXES), device, inputs="x", pad_value=0), [[1, 2], [], [3]]
    assert as_lists(predictor.run([packed(data)])[0].to_sequences()) == data
    assert predictor.predict({"x": packed(data)})["x_out"].tolist() == [1, 2, 3]
    assert predictor.predict({"x": data})["x_out"].tolist() == [1, 2, 3]
    predictor.run_async().result()
    assert as_lists(predictor.get_output_handle("x_out").to_sequences()) == data


def test_a_pool_gives_each_request_its_own_sequences():
    config = tb.Config(mixer(), ragged=tb.Ragged(**MIXER))
    requests = [sequences([seed % 5, 3, seed % 11], seed) for seed in range(60)]
    with tb.PredictorPool(config, 2) as pool:
        for data, result in zip(requests, pool.map({"x": packed(data)} for data in requests), strict=True):
            assert result["total"].tolist() == [(x.sum(axis=0) + len(x)).tolist() for x in data]


def test_warming_up_needs_no_data(device):
    predictor = load(mixer(), device, **MIXER)
    predictor.warmup(shapes={"x": [9, 2]})
    check_mixer(predictor, sequences([2, 5]))


def test_results_can_land_in_the_callers_memory():
    predictor, target = load(echo(x=AXES), inputs="x"), np.zeros(3, np.float32)
    predictor.get_output_handle("x_out").share_external_data(target)
    run(predictor, x=[[1], [2, 3]])
    assert target.tolist() == [1, 2, 3]


def test_a_changed_lod_alone_changes_the_result():
    predictor = load(mixer(), **MIXER)
    run(predictor, x=[np.ones((2, 2)), np.ones((1, 2))])
    predictor.get_input_handle("x").set_lod([[0, 3]])
    predictor.run()
    assert predictor.get_output_handle("total").copy_to_cpu().tolist() == [[6, 6]]


def test_sequences_of_strings_are_padded_too():
    predictor = load(echo(x=(object, AXES)), inputs="x", padding="right")
    x = predictor.get_input_handle("x")
    x.copy_from_cpu(["a", "b", "ç"])
    x.set_lod([[0, 1, 3]])
    predictor.run()
    result = predictor.get_output_handle("x_out")
    assert (result.copy_to_cpu().tolist(), result.lod()) == (["a", "b", "ç"], [[0, 1, 3]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "bool", "uint8"])
def test_any_element_type_is_padded(device, dtype):
    predictor = load(echo(x=(tb.DataType.of(dtype).dtype, AXES)), device, inputs="x", pad_value=1)
    assert as_lists(run(predictor, x=[[0], [1, 0]])["x_out"]) == [[0], [1, 0]]


def test_results_are_unpadded_on_the_device(mock):
    predictor = load(echo(x=[*AXES, 2]), "cuda:0", inputs="x", pad_value=0)
    predictor.get_input_handle("x").copy_from_sequences(sequences([3, 40, 1]))
    mock.reset_counts()
    predictor.run()
    assert mock.copied()["d2h"] == 0 < mock.copied()["h2d"]
