"""Real models on the CUDA provider, through the handles, with and without graphs."""

import numpy as np
import pytest
from tokenizers import Tokenizer

import tensorbind as tb
from models import public, seeded
from models.graph import Graph
from tensorbind.tools import inspect_model
from tests.models.sessions import DecodingLoop
from tests.support import exports
from tests.support.graphs import predictor, session

GRAPHS = pytest.mark.parametrize("graphs", [False, "auto"])
DECODER = seeded.decoder(layers=2, heads=4, width=64, vocabulary=500)
PAIRS = {"present.*": "past_key_values.*"}
SENTENCES = [
    ["The cat sits outside.", "A man is playing a guitar."],
    ["The dog plays in the garden.", "I love pasta."],
    ["The new movie is so great.", "Do you like pizza?"],
    ["A woman watches the evening news.", "It rains."],
]


def through_handles(p, feed):
    for name, data in feed.items():
        p.get_input_handle(name).copy_from_cpu(data)
    p.run()
    return p.get_output_handle(p.get_output_names()[0]).copy_to_cpu()


def assert_like_the_cpu(p, source, feeds, tolerance=1e-4):
    plain = session(source)
    for feed in feeds:
        np.testing.assert_allclose(through_handles(p, feed), plain.run(None, feed)[0], rtol=0, atol=tolerance)


def encoded(sentences, length):
    tokenizer = Tokenizer.from_file(str(public.minilm_tokenizer()))
    tokenizer.enable_padding(length=length)
    tokenizer.enable_truncation(length)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    rows = tokenizer.encode_batch(sentences)
    return {name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()}


def decoder_feed(ids, start):
    return {"input_ids": [ids], "position_ids": [np.arange(start, start + len(ids))]}


def small_cnn():
    random, graph = np.random.default_rng(3), Graph("cnn")

    def weights(*shape):
        return random.standard_normal(shape, dtype=np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)

    x = graph.input("x", np.float32, ["batch", 3, "height", "width"])
    x = graph.node("Relu", graph.node("Conv", x, weights(8, 3, 3, 3), weights(8), pads=[1] * 4))
    x = graph.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    branch = graph.node("Conv", x, weights(8, 1, 3, 3), pads=[1] * 4, group=8)
    x = graph.node(
        "Flatten", graph.node("GlobalAveragePool", graph.node("Relu", graph.node("Add", x, branch)))
    )
    graph.output(
        graph.node("Gemm", x, weights(5, 8), weights(5), transB=1, name="y"), np.float32, ["batch", 5]
    )
    return graph.serialize()


@GRAPHS
def test_minilm_on_real_sentences(cuda_device, graphs):
    p = predictor(public.minilm(), cuda_device, cuda_graphs=graphs)
    feeds = [encoded(pair[:rows], length) for pair in SENTENCES for rows, length in [(2, 10), (1, 12)]]
    assert_like_the_cpu(p, public.minilm(), feeds)
    assert p.graph_status().replays == 4 * bool(graphs)


@GRAPHS
def test_a_small_cnn(cuda_device, graphs):
    p, rng = predictor(small_cnn(), cuda_device, cuda_graphs=graphs), np.random.default_rng(0)
    feeds = [{"x": rng.random(shape, np.float32)} for shape in [(1, 3, 16, 16), (3, 3, 10, 20)] * 4]
    assert_like_the_cpu(p, small_cnn(), feeds)
    assert p.graph_status().replays == 4 * bool(graphs)


@GRAPHS
def test_a_cache_that_is_given_in_pairs_stays_on_the_device(cuda_device, graphs):
    on_gpu = predictor(DECODER, cuda_device, cuda_graphs=graphs, state=PAIRS)
    for text in [464, 379, 333, 319], [40, 184, 284, 110], [63, 373, 257, 322], [81, 262, 332, 11]:
        on_gpu.reset_state()
        loop = DecodingLoop(session(DECODER))
        for ids in text, text[:1], text[1:2], text[2:3]:
            logits = through_handles(on_gpu, decoder_feed(ids, loop.length))
            np.testing.assert_allclose(logits, loop.step([ids]), atol=1e-4)
    assert on_gpu.get_input_handle("past_key_values.1.key").place() == cuda_device
    assert bool(on_gpu.graph_status().replays) == bool(graphs)


