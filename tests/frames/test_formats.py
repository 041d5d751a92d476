"""Config(inputs=...) against the NumPy and OpenCV preparation that it replaces."""

import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tritonclient import http

import tensorbind as tb
from tensorbind import tools
from tests.support import graphs

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
IMAGENET = {"dtype": "uint8", "layout": "NHWC", "scale": 1 / 255, "mean": MEAN, "std": STD}
FRAMES = np.random.default_rng(0).integers(0, 256, (2, 12, 10, 3), np.uint8)


def same(declared="float[n, 3, h, w]", opset=21):
    return graphs.model(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}", opset=opset)


def predictor(given, declared="float[n, 3, h, w]", opset=21, **settings):
    return graphs.predictor(same(declared, opset), threads=1, inputs={"x": given}, **settings)


def by_numpy(frames):
    values = (frames.astype(np.float32) * np.float32(1 / 255) - np.float32(MEAN)) / np.float32(STD)
    return values.transpose(0, 3, 1, 2)


@pytest.mark.parametrize("opset", [7, 12, 21])
@pytest.mark.parametrize("reverse", [False, True])
def test_frames_are_normalised_as_by_numpy(opset, reverse, device):
    with predictor(IMAGENET | {"reverse_channels": reverse}, opset=opset, device=device) as model:
        [spec] = model.input_specs()
        assert (spec.dtype, spec.shape) == ("uint8", ["n", "h", "w", 3])
        expected = by_numpy(FRAMES[..., ::-1] if reverse else FRAMES)
        assert_allclose(model.predict({"x": FRAMES})["y"], expected, rtol=0, atol=1e-5)
        assert model.predict({"x": FRAMES[:0]})["y"].shape == (0, 3, 12, 10)


@pytest.mark.parametrize("settings", [{"passes": False}, {"optimization": "none"}, {"outputs": ["y"]}])
def test_it_needs_no_other_setting(settings):
    assert_allclose(predictor(IMAGENET, **settings).predict({"x": FRAMES})["y"], by_numpy(FRAMES), atol=1e-5)


SAMPLES = np.int16([[-32768, -1, 0, 32767]])
PLANES = FRAMES.transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("given", "declared", "data", "expected"),
    [
        ({"dtype": np.int16, "scale": 1 / 32768}, "float[n, t]", SAMPLES, SAMPLES / np.float32(32768)),
        ({"dtype": "int16"}, "float[]", SAMPLES, SAMPLES.astype("f")),
        ({"dtype": "int16", "layout": "T", "model_layout": "NT"}, "int64[1, t]", SAMPLES[0], SAMPLES),
        ({"dtype": "uint8", "layout": "HWC"}, "float[1, 3, h, w]", FRAMES[0], PLANES[:1]),
        ({"dtype": "uint8", "layout": "HW"}, "float[n, 1, h, w]", FRAMES[0, ..., 0], PLANES[:1, :1]),
        ({"layout": "NHWC", "model_layout": "CHW"}, "uint8[3, h, w]", FRAMES[:1], PLANES[0]),
        (IMAGENET, "float[]", FRAMES, by_numpy(FRAMES)),
        (IMAGENET, "double[n, c, h, w]", FRAMES, by_numpy(FRAMES)),
        (
            IMAGENET | {"model_layout": "NHWC"},
            "float[n, 12, 10, 3]",
            FRAMES,
            by_numpy(FRAMES).transpose(0, 2, 3, 1),
        ),
        # Large results, and a mean that cancels: one multiplication and addition would round differently.
        (
            IMAGENET | {"scale": 1, "mean": 100, "std": 0.3},
            "float[]",
            FRAMES,
            (PLANES.astype("f") - 100) / 0.3,
        ),
        ({"mean": 1e4, "std": 0.003}, "float[n]", np.float32([1e4]), [0]),
    ],
)
def test_other_types_and_layouts(given, declared, data, expected):
    assert_allclose(predictor(given, declared).predict({"x": data})["y"], expected, rtol=0, atol=1e-5)


def test_a_half_precision_model_is_rounded_once():
    found = predictor(IMAGENET, "float16[n, 3, h, w]").predict({"x": FRAMES})["y"]
    assert found.dtype == np.float16
    assert_allclose(found, by_numpy(FRAMES), rtol=2**-11, atol=1e-5)


def test_cropped_strided_and_reversed_frames_equal_packed_ones(device):
    padded = tb.Tensor.for_images(2, (10, 12), "RGB8", row_align=64)
    padded.mutable_data()[...] = FRAMES
    views = FRAMES[:, 2:9, 1:8], FRAMES[:, ::2, ::3], FRAMES[..., ::-1], FRAMES[:, ::-1]
    with predictor(IMAGENET, device=device) as model:
        for data, values in [*zip(views, views, strict=True), (padded, FRAMES), (FRAMES.tolist(), FRAMES)]:
            assert_array_equal(model.predict({"x": data})["y"], model.predict({"x": values.copy()})["y"])


