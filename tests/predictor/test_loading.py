"""What the Config's settings do at load."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorbind as tb
from tensorbind.runtime import loading
from tests.support.graphs import MATMUL, NEGATE, WEIGHTS, floats, model, predictor

FOLDABLE = "(float[n] x) => (float[n] y) { twice = Add(w, w) y = Add(x, twice) }"


def save_with_external_data(folder, value):
    proto = onnx.load_from_string(
        model("(float[n] x) => (float[n] y) { y = Add(x, w) }", w=np.full(4096, value, np.float32))
    )
    folder.mkdir(exist_ok=True)
    (folder / "weights.bin").unlink(missing_ok=True)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


def first_value(p):
    return p.predict({"x": np.zeros(4096, np.float32)})["y"][0]


@pytest.fixture
def loads(monkeypatch):
    """The models that onnxruntime is asked to open, with their options."""
    seen, original = [], loading.open_model
    monkeypatch.setattr(loading, "open_model", lambda *given: seen.append(given[:3]) or original(*given))
    return seen


def test_a_predictor_is_made_from_a_path_bytes_or_a_config_file(tmp_path):
    (path := tmp_path / "modèle 1.onnx").write_bytes(MATMUL)
    tb.Config(path).to_file(tmp_path / "model.toml")
    for source in path, str(path), MATMUL, tmp_path / "model.toml":
        result = tb.create_predictor(source).predict({"x": floats(1, 4)})["y"]
        np.testing.assert_allclose(result, floats(1, 4) @ WEIGHTS, rtol=1e-5)


def test_cuda_without_a_gpu_is_an_error_and_auto_takes_the_cpu():
    script = (
        "import tensorbind as tb; from tests.support.graphs import NEGATE\n"
        "print(tb.create_predictor(tb.Config(NEGATE, device='auto', cuda_graphs='auto')).place())\n"
        "tb.create_predictor(tb.Config(NEGATE, device='cuda'))"
    )
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == "cpu\n"
    assert "DeviceError" in done.stderr
    assert "device='cpu'" in done.stderr


def test_a_provider_that_is_misspelt_or_needs_a_gpu_is_refused():
    with pytest.raises(tb.ConfigError, match="Did you mean 'CPUExecutionProvider'"):
        predictor(NEGATE, providers=["CpuExecutionProvder"])
    with pytest.raises(tb.ConfigError, match="device='cuda'"):
        predictor(NEGATE, providers=["CUDAExecutionProvider"])
    assert predictor(NEGATE, providers=["CPUExecutionProvider"]).providers() == ["CPUExecutionProvider"]


def test_a_provider_that_onnxruntime_drops_is_an_error(mock, monkeypatch):
    monkeypatch.setattr("tensorbind.runtime.engine.LoadedModel.providers", lambda _: ["CPUExecutionProvider"])
    with pytest.raises(tb.DeviceError, match=r"CUDAExecutionProvider could not start.*`cuda` extra"):
        predictor(NEGATE, "cuda")
    assert predictor(NEGATE, "auto").place() == "cpu"


@pytest.mark.parametrize(
    ("spinning", "key", "value"),
    [(None, "session.force_spinning_stop", "1"), (False, "session.intra_op.allow_spinning", "0")],
)
def test_idle_threads_do_not_spin_unless_asked(loads, spinning, key, value):
    predictor(NEGATE, spinning=spinning, threads=3, optimization="basic")
    predictor(NEGATE, spinning=True)
    (_, quiet, _), (_, spun, _) = loads
    assert quiet.get_session_config_entry(key) == value
    assert (quiet.intra_op_num_threads, quiet.graph_optimization_level.name) == (3, "ORT_ENABLE_BASIC")
    with pytest.raises(RuntimeError):
        spun.get_session_config_entry(key)


def test_external_data_loads_through_a_hubs_links_and_from_bytes(tmp_path, monkeypatch):
    real = save_with_external_data(tmp_path / "real", 3)
    for name, blob in ("model.onnx", "a"), ("weights.bin", "b"):
        (tmp_path / "blobs").mkdir(exist_ok=True)
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        shutil.copy(real.parent / name, tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert first_value(tb.create_predictor(tmp_path / "snapshot" / "model.onnx")) == 3
    assert first_value(predictor(real.read_bytes(), external_data_dir=real.parent)) == 3
    monkeypatch.chdir(real.parent)
    with pytest.raises(tb.ModelError, match="external_data_dir"):
        predictor(real.read_bytes())


def test_the_optimised_model_is_cached_and_rebuilt_if_damaged(tmp_path, loads):
    def load():
        p = predictor(model(FOLDABLE, w=np.ones(4096, np.float32)), optimized_cache=tmp_path)
        assert first_value(p) == 2
        return loads[-1][0]

    assert isinstance(load(), bytes)
    cached = load()
    assert [node.op_type for node in onnx.load(cached).graph.node] == ["Add"]
    for damaged in cached, cached.with_name("weights.bin"), cached.with_name("record.json"):
        damaged.write_bytes(b"damaged")
        assert isinstance(load(), bytes)
        assert load() == cached


def test_the_cache_follows_the_model_and_its_external_weights(tmp_path):
    for value in 1, 2:
        path = save_with_external_data(tmp_path / "model", value)
        for file in path.parent.iterdir():
            os.utime(file, ns=(0, 0))
        for _ in range(2):
            assert (
                first_value(tb.create_predictor(tb.Config(path, optimized_cache=tmp_path / "cache"))) == value
            )


def test_a_load_clears_what_a_killed_writer_left_and_spares_a_live_one(tmp_path):
    def partial_entries():
        predictor(NEGATE, optimized_cache=tmp_path).close()
        return len(list(tmp_path.glob(".partial-*")))

    program = f"""
