"""Models that read a LoD."""

import numpy as np
import pytest

import tensorbind as tb
from tensorbind import paddle as inference
from tests.paddle import peers
from tests.paddle.files import FIXTURES, PROGRAMS, assert_same_results
from tests.paddle.handmade import op, write

MODELS = FIXTURES / "sequences"
IDS = np.arange(1, 10).reshape(9, 1)


def classify(predictor, lod, ids=IDS):
    handle = predictor.get_input_handle("ids")
    handle.copy_from_cpu(ids)
    if lod is not None:
        handle.set_lod(lod)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0])


def load(name):
    return inference.create_predictor(inference.Config(MODELS, name))


def test_they_give_paddles_names_results_and_lods(launch, tmp_path):
    launch(PROGRAMS / "sequences.py", MODELS, tmp_path / "ours.npz")
    assert_same_results(tmp_path / "ours.npz", MODELS / "results.npz")


@pytest.mark.slow
def test_paddle_2_still_gives_the_recorded_results(tmp_path):
    peers.run(peers.paddle_2(), PROGRAMS / "sequences.py", MODELS, tmp_path / "live.npz")
    assert_same_results(tmp_path / "live.npz", MODELS / "results.npz")


@pytest.mark.parametrize(
    ("name", "lod", "message"),
    [
        ("text_cnn", None, "'ids'.*set_lod"),
        ("text_cnn", [], "'ids'.*set_lod"),
        ("text_cnn", [[0, 2], [0, 4, 9]], r"'ids' takes a LoD of 1 level\(s\), but .* has 2"),
        ("documents", [[0, 4, 9]], r"'ids' takes a LoD of 2 level\(s\), but .* has 1"),
        ("text_cnn", [[0, 4, 8]], "'ids'"),
    ],
)
def test_a_missing_or_wrong_lod_names_the_input_and_loses_nothing(cache, name, lod, message):
    predictor = load(name)
    with pytest.raises(ValueError, match=message):
        classify(predictor, lod)
    right = [[0, 1, 2], [0, 4, 9]] if name == "documents" else [[0, 4, 9]]
    assert classify(predictor, right).shape()[0] == 2


def test_a_batch_of_only_empty_sequences_gives_what_each_gives_among_others(cache):
    predictor = load("text_cnn")
    among_others = classify(predictor, [[0, 0, 9]]).copy_to_cpu()[0]
    np.testing.assert_allclose(
        classify(predictor, [[0, 0, 0]], IDS[:0]).copy_to_cpu(), [among_others] * 2, atol=1e-6
    )


def test_clones_keep_their_own_lods(cache):
    first = load("tagger")
    second = first.clone()
    tags = classify(first, [[0, 4, 9]])
    assert (classify(second, [[0, 1, 2, 9]]).lod(), tags.lod()) == ([[0, 1, 2, 9]], [[0, 4, 9]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.card)])
def test_the_written_file_keeps_its_offsets_hidden(cache, tmp_path, device):
    path = inference.convert(MODELS, "documents", output=tmp_path / "out.onnx").model
    predictor, lod = tb.create_predictor(tb.Config(path, device=device)), [[0, 1, 3], [0, 4, 4, 9]]
    assert predictor.get_input_names() == ["ids"]
    found, expected = classify(predictor, lod), classify(load("documents"), lod)
    assert found.lod() == [[0, 1, 3]]
    np.testing.assert_allclose(found.copy_to_cpu(), expected.copy_to_cpu(), atol=1e-6)


@pytest.mark.parametrize("name", ["bag_of_words", "text_cnn"])
@pytest.mark.parametrize("word", [-1, 30])
def test_a_word_outside_the_vocabulary_fails_the_run(cache, name, word):
    with pytest.raises(ValueError, match="out of"):
        classify(load(name), [[0, 2]], np.array([[3], [word]]))


def test_an_output_that_is_chosen_alone_keeps_its_lod(cache):
    conversion = inference.convert(MODELS, "tagger")
    predictor = tb.create_predictor(tb.Config(conversion.model, outputs=conversion.outputs[3:]))
    assert predictor.get_output_names() == conversion.outputs[3:]
    assert classify(predictor, [[0, 4, 9]]).lod() == [[0, 2, 5]]


@pytest.mark.parametrize(("pooled", "totals"), [("both", [1, 9, 3, 0, 3]), ("left", [1, 9])])
def test_the_sequences_of_two_inputs_are_appended(cache, tmp_path, pooled, totals):
    both = op("concat", {"X": "left right"}, {"Out": "both"}, axis=0)
    sums = op("sequence_pool", {"X": pooled}, {"Out": "sums"}, pooltype="SUM")
    variables = {name: [-1, 1] for name in ("left", "right", "both", "sums")}
    path = write(tmp_path, variables, "left right", "both sums", both, sums, with_lod=["right"])
    predictor = tb.create_predictor(tb.Config(inference.convert(path).model))
    for name, offsets in ("left", [0, 1, 4]), ("right", [0, 2, 2, 3]):
        predictor.get_input_handle(name).copy_from_cpu(IDS[: offsets[-1]].astype("f"))
        predictor.get_input_handle(name).set_lod([offsets])
    predictor.run()
    assert predictor.get_output_handle("both").lod() == [[0, 1, 4, 6, 6, 7]]
    assert predictor.get_output_handle("sums").copy_to_cpu().ravel().tolist() == totals


@pytest.mark.gpu
def test_offsets_reach_the_device_and_come_back(cache, tmp_path):
    last = op("sequence_pool", {"X": "ids"}, {"Out": "last"}, pooltype="LAST")
    variables = {name: [-1, 1] for name in ("ids", "same", "last")}
    path = write(tmp_path, variables, "ids", "same last", op("relu", {"X": "ids"}, {"Out": "same"}), last)
    predictor = tb.create_predictor(tb.Config(inference.convert(path).model, device="cuda"))
    for offsets, ends in ([0, 4, 9], [4, 9]), ([0, 2, 9], [2, 9]), ([0, 0, 9], [0, 9]):
        assert classify(predictor, [offsets], IDS.astype("f")).lod() == [offsets]
        assert predictor.get_output_handle("last").copy_to_cpu().ravel().tolist() == ends