def test_a_shared_frame_is_bound_as_it_is_and_never_changed():
    model, frames = predictor(IMAGENET), FRAMES.copy()
    x, y = graphs.handles(model, "x", "y")
    x.share_external_data(frames)
    assert (x.data_ptr(), x.layout().labels) == (frames.ctypes.data, "NHWC")
    for _ in range(2):
        model.run()
        assert_allclose(y.copy_to_cpu(), by_numpy(FRAMES), atol=1e-5)


def feed(way, model, data):
    if way == "predict":
        model.predict({"x": data})
    elif way == "pool":
        with tb.PredictorPool(model.config(), 1) as pool:
            pool.submit({"x": data}).result()
    else:
        getattr(model.get_input_handle("x"), way)(data)


@pytest.mark.parametrize("way", ["predict", "pool", "copy_from_cpu", "copy_from", "share_external_data"])
@pytest.mark.parametrize(
    ("data", "error", "came"),
    [
        (FRAMES / np.float32(255), tb.DataTypeError, "float32"),
        (FRAMES.astype(np.int64), tb.DataTypeError, "int64"),
        (FRAMES > 0, tb.DataTypeError, "bool"),
        (PLANES.copy(), tb.ShapeError, "[2, 3, 12, 10]"),
        (FRAMES[0], tb.ShapeError, "[12, 10, 3]"),
        # Three pixels wide, so that only the labels tell.
        (tb.Tensor.for_images(1, (3, 32), "RGB8p", row_align=1), tb.ShapeError, "NCHW"),
        (tb.Tensor.for_images(1, (32, 4), "RGBf32"), tb.DataTypeError, "float32"),
    ],
)
def test_a_wrong_frame_is_named_with_what_was_declared(way, data, error, came):
    with pytest.raises(error) as caught:
        feed(way, predictor(IMAGENET), data)
    assert all(part in str(caught.value) for part in ("Input 'x'", "uint8 NHWC [n, h, w, 3]", came))


def test_whole_floats_in_a_list_are_not_taken_for_pixels():
    with pytest.raises(tb.DataTypeError, match="give the raw data"):
        predictor(IMAGENET).predict({"x": [[[[0.0, 1.0, 1.0]]]]})


