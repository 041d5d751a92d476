"""A GPU that cannot serve a model says why and how to mend it, and `device="auto"` then takes the CPU."""

import os
from pathlib import Path

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.runtime.cuda import readiness
from tensorbind.runtime.failures import run_failure
from tests.support.graphs import MATMUL, NEGATE, WEIGHTS, floats, model, predictor
from tests.support.programs import run_program


def refuses_and_auto_falls_back(caplog, source, pattern, kind=tb.DeviceError, **settings):
    with pytest.raises(kind, match=pattern) as raised:
        predictor(source, "cuda", **settings)
    assert isinstance(raised.value, tb.DeviceError)
    p = predictor(source, "auto", **settings)
    assert p.place() == "cpu"
    np.testing.assert_allclose(p.predict({"x": floats(1, 4)})["y"][:, :2], floats(1, 4) @ WEIGHTS, rtol=1e-5)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "falls back to the CPU" in record.message
    assert str(raised.value)[:40] in record.message


@pytest.mark.parametrize("graphs", [False, "auto"])
def test_a_card_that_onnxruntime_has_no_code_for(mock, caplog, graphs):
    readiness.check_card.cache_clear()
    with mock.failing("cudaLaunchKernel", mock.rt.cudaError_t.cudaErrorNoKernelImageForDevice):
        pattern = "no code for cuda:0: Mock.*capability 8.0. Use another card"
        refuses_and_auto_falls_back(caplog, MATMUL, pattern, cuda_graphs=graphs)


@pytest.mark.parametrize("graphs", [False, "auto"])
@pytest.mark.parametrize("call", ["cublasCreate_v2", "cudaMalloc", "cudaSetDevice"])
def test_a_card_that_is_full(mock, caplog, call, graphs):
    with mock.failing(call, mock.rt.cudaError_t.cudaErrorMemoryAllocation):
        refuses_and_auto_falls_back(caplog, MATMUL, "Free some", tb.OutOfMemoryError, cuda_graphs=graphs)


def test_weights_beyond_the_limit(cuda_device, caplog):
    wide = model("(float[n, 4] x) => (float[n, m] y) { y = MatMul(x, w) }", w=np.tile(WEIGHTS, 1 << 16))
    refuses_and_auto_falls_back(
        caplog, wide, "memory_limit", tb.OutOfMemoryError, cuda={"memory_limit": "1MiB"}
    )


@pytest.mark.mock
def test_no_tensorrt(caplog):
    refuses_and_auto_falls_back(caplog, MATMUL, "Install TensorRT 10", cuda={"tensorrt": True})


@pytest.mark.mock
def test_tensorrt_accepts_our_options_and_gets_as_far_as_its_library(capfd):
    with pytest.raises(tb.DeviceError) as raised:
        predictor(MATMUL, "cuda:1", cuda={"tensorrt": True, "engine_cache": "engines", "float16": True})
    assert "Invalid TensorRT" not in str(raised.value) + "".join(capfd.readouterr())
    assert "install TensorRT libraries" in str(raised.value)


@pytest.mark.mock
def test_no_cudnn(tmp_path):
    for library in Path(os.environ["MOCK_CUDA_LIB"]).glob("*.so*"):
        if not library.name.startswith("libcudnn"):
            (tmp_path / library.name).symlink_to(library)
    for name in "libcudnn.so.9", "libcudnn.so":  # Damaged, so that the system's own cannot stand in.
        (tmp_path / name).touch()
    program = """
        import numpy as np, pytest, tensorbind as tb
        from tests.support.graphs import MATMUL, floats, model, predictor

        conv = "(float[1, 1, 2, 2] x, float[1, 1, 1, 1] w) => (float[1, 1, 2, 2] y) { y = Conv(x, w) }"
        with pytest.raises(tb.DeviceError, match="needs cuDNN for Conv.*`cuda` extra"):
            predictor(conv, "cuda")
        largest = model("(float[2, 2, 2] x) => (float[2, 1, 2] y) { y = ReduceMax(x, axes) }", axes=[1])
        with pytest.raises(tb.DeviceError, match="cuDNN 9 cannot be loaded.*`cuda` extra"):
            predictor(largest, "cuda").run([floats(2, 2, 2)])
        places = [predictor(source, "auto").place() for source in (conv, largest, MATMUL)]
        assert places == ["cpu", "cpu", "cuda"]
    """
    done = run_program(program, LD_LIBRARY_PATH=str(tmp_path), MOCK_CUDA_LIB=str(tmp_path))
    assert "falls back to the CPU. The model needs cuDNN for Conv" in done.stderr


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", tb.DeviceOutOfMemoryError),
        (
            "CUDNN failure 4004: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            tb.DeviceOutOfMemoryError,
        ),
        ("std::bad_alloc", tb.OutOfMemoryError),
        ("CUBLAS failure 1: CUBLAS_STATUS_NOT_INITIALIZED", tb.DeviceError),
        ("CUBLAS failure 13: CUBLAS_STATUS_EXECUTION_FAILED", tb.DeviceError),
        ("CUDNN_FE failure 11: CUDNN_BACKEND_API_FAILED", tb.DeviceError),
        ("CUDA failure 700: an illegal memory access was encountered", tb.DeviceError),
        ("CUDNN failure 2000: CUDNN_STATUS_BAD_PARAM", tb.RunError),
        ("left operand cannot broadcast on dim 0", tb.RunError),
    ],
)
def test_a_librarys_status_is_blamed_on_the_right_party(message, kind):
    assert type(run_failure(RuntimeError(message), tb.Place("cuda"), {"x": (1,)})) is kind


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("place", ["cuda:0", "cuda:1"])
def test_a_load_prints_nothing(mock, capfd, place, graphs):
    predictor(NEGATE, place, cuda_graphs=graphs).run([floats(1, 1)])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("graphs", [False, "auto"])
def test_a_shape_that_fits_the_limit_alone_fits_after_smaller_ones(cuda_device, graphs):
    text = "(float[1] x, int64[1] n) => (float[1] y) { e = Expand(x, n) s = Neg(e) y = Slice(s, zero, one) }"
    source = model(text, zero=[0], one=[1])
    p = predictor(source, cuda_device, cuda_graphs=graphs, optimization="none", cuda={"memory_limit": "3MiB"})
    for kibibytes in range(100, 1025, 44):
        for turn in range(4):
            assert p.predict({"x": [turn], "n": [kibibytes * 256]})["y"] == -turn
    assert bool(p.graph_status().replays) == bool(graphs)
    with pytest.raises(tb.DeviceOutOfMemoryError, match="memory_limit"):
        p.predict({"x": [1], "n": [1 << 20]})
