"""`Config(outputs=...)`."""

import numpy as np
import pytest

import tensorbind as tb
from tests.support import graphs

RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(3, 3)).astype(np.float32)
X = RANDOM.normal(size=(3, 4, 3)).astype(np.float32) - 5
MASKS = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [0, 1, 0, 0]])
BODY = "{ inner = MatMul(x, w) y = Neg(inner) z = Abs(y) }"
RESULTS = "(float[b, n, 3] y, float[b, n, 3] z)"
REDUCED = {
    "first": lambda a: a[0],
    "last": lambda a: a[-1],
    "mean": lambda a: a.mean(0),
    "max": lambda a: a.max(0),
}


def model(*inputs, opset=21):
    return graphs.model(f"({', '.join(['float[b, n, 3] x', *inputs])}) => {RESULTS} {BODY}", opset=opset, w=W)


def test_only_the_outputs_named_are_computed_in_their_order_and_inner_values_may_be():
    failing = graphs.model(
        "(float[n] x, int64[1] i) => (float[1] bad, float[n] y) { bad = Gather(x, i) m = Neg(x) y = Abs(m) }"
    )
    predictor = graphs.predictor(failing, outputs=["y", "m"])
    assert [(spec.name, spec.shape) for spec in predictor.output_specs()] == [("y", ["n"]), ("m", ["n"])]
    assert {name: a.tolist() for name, a in predictor.predict({"x": [2], "i": [99]}).items()} == {
        "y": [2],
        "m": [-2],
    }


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("how", REDUCED)
@pytest.mark.parametrize("passes", ["auto", False])
def test_a_reduction_honours_the_mask_whatever_the_padding_holds(how, opset, passes):
    predictor = graphs.predictor(
        model("int64[b, n] attention_mask", opset=opset), outputs={"y": how}, passes=passes
    )
    found = predictor.predict({"x": np.where(MASKS[..., None], X, np.nan), "attention_mask": MASKS})
    np.testing.assert_allclose(
        found["y"], [REDUCED[how](-x[mask == 1] @ W) for x, mask in zip(X, MASKS, strict=True)], atol=1e-5
    )
    assert (list(found), predictor.output_specs()[0].shape) == (["y"], ["b", 3])
    assert bool(predictor.applied_passes().applied) == (passes == "auto" and how in ("first", "last"))


@pytest.mark.parametrize("how", REDUCED)
def test_with_no_mask_every_position_counts_and_others_still_read_the_whole_value(how):
    found = graphs.predictor(model(), outputs={"y": how, "z": "all"}).predict({"x": X})
    np.testing.assert_allclose(found["y"], [REDUCED[how](-x @ W) for x in X], atol=1e-5)
    np.testing.assert_allclose(found["z"], np.abs(X @ W), atol=1e-5)


def test_a_decoders_mask_also_covers_its_cache_and_the_encoders_is_not_its_own():
    inputs = (
        "int64[b, past_and_n] attention_mask",
        "int64[b, m] encoder_attention_mask",
        "float[b, m, 3] encoded",
    )
    feeds = {"x": X, "attention_mask": np.hstack([MASKS[:, ::-1], MASKS]), "encoded": X}
    found = graphs.predictor(model(*inputs), outputs={"y": "last"}).predict(
        feeds | {"encoder_attention_mask": MASKS * 0}
    )
    np.testing.assert_allclose(found["y"], -X[[0, 1, 2], [1, 3, 1]] @ W, atol=1e-5)


def test_the_length_may_be_the_last_axis():
    text = "(float[b, 2, t] x) => (float[b, 2, t] y) { y = Neg(x) }"
    assert graphs.predictor(text, outputs={"y": "max"}).predict({"x": [[[1, 2], [4, 3]]]})["y"].tolist() == [
        [-1, -3]
    ]


@pytest.mark.parametrize("how", REDUCED)
@pytest.mark.parametrize("made", [{"mask": "m", "mask_values": (0, 1)}, {"lengths": "m"}])
def test_ragged_sequences_give_one_row_each_and_are_still_padded(device, how, made, caplog):
    source = model("int64[b, n] m" if "mask" in made else "int64[b] m")
    predictor = graphs.predictor(source, device, outputs={"y": how}, ragged=tb.Ragged(inputs="x", **made))
    sequences = [X[0, :2], X[1], X[2, :1]]
    np.testing.assert_allclose(
        predictor.predict({"x": sequences})["y"], [REDUCED[how](-x @ W) for x in sequences], atol=1e-5
    )
    assert not caplog.text


def test_state_is_fed_back_though_it_is_not_named():
    text = (
        "(float[1] x, float[1] before) => (float[1] after, float[1] y) { after = Add(before, x) y = "
        "Neg(after) }"
    )
    predictor = graphs.predictor(text, outputs=["y"], state={"after": "before"})
    assert [predictor.predict({"x": [1]}) for _ in range(2)] == [{"y": -1}, {"y": -2}]
    assert predictor.get_state() == {"before": 2}


@pytest.mark.parametrize(
    ("source", "outputs", "complaint"),
    [
        (model(), ["iner"], "no value 'iner'.*inner"),
        (model(), [], "names no output"),
        (model(), {"y": "median"}, "'mean'"),
        (model(opset=10), {"y": "last"}, "below opset 11"),
        (model("int64[b, samples] mask"), {"y": "mean"}, "whether 'mask' masks"),
        (graphs.ADD, {"y": "mean"}, "a batch and a length"),
    ],
    ids=range(6),
)
def test_what_cannot_be_done_is_refused_at_load(source, outputs, complaint):
    with pytest.raises(tb.ConfigError, match=complaint):
        graphs.predictor(source, outputs=outputs)


def test_the_settings_survive_a_config_file(tmp_path):
    config = tb.Config(tmp_path / "m.onnx", outputs={"b": "last", "a": "all"}, passes=["merge_scales"])
    for name in "c.toml", "c.json", "c.yaml":
        config.to_file(tmp_path / name)
        assert (again := tb.Config.from_file(tmp_path / name)) == config
        assert list(again.outputs) == ["b", "a"]