import pathlib, sys
from tensorbind.cache import Store
with Store(pathlib.Path({str(tmp_path)!r})).writing("entry") as scratch:
    scratch.write_bytes(b"half")
    print(flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        assert partial_entries() == 1
        writer.kill()
    assert partial_entries() == 0


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert predictor(NEGATE, optimized_cache=tmp_path / "file" / "cache").predict({"x": [[1]]})["y"] == -1


def test_a_profile_lists_the_operators(tmp_path):
    p = predictor(NEGATE, profile=tmp_path / "new folder" / "trace")
    p.run([floats(1, 1)])
    events = json.loads(p.end_profiling().read_text())
    assert "Neg" in {event["args"].get("op_name") for event in events}


def test_predictors_that_start_together_keep_their_profiles_apart(tmp_path, loads):
    for _ in range(2):
        predictor(NEGATE, profile=tmp_path / "trace").end_profiling()
    assert len({options.profile_file_prefix for _, options, _ in loads}) == 2


def test_a_file_that_is_no_operator_library_is_named(tmp_path):
    with pytest.raises(tb.ConfigError, match=r"custom_ops.*missing\.so"):
        predictor(NEGATE, custom_ops=[tmp_path / "missing.so"])


@pytest.mark.slow
def test_a_library_of_custom_operators_is_used():
    from tests.support.environments import peer_python

    python = peer_python("extensions", [], without_dependencies=["onnxruntime-extensions"])
    (library,) = python.parents[1].glob("lib/*/site-packages/onnxruntime_extensions/_extensions_pydll*.so")
    proto = onnx.load_from_string(
        model("(string[n] x) => (int64[n] y) { y = ai.onnx.contrib.StringLength(x) }")
    )
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.contrib", 1))
    with pytest.raises(tb.ModelError, match="StringLength"):
        predictor(proto.SerializeToString())
    p = predictor(proto.SerializeToString(), custom_ops=[library])
    assert p.predict({"x": ["a", "abc"]})["y"].tolist() == [1, 3]
