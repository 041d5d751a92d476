"""onnxruntime's documented Python API, against its own class, the subclass, and its class after install()."""

import inspect
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import tensorbind.ort
from tensorbind.runtime.environment import release
from tests.ort.models import PICTURES, SCALED, assert_close, batch, encoder, saved
from tests.support import graphs

CPU = ["CPUExecutionProvider"]
X = PICTURES["x"]
Y = np.einsum("oi,nihw->nohw", np.float32([[1, 2], [6, 8], [15, 18]]), X)


@pytest.fixture(params=["onnxruntime", "subclass", "installed"])
def kind(request):
    if request.param == "installed":
        request.getfixturevalue("install")()
    return tensorbind.ort.InferenceSession if request.param == "subclass" else ort.InferenceSession


@pytest.fixture
def session(kind, tmp_path):
    model = onnx.load_from_string(SCALED)
    onnx.helper.set_model_props(model, {"names": "a b c"})
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern, options.log_severity_level = 2, False, 4
    made = kind(saved(model.SerializeToString(), tmp_path / "model.onnx"), options, [(CPU[0], {})])
    assert not hasattr(made, "applied_passes") or made.applied_passes().applied
    return made


def test_the_stand_in_is_a_subclass_with_every_argument_and_field():
    ours, theirs = tensorbind.ort.InferenceSession, ort.InferenceSession
    assert issubclass(ours, theirs)
    assert vars(theirs(SCALED)).keys() <= vars(ours(SCALED)).keys()
    for name in "__init__", "run":
        found, expected = (inspect.signature(getattr(each, name)).parameters for each in (ours, theirs))
        assert [key for key in found if key not in ("passes", "unpad")] == list(expected)
    assert tensorbind.ort.SessionOptions is ort.SessionOptions


def test_descriptions(session, tmp_path):
    described = [(type(v), v.name, v.type, v.shape) for v in (*session.get_inputs(), *session.get_outputs())]
    assert described == [
        (ort.NodeArg, "x", "tensor(float)", ["n", 2, "h", "w"]),
        (ort.NodeArg, "y", "tensor(float)", ["n", 3, "h", "w"]),
    ]
    assert session.get_overridable_initializers() == []
    assert session.get_modelmeta().custom_metadata_map == {"names": "a b c"}
    assert session.get_modelmeta().graph_name == "test"
    assert (session.get_providers(), session.get_provider_options()) == (CPU, {CPU[0]: {}})
    options = session.get_session_options()
    assert (options.intra_op_num_threads, options.enable_mem_pattern) == (2, False)
    assert [info.name for info in (*session.get_input_memory_infos(), *session.get_output_memory_infos())]
    assert (session._model_path, session._model_bytes) == (str(tmp_path / "model.onnx"), None)


def test_run(session):
    for names in (None, [], ["y"], ("y",)):
        assert_close(session.run(names, PICTURES), [Y])
    assert_close(
        session.run(output_names=None, input_feed={"x": X.tolist()}, run_options=ort.RunOptions()), [Y]
    )
    assert_close(session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)}), [Y])
    assert_close(session.run(None, {"x": X[::-1]}), [Y[::-1]])
    assert session.run(None, {"x": X[:0]})[0].shape == (0, 3, 3, 3)


def test_ort_values_and_bindings(session):
    value = ort.OrtValue.ortvalue_from_numpy(X)
    assert_close([each.numpy() for each in session.run_with_ort_values(None, {"x": value})], [Y])
    for binding in (session.io_binding(), ort.IOBinding(session)):
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [Y])


def test_run_async(session):
    done, results = threading.Event(), []
    session.run_async(["y"], PICTURES, lambda *given: (results.extend(given), done.set()), "mine")
    assert done.wait(60)
    assert_close(results[0], [Y])
    assert results[1:] == ["mine", ""]


def test_set_providers_and_fallback(session, tmp_path):
    session.disable_fallback()
    session.enable_fallback()
    session.set_providers(CPU, [{}])
    assert_close(session.run(None, PICTURES), [Y])
    assert session._model_path == str(tmp_path / "model.onnx")
    assert session.get_session_options().intra_op_num_threads == 2


