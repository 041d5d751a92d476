"""Runs that go through `session.run`, and runs that must not be repeated."""

import numpy as np
import onnx
import pytest

import tensorbind as tb
from tensorbind.runtime.failures import run_failure
from tests.support.graphs import model, predictor, session


@pytest.mark.parametrize(
    "kind", ["bfloat16", "int4", "uint4", "float8e5m2", "float8e4m3fn", "float8e4m3fnuz"]
)
@pytest.mark.parametrize("beside", ["string input", "sequence output"])
def test_every_type_of_output_comes_back_beside_objects(kind, beside):
    cast = f"y = Cast<to = {getattr(onnx.TensorProto, kind.upper())}>(x)"
    if kind.endswith("int4"):
        cast = f"s = Constant<value_float = 1.0>() y = QuantizeLinear<output_dtype = {cast[14:-4]}>(x, s)"
    if beside == "string input":
        text = f"(float[n] x, string[1] w) => ({kind}[n] y, int64[1] t) {{ {cast} t = Shape(w) }}"
    else:
        text = f"(float[n] x) => ({kind}[n] y, seq(float[n]) t) {{ {cast} t = SequenceConstruct(x) }}"
    p = predictor(text)
    result = p.predict({"x": [1, 2, 3]} | ({"w": ["a"]} if beside == "string input" else {}))
    assert list(result) == p.get_output_names() == ["y", "t"]
    assert result["y"].dtype == p.output_specs()[0].dtype.dtype
    assert result["y"].astype(np.float32).tolist() == [1, 2, 3]


def test_such_a_model_keeps_its_external_weights_and_its_cached_form(tmp_path):
    text = """(float[2] x, string[1] s) => (bfloat16[2] y, string[1] t) {
        z = MatMul(x, w) y = Cast<to = 16>(z) t = Identity(s)
    }"""
    proto = onnx.load_from_string(model(text, w=2 * np.eye(2, dtype=np.float32)))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    for _ in range(2):
        p = predictor(tmp_path / "m.onnx", optimized_cache=tmp_path / "cache")
        result = p.predict({"x": [1, 2], "s": ["a"]})
        assert {name: value.tolist() for name, value in result.items()} == {"y": [2, 4], "t": ["a"]}


def test_a_failure_is_explained_though_an_inputs_shape_is_a_method():
    class Sparse:
        def shape(self):
            return [2]

    failure = run_failure(RuntimeError("no"), tb.Place("cpu"), {"s": Sparse(), "x": np.ones(3)})
    assert "The inputs were 'x' [3]." in str(failure)


NOISE = "(float[4] x) => (float[4] y) { y = RandomUniformLike<seed = 3.0>(x) }"


def test_a_late_request_to_stop_never_starts_a_random_model_twice(monkeypatch):
    p, reference, feed = predictor(NOISE), session(NOISE), {"x": np.zeros(4, np.float32)}
    for _ in range(2):
        np.testing.assert_array_equal(p.predict(feed)["y"], reference.run(None, feed)[0])
        p.cancel()
    loaded, control = p._session().model, p._guard.control
    run_bound = loaded.run_bound

    def stopped_late(*arguments):
        control.stop(control.runs - 1)
        run_bound(*arguments)

    monkeypatch.setattr(loaded, "run_bound", stopped_late)
    with pytest.raises(tb.RunCancelledError, match="never started twice"):
        p.predict(feed)
    assert p.stats()["reruns"] == 0