@GRAPHS
def test_only_tokens_and_logits_cross_the_bus_while_decoding(mock, graphs):
    p = predictor(DECODER, "cuda", cuda_graphs=graphs, state=PAIRS)
    through_handles(p, decoder_feed([1, 2, 3], 0))
    mock.reset_counts()
    for token in range(10):
        through_handles(p, decoder_feed([token], 3 + token))
    assert (mock.copied()["h2d"], mock.copied()["d2h"]) == (10 * 16, 10 * 500 * 4)


@pytest.mark.parametrize(
    ("architecture", "dynamo"),
    [
        pytest.param(name, dynamo, marks=[pytest.mark.slow] * (dynamo or name not in ("bert", "gpt2")))
        for name, dynamo in exports.EXPORTS
    ],
)
def test_a_stock_export_has_its_attention_fused_and_is_captured(cuda_device, tmp_path, architecture, dynamo):
    path, rng = exports.export(architecture, tmp_path / "model.onnx", dynamo=dynamo), np.random.default_rng(1)
    p = predictor(path, cuda_device, cuda_graphs=True)
    assert_like_the_cpu(
        p, path, [exports.feed_for(architecture, rng, *size) for size in [(2, 9), (3, 5)] * 4]
    )
    assert p.applied_passes().applied["fuse_attention"] == 2
    assert p.graph_status() == tb.GraphStatus(enabled=True, captured=2, replays=6, reason=None)
    assert inspect_model(path).cuda.graphs_apply


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "graphs"),
    [
        pytest.param("minilm", False, marks=pytest.mark.once("lazy")),
        pytest.param("minilm", "auto", marks=pytest.mark.once("random")),
        *((name, graphs) for name in ("gpt2", "cnn") for graphs in (False, "auto")),
    ],
)
def test_device_memory_is_flat_over_a_thousand_runs_of_fifty_shapes(mock, graphs, name):
    state = None
    if name == "minilm":
        source = public.minilm()
        sizes = sorted(((rows, n) for rows in range(1, 9) for n in range(2, 30)), key=np.prod)[:50]
        feeds = [encoded([SENTENCES[0][1]] * rows, length) for rows, length in sizes]
    elif name == "gpt2":  # The cache grows by a token in each run.
        source, feeds, state = DECODER, [decoder_feed([token], token) for token in range(50)], PAIRS
    else:
        source, feeds = small_cnn(), [{"x": np.ones((1, 3, 8, 8 + n), np.float32)} for n in range(50)]
    p, used = predictor(source, "cuda", cuda_graphs=graphs, state=state), []
    for _ in range(20):
        p.reset_state()
        for feed in feeds:
            through_handles(p, feed)
        used.append((mock.used_bytes(), mock.used_bytes(mock.PINNED)))
    assert len(set(used[3:])) == 1


@pytest.mark.slow
@pytest.mark.once("random")
@GRAPHS
def test_minilm_under_a_memory_limit_runs_every_length_that_it_runs_alone(mock, graphs):
    p = predictor(public.minilm(), "cuda", cuda_graphs=graphs, cuda={"memory_limit": "96MiB"})
    lengths = [length for length in range(8, 97, 4) for _ in range(2)]
    assert_like_the_cpu(p, public.minilm(), [encoded(SENTENCES[0][:1], length) for length in lengths])


@pytest.mark.slow
def test_a_steady_minilm_run_with_a_graph_makes_at_most_16_cuda_calls(mock):
    p, feed = predictor(public.minilm(), "cuda", cuda_graphs=True), encoded(["It rains."], 16)
    assert_like_the_cpu(p, public.minilm(), [feed] * 4)
    mock.reset_counts()
    through_handles(p, feed)
    calls = {name: count for name, count in mock.calls().items() if name.startswith("cu")}
    assert calls["cudaGraphLaunch"] == 1
    assert sum(calls.values()) <= 16, calls
