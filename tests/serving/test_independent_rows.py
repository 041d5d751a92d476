"""The proof that rows are independent, checked against what onnxruntime computes."""

import threading

import numpy as np
import pytest
from onnx import helper, load_model_from_string

import tensorbind as tb
from models import public, stock
from models.graph import Graph
from tensorbind.graph.analysis.rows import Rows
from tensorbind.graph.reading import read_model
from tensorbind.serving.scheduling.execution import BatchRunner
from tensorbind.serving.scheduling.steady_cost import has_steady_cost
from tests.serving.clients import call, json_request
from tests.support import exports, graphs

RANDOM = np.random.default_rng(0)
ROWS = 3


def weights(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def size(g, x, axis):
    """The size of an axis as a vector, as exporters compute it."""
    return g.node("Unsqueeze", g.node("Gather", g.node("Shape", x), np.int64(axis)), ints(0))


def vector(g, *pieces):
    return g.node("Concat", *pieces, axis=0)


# Each takes a graph and `x`, of shape [batch, 3, 3].
INDEPENDENT = {
    "computed flatten": lambda g, x: g.node("Relu", g.node("Reshape", x, vector(g, size(g, x, 0), ints(-1)))),
    "inner size as a number": lambda g, x: g.node("Div", x, g.node("Cast", size(g, x, -1), to=1)),
    "inner pad": lambda g, x: g.node("Pad", x, ints(0, 1, 0, 0, 0, 2)),
    "resize by scales": lambda g, x: g.node("Resize", x, "", np.array([1, 1, 2], np.float32)),
    "resize to sizes": lambda g, x: g.node(
        "Resize", x, "", "", vector(g, g.node("Slice", g.node("Shape", x), ints(0), ints(2)), ints(6))
    ),
    "bias": lambda g, x: g.node("Add", x, weights(1, 3, 3)),
    "dense": lambda g, x: g.node("Gemm", g.node("Flatten", x), weights(9, 2), weights(2)),
    "convolution": lambda g, x: g.node("Conv", x, weights(2, 3, 2)),
    "attention": lambda g, x: g.node("Softmax", g.node("MatMul", x, g.node("Transpose", x, perm=[0, 2, 1]))),
    "layer norm": lambda g, x: g.node("LayerNormalization", x, weights(3)),
    "inner mean": lambda g, x: g.node("ReduceMean", x, axes=[-1]),
    "reshape by row": lambda g, x: g.node("Reshape", x, ints(-1, 9)),
    "inner concat": lambda g, x: g.node("Concat", x, x, axis=1),
    "inner slice": lambda g, x: g.node("Slice", x, ints(0), ints(1), ints(2)),
    "slice to a far end": lambda g, x: g.node("Slice", x, ints(0, 1), ints(10**9, 10**9), ints(0, 2)),
    "inner gather": lambda g, x: g.node("Gather", x, ints(2, 0), axis=1),
    "inner unsqueeze": lambda g, x: g.node("Unsqueeze", x, ints(-1)),
}
MIXING = {
    "rows as an inner size": lambda g, x: g.node("Reshape", x, vector(g, ints(-1), size(g, x, 0))),
    "rows as a number": lambda g, x: g.node("Div", x, g.node("Cast", size(g, x, -3), to=1)),
    "rows in a sum": lambda g, x: g.node(
        "Div", x, g.node("Cast", g.node("Add", size(g, x, 0), ints(1)), to=1)
    ),
    "rows as a count": lambda g, x: g.node("Slice", x, ints(0), size(g, x, 0), ints(1)),
    "rows as an index": lambda g, x: g.node("Add", x, g.node("Gather", weights(5), size(g, x, 0))),
    "pad of rows": lambda g, x: g.node("Pad", x, ints(0, 0, 0, 1, 0, 0)),
    "resize of rows": lambda g, x: g.node("Resize", x, "", np.array([2, 1, 1], np.float32)),
    "a bias for each row": lambda g, x: g.node("Add", x, weights(ROWS, 1, 1)),
    "rows broadcast inwards": lambda g, x: g.node("Add", x, g.node("ReduceMean", x, axes=[2], keepdims=0)),
    "softmax over rows": lambda g, x: g.node("Softmax", x, axis=-3),
    "layer norm over rows": lambda g, x: g.node("LayerNormalization", x, weights(ROWS, 3, 3), axis=0),
    "global maximum": lambda g, x: g.node("Div", x, g.node("ReduceMax", x)),
    "transpose": lambda g, x: g.node("Transpose", x),
    "similarities": lambda g, x: g.node("Gemm", *[g.node("Flatten", x)] * 2, transB=1),
    "weights on the left": lambda g, x: g.node("MatMul", weights(ROWS, ROWS), g.node("Flatten", x)),
    "stacked weights": lambda g, x: g.node("MatMul", x, weights(ROWS, 3, 3)),
    "reshape across rows": lambda g, x: g.node("Reshape", x, ints(-1, 3)),
    "flatten across rows": lambda g, x: g.node("Flatten", x, axis=2),
    "concat of rows": lambda g, x: g.node("Concat", x, x, axis=0),
    "slice to a near end": lambda g, x: g.node("Slice", x, ints(0), ints(2), ints(0)),
    "reversal": lambda g, x: g.node("Slice", x, ints(-1), ints(-9), ints(0), ints(-1)),
    "gather of rows": lambda g, x: g.node("Gather", x, ints(0, 0, 0)),
    "outer unsqueeze": lambda g, x: g.node("Unsqueeze", x, ints(-4)),
    "running sum": lambda g, x: g.node("CumSum", x, np.int64(0)),
    "batch size": lambda g, x: g.node("Mul", x, g.node("Cast", g.node("Size", x), to=1)),
    "quantising": lambda g, x: g.node("Div", x, g.node("ReduceMax", g.node("Abs", x), keepdims=0)),
}


def obstacle(model):
    return Rows(read_model(model)).obstacle()


def model_of(build):
    graph = Graph("case")
    graph.node("Identity", build(graph, graph.input("x", np.float32, ["batch", 3, 3])), name="y")
    model = load_model_from_string(graph.serialize())
    model.graph.output.append(helper.make_tensor_value_info("y", 1, None))
    return model.SerializeToString()


def rows_agree(model, poison=None):
    x = weights(ROWS, 3, 3)
    x[1, 0, :2] = poison or x[1, 0, :2]
    with tb.create_predictor(tb.Config(model, threads=1)) as predictor:
        together = predictor.predict({"x": x})["y"]
        try:
            alone = [predictor.predict({"x": row[None]})["y"] for row in x]
        except tb.TensorbindError:
            return False
    parts = np.array_split(together, ROWS)
    return len(together) == ROWS and all(
        a.shape == b.shape and np.allclose(a, b, atol=1e-5, equal_nan=True)
        for a, b in zip(alone, parts, strict=True)
    )


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved_so(name):
    model = model_of(INDEPENDENT[name])
    assert rows_agree(model)
    assert rows_agree(model, poison=(np.nan, np.inf))
    assert obstacle(model) is None


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix_are_never_called_independent(name):
    model = model_of(MIXING[name])
    assert not rows_agree(model)
    assert obstacle(model)


@pytest.mark.parametrize(
    ("body", "steady"),
    [
        ("y = Mul(x, x)", True),
        ("s = Shape(x) y = Reshape(x, s)", True),
        ("s = Shape(x) y = Expand(x, s)", True),
        ("n = Cast<to = 7>(x) y = Expand(x, n)", False),
        ("n = Cast<to = 7>(x) y = Slice(x, n, n)", False),
        ("n = Cast<to = 7>(x) y, i = TopK(x, n)", False),
        ("n = Cast<to = 7>(x) y = Reshape(x, n)", False),
        ("keep = Cast<to = 9>(x) y = Compress(x, keep)", False),
        ("i = NonZero(x) y = Cast<to = 1>(i)", False),
        ("y = Unique(x)", False),
    ],
)
def test_work_that_depends_on_values_has_no_steady_cost(body, steady):
    assert has_steady_cost(read_model(graphs.model(f"(float[1] x) => (float[k] y) {{ {body} }}"))) == steady


@pytest.mark.slow
def test_real_exports_are_proved_unless_they_quantise_by_the_batch():
    optimums = [folder / "model.onnx" for folder in (stock.cross_encoder(), stock.resnet50(), stock.vit())]
    others = (
        public.minilm(),
        public.ppocr_detector(),
        public.ppocr_recognizer(),
        public.ppocr_classifier(),
        public.magika(),
    )
    for model in *optimums, stock.t5_small() / "encoder_model.onnx", *others:
        assert obstacle(model) is None, model
    assert "DynamicQuantizeLinear" in obstacle(public.minilm_quantized())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["resnet", "resnet by dynamo", "vit by dynamo", "PP-OCR's classifier"])