def test_a_provider_that_is_not_there_is_complained_of_once(kind):
    with pytest.warns(UserWarning, match="not in available provider names") as caught:
        session = kind(SCALED, providers=["OpenVINOExecutionProvider", *CPU])
    assert (len(caught), session.get_providers()) == (1, CPU)
    assert_close(session.run(None, PICTURES), [Y])


def test_profiles_and_optimised_models_are_of_the_callers_graph(kind, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 4
    session = kind(SCALED, options)
    session.run(None, PICTURES)
    assert session.get_profiling_start_time_ns() > 0
    session.end_profiling()
    (profile,) = tmp_path.glob("profile*")
    assert sum(event["name"] == "model_run" for event in json.loads(profile.read_text())) == 1
    assert onnx.load(tmp_path / "optimised.onnx").graph.name == "test"


def test_terminate(kind):
    options = ort.RunOptions()
    options.terminate, options.log_severity_level = True, 4
    with pytest.raises(errors.Fail, match="terminate flag"):
        kind(encoder()).run(None, batch(), options)


def test_overridable_initializers(kind):
    model = onnx.load_from_string(SCALED)
    model.graph.input.append(onnx.helper.make_tensor_value_info("scale", onnx.TensorProto.FLOAT, [3, 1, 1]))
    session = kind(model.SerializeToString())
    assert [value.name for value in session.get_overridable_initializers()] == ["scale"]
    assert_close(session.run(None, PICTURES | {"scale": -np.float32([1, 2, 3]).reshape(3, 1, 1)}), [-Y])


def test_scalars_strings_sequences_and_maps(kind):
    model = graphs.model("""(int64 rate, string[n] text, float[1, 2] mask)
        => (int64 twice, string[n] same, seq(float[1, 2]) both, seq(map(int64, float[])) table) {
        twice = Add(rate, rate) same = Identity(text) both = SequenceConstruct(mask, mask)
        table = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(mask)
    }""")
    feeds = {"rate": [16000], "text": ["a", "b"], "mask": [[1, 0]]}
    twice, same, both, table = kind(model).run(None, feeds)
    assert (twice.tolist(), same.tolist(), len(both), table) == ([32000], ["a", "b"], 2, [{7: 1, 8: 0}])


def test_threads_get_results_of_their_own(kind):
    session, rows = kind(encoder()), batch()
    (expected,) = session.run(None, rows)

    def work(shift):
        (found,) = session.run(None, {name: np.roll(value, shift, 0) for name, value in rows.items()})
        found += shift
        return found

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(12)))
    assert_close(results, [np.roll(expected, shift, 0) + shift for shift in range(12)])


@pytest.mark.parametrize(
    ("feeds", "error"),
    [
        ({}, ValueError),
        ({"x": X, "z": X}, errors.InvalidArgument),
        ({"x": X.astype(float)}, errors.InvalidArgument),
        ({"x": X[0]}, errors.InvalidArgument),
        ({"x": X[:, :1]}, errors.InvalidArgument),
        ({"x": X.astype(complex)}, RuntimeError),
        ({"x": [[1], [2, 3]]}, RuntimeError),
        ({"x": 3}, RuntimeError),
        ({"x": "text"}, RuntimeError),
        ({"x": None}, errors.Fail if release() > (1, 24) else errors.RuntimeException),
    ],
)
def test_bad_inputs(session, feeds, error):
    named = "[' ]z" if "z" in feeds else "[' ]x[' ]"
    with pytest.raises(error, match=named if hasattr(session, "applied_passes") else None) as caught:
        session.run(None, feeds)
    assert caught.type is error
    assert_close(session.run(None, PICTURES), [Y])


def test_bad_loads(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "cut.onnx").write_bytes(SCALED[:40])
    saved(SCALED, tmp_path / "model.onnx")
    for arguments, error in [
        ([tmp_path / "absent.onnx"], errors.NoSuchFile),
        (["~/model.onnx"], errors.NoSuchFile),
        ([tmp_path / "cut.onnx"], errors.InvalidProtobuf),
        ([SCALED.replace(b"Mul", b"Mux")], errors.InvalidGraph),
        ([bytearray(SCALED)], TypeError),
        ([SCALED, None, CPU, [{}, {}]], ValueError),
    ]:
        with pytest.raises(error) as caught:
            kind(*arguments, enable_fallback=0)
        assert caught.type is error
