import numpy as np
import pytest

import tensorbind as tb
from tensorbind.tools.inputs import Inputs, sample_for
from tests.tools import zoo


def generated(model, *shapes, files=()):
    with tb.create_predictor(tb.Config(model, threads=1)) as predictor:
        return sample_for(predictor, Inputs.parse(files, shapes, None), generate=True)


@pytest.mark.parametrize("text", ["x=2x3", "2x3", "x=2X3", "x=2,3", "x=[2, 3]", "x = (2, 3)", "x=2*3"])
def test_a_shape_is_read_however_it_is_typed(text):
    assert generated(zoo.identity("float[a, b]"), text).shapes() == {"x": [2, 3]}


@pytest.mark.parametrize("text", ["x=2x", "x=2 3", "x=2.5x3", "x=?x3", "x=-1x3", "x", f"x={'9' * 5000}"])
def test_a_malformed_shape_is_refused(text):
    with pytest.raises(tb.TensorbindError, match="Write whole numbers"):
        generated(zoo.identity("float[a, b]"), text)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("float[n, 3, h, w]", [1, 3, 224, 224]),
        ("uint8[batch, height, width, 3]", [1, 224, 224, 3]),
        ("float[1, ?, ?, 1]", [1, 224, 224, 1]),
        ("uint8[?, ?, 3]", [224, 224, 3]),
        ("float[n, height, width, channels]", [1, 224, 224, 3]),
        ("float[n, frames, ?, ?, 3]", [1, 1, 224, 224, 3]),
        ("float[?, ?]", [1, 128]),
        ("float[2, ?, 8]", [2, 1, 8]),
        ("bool", []),
        ("string[n]", [1]),
    ],
)
def test_free_axes_get_usual_sizes(declared, shape):
    assert generated(zoo.identity(declared)).shapes() == {"x": shape}


@pytest.mark.parametrize(
    ("shapes", "files"),
    [(["input_ids=2x5"], []), (["batch=2", "length=5"], []), ([], [f"input_ids={[[1] * 5] * 2}"])],
)
def test_one_size_reaches_every_axis_of_that_name(shapes, files):
    assert list(generated(zoo.encoder(), *shapes, files=files).shapes().values()) == [[2, 5]] * 3


def test_masks_are_full_and_ids_fit_a_small_table():
    values = generated(zoo.encoder()).values
    assert [np.unique(value).tolist() for value in values.values()] == [[0, 1], [1], [0]]


def test_the_values_are_the_same_every_time():
    assert generated(zoo.linear()).values["x"].tolist() == generated(zoo.linear()).values["x"].tolist()


@pytest.mark.parametrize(("needed", "runs"), [(512, True), (77, False)])
def test_sizes_are_tried_until_the_model_runs(needed, runs):
    model = zoo.parse("(float[?, ?] x) => (float[] y) { y = MatMul(x, w) }", w=np.ones((needed, 1), "f"))
    if runs:
        assert generated(model).shapes() == {"x": [1, needed]}
    else:
        with pytest.raises(tb.TensorbindError, match="Give sizes with --shape"):
            generated(model)


@pytest.mark.parametrize(
    ("declared", "shapes", "message"),
    [
        ("float[]", [], "declares no rank"),
        ("seq(float[2])", [], "is a sequence"),
        ("float[n, 4]", ["x=1x5"], "axis 1 has size 4"),
        ("float[n, 4]", ["n=1x4"], "takes one size"),
        ("float[n, 4]", ["x=1x4", "x=2x4"], "second shape"),
        ("float[n, 4]", ["xx=1x4"], "Did you mean 'x'"),
    ],
)
def test_what_cannot_be_generated_is_explained(declared, shapes, message):
    with pytest.raises(tb.TensorbindError, match=message):
        generated(zoo.identity(declared), *shapes)


def test_a_raw_frame_has_the_layout_of_the_config_and_every_level():
    camera = {"dtype": "uint8", "layout": "HWC", "resize": True, "scale": 1 / 255}
    with tb.create_predictor(tb.Config(zoo.identity("float[1, 3, 8, 8]"), inputs={"x": camera})) as predictor:
        frame = sample_for(predictor, None, generate=True).values["x"]
    assert (frame.shape, frame.min(), frame.max()) == ((224, 224, 3), 0, 255)


def test_a_scalar_that_steers_an_if_is_asked_for_and_others_are_not():
    model = zoo.parse("""(float[2] x, int64 sr, float gain) => (float[2] y) <int64 high = {16000}> {
        is_high = Equal(sr, high)
        y = If(is_high) <then_branch = a () => (float[2] t) { t = Mul(x, gain) },
                         else_branch = b () => (float[2] e) { e = Neg(x) }> }""")
    with pytest.raises(tb.TensorbindError, match=r"'sr' \(int64\) chooses a branch.*--input sr=NUMBER"):
        generated(model)
    assert generated(model, files=["sr=16000"]).generated == ("x", "gain")