def test_a_pool_joins_stock_classifiers_and_a_poisoned_row_spoils_no_other(tmp_path, source):
    if source.startswith("PP-OCR"):
        model, name, shape = public.ppocr_classifier(), "x", (1, 3, 48, 192)
    else:
        model = exports.export(source.split()[0], tmp_path / "model.onnx", dynamo="dynamo" in source)
        name, shape = "pixel_values", (1, 3, 16, 16)
    requests = [{name: weights(*shape)} for _ in range(4)]
    requests[1][name][0, 0, 0, :2] = np.nan, np.inf
    with tb.PredictorPool(model, 1, batching=True) as pool, tb.create_predictor(model) as alone:
        with pool.acquire() as member:
            runs, futures = member.stats()["runs"], [pool.submit(request) for request in requests]
        for index in 0, 2, 3:
            for output, expected in alone.predict(requests[index]).items():
                assert np.isfinite(expected).all()
                np.testing.assert_allclose(futures[index].result()[output], expected, atol=1e-4)
        assert pool.for_each(lambda member: member.stats()["runs"]) == [runs + 1]


@pytest.mark.parametrize("steady", [True, False])
def test_only_a_model_whose_work_is_steady_runs_on_the_event_loop(serve, monkeypatch, steady):
    def run(self, predictor, jobs):
        threads.append(threading.current_thread().name)
        return original(self, predictor, jobs)

    threads, original = [], BatchRunner.run
    monkeypatch.setattr(BatchRunner, "run", run)
    monkeypatch.setattr("tensorbind.serving.scheduling.inline.QUICK_NS", 10**12)
    body = "y = Neg(x)" if steady else "n = Cast<to = 7>(x) y = Tile(x, n)"
    server = serve({"m.onnx": graphs.model(f"(float[1] x) => (float[k] y) {{ {body} }}")})
    for _ in range(3):
        assert call(server, "/v2/models/m/infer", json_request({"x": np.float32([2])})).status == 200
    assert threads[-1].startswith("tensorbind-pool") != steady
