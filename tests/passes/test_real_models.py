"""Passes on stock exports."""

import numpy as np
import onnx
import pytest

import tensorbind as tb
from models import stock
from scripts.benchmarks.workloads import WORKLOADS
from tensorbind.graph.analysis.attention import find_attention, without_repeats
from tensorbind.graph.comparison import scaled_error
from tensorbind.graph.editing import Graph, Target
from tensorbind.runtime.rewriting import load_part, selected_graph
from tests.passes.models import assert_same_results, rewritten
from tests.support import exports, graphs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("detection", "fuse_hard_swish"),
        ("recognition", "loop_over_images"),
        ("cross-encoder", "compute_only_what_is_read"),
        ("piper", "convolve_in_two_dimensions"),
        ("yolo", "softmax_across_planes"),
        ("whisper", "fuse_attention"),
    ],
)
def test_a_real_model_gets_its_passes_and_keeps_its_results(name, expected):
    work = WORKLOADS[name]()
    predictor, session = tb.create_predictor(tb.Config(work.model, threads=1)), graphs.session(work.model)
    assert expected in predictor.applied_passes().applied
    assert predictor.applied_passes().left_out == {}
    assert max(map(scaled_error, session.run(None, work.feed), predictor.predict(work.feed).values())) < 2e-4


def test_a_decoder_makes_logits_for_each_rows_last_token_only():
    work = WORKLOADS["distilgpt2"]()
    feed = {
        name: value[:, :9].repeat(2, 0) if value.ndim == 2 else value.repeat(2, 0)
        for name, value in work.feed.items()
    }
    feed["attention_mask"][1, 5:] = 0
    predictor = tb.create_predictor(tb.Config(work.model, outputs={"logits": "last"}))
    assert "compute_only_what_is_read" in predictor.applied_passes().applied
    expected = graphs.session(work.model).run(["logits"], feed)[0][[0, 1], [8, 4]]
    assert scaled_error(expected, predictor.predict(feed)["logits"]) < 1e-5


@pytest.mark.parametrize(("architecture", "dynamo"), exports.EXPORTS)
def test_attention_is_recognised_in_what_both_exporters_write(tmp_path, architecture, dynamo):
    model = onnx.load(exports.export(architecture, tmp_path / "model.onnx", dynamo=dynamo))
    result, random = rewritten(model, "fuse_attention", device="cuda"), np.random.default_rng(0)
    assert (result.applied, result.rejected) == ({"fuse_attention": 2}, {})
    feeds = [exports.feed_for(architecture, random, *size) for size in ((3, 9), (1, 4))]
    if "attention_mask" in feeds[0]:
        feeds[0]["attention_mask"][0] = 0
    assert_same_results(model, result.model, feeds)


@pytest.mark.parametrize(
    ("folder", "file", "count", "groups"),
    [
        (stock.smollm2, "model.onnx", 30, 3),
        (stock.distilgpt2, "model.onnx", 6, 12),
        (stock.t5_small, "decoder_with_past_model.onnx", 12, 8),
        (stock.whisper_tiny, "decoder_with_past_model.onnx", 8, 6),
    ],
)
def test_attention_is_recognised_in_optimums_decoders(folder, file, count, groups):
    graph = Graph(selected_graph(tb.Config(folder() / file)), load_part, None, Target())
    keys = [without_repeats(graph, each.key) for each in find_attention(graph)]
    assert [graph.trusted_shapes.dims[key.source][key.order[1]] for key in keys] == [groups] * count