@pytest.mark.parametrize(
    ("given", "declared", "message"),
    [
        ({"dtype": "pixels"}, None, "inputs.x.dtype: should be a NumPy type"),
        ({"layout": "NHHC"}, None, "a letter for each axis"),
        ({"layuot": "NHWC"}, None, "Did you mean 'layout'"),
        ({"std": [1, 0, 1]}, None, "cannot be 0"),
        ({"mean": float("nan")}, None, "finite"),
        ({"mean": [1, 2], "std": [1, 2, 3]}, None, "one for each channel"),
        ({"resize": 640}, None, r"\[height, width\]"),
        ({"resize": [0, 5]}, None, r"\[height, width\]"),
        ({"fill": 0}, None, "without letterbox"),
        ({"mean": [1, 2]}, "float[n, 3, h, w]", "3 channel"),
        ({"layout": "NHWC"}, "float[n, h, w, 3]", "model_layout, such as 'NHWC'"),
        ({"mean": MEAN}, "float[n, 3]", "model_layout"),
        ({"layout": "NHW"}, "float[n, 3, h, w]", "differs by C"),
        ({"layout": "HWC"}, "float[4, 3, h, w]", "differs by N"),
        ({"reverse_channels": True, "model_layout": "NT"}, "float[n, t]", "no channels"),
        ({"resize": True}, "float[n, 3, h, w]", "no fixed size"),
        ({"resize": (8, 6)}, "float[n, 3, 6, 8]", r"It is \(height, width\)"),
        ({"resize": (8, 6), "model_layout": "NT"}, "float[n, t]", "needs H and W"),
        ({"scale": 0.5}, "uint8[n]", "cannot hold scaled values"),
        ({"dtype": "int64"}, "int32[n]", "cannot hold every int64"),
        ({"letterbox": True, "fill": 300}, "uint8[n, 3, 6, 8]", "cannot hold the fill"),
        ({"dtype": "uint8"}, "string[n]", "no required tensor"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(given, declared, message):
    with pytest.raises(tb.ConfigError, match=message):
        predictor(given, declared) if declared else tb.Config("model.onnx", inputs={"x": given})


def test_unknown_inputs_state_and_overflow_are_refused():
    with pytest.raises(tb.ConfigError, match="Did you mean 'x'"):
        graphs.predictor(same(), inputs={"X": IMAGENET})
    with pytest.raises(tb.ConfigError, match="'x' is state"):
        predictor({"scale": 2}, "float[2]", state={"y": "x"})
    with pytest.raises(tb.ConfigError, match="would overflow"):
        tb.Config("model.onnx", inputs={"x": {"dtype": "uint16"}}, cuda={"float16": True})


def test_branches_and_state_read_the_converted_value():
    text = """(float[1] x, bool go, float[1] sum) => (float[1] next) {
        next = If(go) <then_branch = a () => (float[1] t) { t = Add(sum, x) },
                       else_branch = b () => (float[1] e) { e = Sub(sum, x) }> }"""
    model = graphs.predictor(text, inputs={"x": {"dtype": "int16", "scale": 0.5}}, state={"next": "sum"})
    found = [model.predict({"x": np.int16([6]), "go": go})["next"].item() for go in (True, True, False)]
    assert found == [3, 6, 3]


@pytest.mark.parametrize("wrong", [np.uint8([6]), np.int32([6]), [1.0]], ids=repr)
def test_each_item_of_a_list_has_the_declared_type(wrong):
    given, items = {"dtype": "int16", "scale": 0.5}, [np.int16([2]), wrong]
    ragged = predictor(given, "float[n, t]", ragged={"inputs": ["x"]})
    for fill in (
        lambda: predictor(given, "float[n, t]").predict({"x": items}),
        lambda: ragged.predict({"x": items}),
        lambda: ragged.get_input_handle("x").copy_from_sequences(iter(items)),
    ):
        with pytest.raises(tb.DataTypeError, match="'x' is declared as int16"):
            fill()
    assert ragged.predict({"x": [[2, 4], [], range(6, 7)]})["y"].tolist() == [1, 2, 3]


def test_requests_that_a_pool_joins_are_checked_too():
    frame = np.ones((1, 3, 3, 3), np.uint8)
    mislabelled = tb.Tensor.for_images(1, (3, 3), "RGB8p", row_align=1)
    with tb.PredictorPool(tb.Config(same(), inputs={"x": IMAGENET}), 1, batching=True) as pool:
        with pool.acquire():
            futures = [pool.submit({"x": x}) for x in (frame, frame.astype(np.int64), mislabelled, frame)]
        errors = [type(future.exception()) for future in futures]
    assert errors == [type(None), tb.DataTypeError, tb.ShapeError, type(None)]


def test_packed_sequences_are_converted():
    settings = {"inputs": {"x": {"dtype": "int16", "scale": 0.5}}, "ragged": {"inputs": ["x"]}}
    model = graphs.predictor(same("float[n, t]"), **settings)
    assert model.predict({"x": [np.int16([2, 4]), np.int16([6])]})["y"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("suffix", [".toml", ".json", ".yaml"])
def test_it_is_kept_in_files_and_pickles(tmp_path, suffix):
    given = IMAGENET | {
        "mean": np.float32(MEAN)[:, None, None],
        "resize": (6, 8),
        "letterbox": True,
        "fill": 0,
    }
    config = tb.Config(tmp_path / "m.onnx", inputs={"x": given, "z": tb.InputFormat(resize=True)})
    config.to_file(tmp_path / f"m{suffix}")
    assert tb.Config.from_file(tmp_path / f"m{suffix}") == config == pickle.loads(pickle.dumps(config))


def test_the_cache_tells_formats_apart(tmp_path):
    (tmp_path / "m.onnx").write_bytes(same("float[n]"))
    for scale in (2, 3, 2, 1):
        config = tb.Config(
            tmp_path / "m.onnx", inputs={"x": {"scale": scale}}, optimized_cache=tmp_path / "c"
        )
        assert tb.create_predictor(config).predict({"x": [1.0]})["y"].tolist() == [scale]


def test_an_optimised_file_holds_the_conversion_and_refuses_a_second(tmp_path):
    config = tb.Config(same("float[n]"), inputs={"x": {"scale": 2}})
    written = tools.optimize_model(config, tmp_path / "out.onnx").written
    onnx.checker.check_model(written, full_check=True)
    assert tb.create_predictor(written).predict({"x": [1.0]})["y"].tolist() == [2]
    with pytest.raises(tb.ConfigError, match="converted twice"):
        tb.create_predictor(config.replace(model=written))


def test_a_server_shows_and_takes_the_callers_form(tmp_path):
    (tmp_path / "m.onnx").write_bytes(same())
    tb.Config(tmp_path / "m.onnx", threads=1, inputs={"x": IMAGENET}).to_file(tmp_path / "m.toml")
    server = tb.serving.start_server(tmp_path / "m.toml", host="127.0.0.1", http_port=0, grpc_port=0)
    with server, http.InferenceServerClient(server.http_address()) as client:
        [shown] = client.get_model_metadata("m")["inputs"]
        x = http.InferInput("x", FRAMES.shape, "UINT8").set_data_from_numpy(FRAMES)
        assert_allclose(client.infer("m", [x]).as_numpy("y"), by_numpy(FRAMES), atol=1e-5)
    assert (shown["datatype"], shown["shape"]) == ("UINT8", [-1, -1, -1, 3])
