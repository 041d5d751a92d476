import copy
import inspect
import json
import pickle

import numpy as np
import pytest

import tensorbind as tb
from tensorbind import paddle as inference
from tensorbind.errors import TensorbindError
from tensorbind.paddle import Config, PrecisionType
from tensorbind.paddle.config.ignored import IgnoredCalls
from tensorbind.paddle.config.refused import RefusedCalls
from tensorbind.runtime import engine
from tensorbind.runtime.cores import usable_cores
from tests.paddle.files import DENSE_INPUT, PDMODELS, assert_is_the_dense_model, config_of, run
from tests.paddle.peers import ROOT

pytestmark = pytest.mark.usefixtures("cache")


def calls_of(part, prefix):
    return [
        name
        for name, member in vars(part).items()
        if (member.__doc__ or "").startswith(prefix) and name[0] != "_"
    ]


IGNORED = calls_of(IgnoredCalls, "Has no effect")
REFUSED = calls_of(RefusedCalls, "Raises")


@pytest.mark.parametrize("name", IGNORED)
def test_an_ignored_call_changes_nothing_and_is_listed(name):
    config = config_of("dense")
    before, method = config.to_tensorbind_config(), getattr(config, name)
    assert name not in config.summary()
    method(*("text" for each in inspect.signature(method).parameters.values() if each.default is each.empty))
    assert config.to_tensorbind_config() == before
    assert any(f"| {name} " in line and "ignored: " in line for line in config.summary().splitlines())


@pytest.mark.parametrize("name", [*REFUSED, "enable_low_precision_io"])
def test_a_call_for_what_is_not_here_raises(name):
    with pytest.raises(RuntimeError, match=rf"{name}\(\) is not supported") as caught:
        getattr(Config(), name)(1)
    assert isinstance(caught.value, TensorbindError)


def test_the_manual_names_every_refused_call():
    manual = (ROOT / "docs" / "paddle-compatibility.md").read_text()
    assert REFUSED
    assert [name for name in REFUSED if f"`{name}`" not in manual] == []


def test_probing_gets_true_answers():
    assert hasattr(Config, "set_mkldnn_cache_capacity")
    assert not hasattr(Config(), "enable_warp_drive")


def test_passes_of_the_builder_and_internal_switches_are_listed_too():
    config = Config()
    config.pass_builder().append_pass("fc_fuse_pass")
    inference.InternalUtils.disable_tensorrt_half_ops(config, {"layer_norm"})
    assert "append_pass" in config.summary()
    assert "disable_tensorrt_half_ops" in config.summary()


@pytest.mark.parametrize(("asked", "used"), [(0, 1), (1, 1), (np.int64(5000), usable_cores())])
def test_threads_are_applied_up_to_the_cores(asked, used):
    config = config_of("dense")
    config.set_cpu_math_library_num_threads(asked)
    assert (config.cpu_math_library_num_threads(), inference.create_predictor(config).threads()) == (
        asked,
        used,
    )


def test_switching_optimisation_off_leaves_the_graph_alone():
    config = config_of("image")
    optimized = config.to_tensorbind_config()
    config.switch_ir_optim(False)
    plain = config.to_tensorbind_config()
    assert (optimized.optimization, plain.optimization) == ("all", "basic")
    assert "unfold_transposed_convolutions" in tb.create_predictor(optimized).applied_passes().applied
    assert not tb.create_predictor(plain).applied_passes().applied


def test_images_go_one_at_a_time_only_on_a_few_cpu_cores(mock, monkeypatch):
    def is_looped():
        with tb.create_predictor(config.to_tensorbind_config()) as predictor:
            return "loop_over_images" in predictor.applied_passes().applied

    monkeypatch.setattr("tensorbind.paddle.config.config.usable_cores", lambda: 16)
    config = config_of("mobile")
    assert is_looped()
    config.enable_use_gpu(100)
    assert not is_looped()
    config.disable_gpu()
    config.set_cpu_math_library_num_threads(8)
    assert not is_looped()


def test_the_native_config_is_what_validation_would_make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inference.convert(PDMODELS, "dense", output="model.onnx")
    made = Config("model.onnx").to_tensorbind_config()
    assert made == made.replace() == pickle.loads(pickle.dumps(made)) == tb.Config("model.onnx", threads=1)


def test_a_profile_is_written_to_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = config_of("dense")
    config.enable_profile()
    with inference.create_predictor(config) as predictor:
        run(predictor, DENSE_INPUT)
    (trace,) = tmp_path.glob("tensorbind_profile*.json")
    assert any(event["cat"] == "Node" for event in json.loads(trace.read_text()))


def test_the_optimised_model_is_kept_on_request(tmp_path):
    config = config_of("dense")
    config.enable_save_optim_model(True)
    assert config.to_tensorbind_config().optimized_cache is True
    assert_is_the_dense_model(config)


@pytest.mark.parametrize("duplicate", [Config, copy.copy, lambda config: pickle.loads(pickle.dumps(config))])
def test_copies_are_independent(duplicate):
    config = config_of("dense")
    other = duplicate(config)
    config.set_model("elsewhere")
    config.disable_mkldnn()
    assert other.mkldnn_enabled()
    assert_is_the_dense_model(other)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Config(3), "should be a path, but it is 3"),
        (lambda: Config(None, "weights"), "should be a path, but it is None"),
        (lambda: Config(b"\n\0\1"), "goes to set_model_buffer"),
        (lambda: Config().set_cpu_math_library_num_threads("4"), "should be an integer"),
        (lambda: Config().enable_use_gpu(100, -1), "numbered from 0"),
        (lambda: Config().enable_use_gpu(100, 0, "fp16"), "not a precision"),
        (lambda: Config().set_model_buffer(b"abc", 9, b"", 0), "has 3 bytes, but its size is given as 9"),
        (lambda: inference.create_predictor("model.pdmodel"), "takes a tensorbind.paddle.Config"),
    ],
)
def test_wrong_arguments_are_explained(call, message):
    with pytest.raises(TypeError, match=message) as caught:
        call()
    assert isinstance(caught.value, TensorbindError)


def test_asking_for_a_gpu_that_is_not_there_warns_and_uses_the_cpu(monkeypatch):
    monkeypatch.setattr(engine, "cuda_problem", lambda device: "There is no driver.")
    config = config_of("dense")
    with pytest.warns(RuntimeWarning, match="will run on the CPU. There is no driver"):
        config.enable_use_gpu(100, 0)
    assert not config.use_gpu()
    assert "ignored: CUDA does not work here" in config.summary()
    assert_is_the_dense_model(config)


def test_the_model_runs_on_a_gpu(cuda_device):
    config = config_of("dense")
    config.enable_use_gpu(100, 0)
    predictor = inference.create_predictor(config)
    assert predictor.place() == "cuda:0"
    expected = run(inference.create_predictor(config_of("dense")), DENSE_INPUT)
    np.testing.assert_allclose(run(predictor, DENSE_INPUT), expected, atol=5e-3)


def test_gpu_settings_reach_the_native_config(mock):
    config = config_of("dense")
    config.enable_use_gpu(100, 0, Config.Precision.Half)
    assert config.to_tensorbind_config().cuda.float16
    config.enable_tensorrt_engine(precision_mode=PrecisionType.Int8, use_cuda_graph=True)
    native = config.to_tensorbind_config()
    assert (native.cuda.tensorrt, native.cuda.float16, native.cuda_graphs) == (True, False, "auto")
    assert "enable_tensorrt_engine(Int8)" in config.summary()
    config.disable_gpu()
    assert config.to_tensorbind_config().device == "cpu"
