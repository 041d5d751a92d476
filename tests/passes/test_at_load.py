"""Passes as a predictor applies them, and their cache."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tensorbind as tb
from tensorbind.runtime import model_cache, rewriting
from tensorbind.tools import inspect_model, optimize_model
from tests.passes.models import as_it_is, operators
from tests.support import graphs

FOLDED = {"fold_output_scales": 1}
X = {"x": np.random.default_rng(0).normal(size=(2, 32, 3, 3)).astype(np.float32)}


def network(seed=0):
    random = np.random.default_rng(seed)
    weights = {name: random.normal(size=(32, 32, 1, 1)).astype(np.float32) for name in ("w", "untouched")}
    text = (
        "(float[n, 32, h, w2] x) => (float[] y) { c = Conv(x, w) m = Mul(c, k) t = Tanh(m) y = "
        "Conv(t, untouched) }"
    )
    model = onnx.load_from_string(graphs.model(text, k=np.float32(0.1), **weights))
    onnx.helper.set_model_props(model, {"alphabet": "abc"})
    return model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBIND_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "optimized"


@pytest.fixture
def rewrites(monkeypatch):
    """A list with an item for each time that a model is rewritten."""
    calls, original = [], rewriting.rewrite
    monkeypatch.setattr(rewriting, "rewrite", lambda *given: calls.append(1) or original(*given))
    return calls


@pytest.fixture(params=["one file", "external data"])
def save(request, tmp_path):
    def write(seed=0, folder=tmp_path / "model"):
        folder.mkdir(exist_ok=True)
        (folder / "data").unlink(missing_ok=True)
        onnx.save(
            network(seed),
            folder / "m.onnx",
            save_as_external_data=request.param != "one file",
            location="data",
        )
        return folder / "m.onnx"

    return write


def loaded(source, seed=0, **settings):
    """What was applied, once the results are found right."""
    with tb.create_predictor(tb.Config(source, **settings)) as predictor:
        np.testing.assert_allclose(
            predictor.predict(X)["y"], as_it_is(network(seed)).run(None, X)[0], atol=1e-4
        )
        return predictor.applied_passes()


def test_passes_are_the_default_and_a_second_load_comes_from_the_cache(device, save, rewrites):
    path = save()
    assert [loaded(path, device=device, cuda={"tf32": False}).applied for _ in range(2)] == [FOLDED] * 2
    assert len(rewrites) == 1


def test_a_warm_load_does_not_import_onnx(save):
    path = save()
    loaded(path)
    script = "import sys, tensorbind as tb; assert tb.create_predictor(sys.argv[1]).applied_passes().applied"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'onnx' not in sys.modules", path], check=True)


def test_external_weights_that_no_pass_changes_stay_where_they_are(tmp_path, cache):
    onnx.save(network(), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    loaded(tmp_path / "m.onnx")
    (kept,) = cache.glob("*/model.onnx")
    tensors = onnx.load(kept, load_external_data=False).graph.initializer
    assert [tensor.name for tensor in tensors if tensor.external_data] == ["untouched"]


def test_the_links_of_a_hubs_cache_are_followed(save, tmp_path):
    blobs, snapshot = save().parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for file in list(blobs.iterdir()):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob-{file.name}")))
    assert [loaded(snapshot / "m.onnx").applied for _ in range(2)] == [FOLDED] * 2


@pytest.mark.parametrize(
    ("settings", "reason"), [({"passes": False}, "off"), ({"optimization": "extended"}, "'extended'")]
)
def test_settings_that_give_onnxruntime_the_file_as_it_is(save, cache, settings, reason):
    passes = loaded(save(), **settings)
    assert passes.applied == {}
    assert reason in passes.left_out["all"]
    assert not cache.exists()


def test_a_list_picks_passes_and_an_unknown_name_is_refused():
    assert loaded(network(), passes=["fuse_hard_swish"]).applied == {}
    assert loaded(network(), passes=["fold_output_scales"]).applied == FOLDED
    with pytest.raises(tb.ConfigError, match="fold_output_scales"):
        tb.Config("m.onnx", passes=["fold_output_scale"])


def test_a_model_in_bytes_reaches_the_disk_only_on_request(cache, rewrites):
    assert loaded(network()).applied == FOLDED
    assert not cache.exists()
    assert [loaded(network(), optimized_cache=True).applied for _ in range(2)] == [FOLDED] * 2
    assert len(rewrites) == 2


def test_nothing_that_a_caller_sees_changes():
    text = (
        "(float[N, 8, L] x) => (float[?, ?, ?] y) { t = Transpose<perm = [0, 2, 1]>(x) p = "
        "MatMul(t, w) y = Add(p, b) }"
    )
    model = graphs.model(text, w=np.ones((8, 1024), np.float32), b=np.ones(1024, np.float32))
    fast, plain = graphs.predictor(model), graphs.predictor(model, passes=False)
    assert fast.applied_passes().applied
    assert (fast.input_specs(), fast.output_specs()) == (plain.input_specs(), plain.output_specs())


def test_constants_that_an_old_model_lists_as_inputs_do_not_become_overridable():
    model = network()
    model.ir_version, model.opset_import[0].version = 3, 8
    del model.opset_import[1:]
    for tensor in model.graph.initializer:
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    assert loaded(model).applied == FOLDED
    assert [spec.name for spec in graphs.predictor(model).input_specs()] == ["x"]


def test_a_changed_file_is_never_served_from_the_cache(save, monkeypatch):
    monkeypatch.setattr(model_cache, "_SETTLED_NS", 0)
    path = save(1)
    loaded(path, 1)
    times = {file: file.stat() for file in path.parent.iterdir()}
    save(2)
    for file, status in times.items():
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert loaded(path, 2).applied == FOLDED


def test_a_copy_of_the_model_and_of_the_cache_still_hits(save, cache, tmp_path, monkeypatch, rewrites):
    loaded(path := save())
    shutil.copytree(cache.parent, tmp_path / "moved")
    monkeypatch.setenv("TENSORBIND_CACHE", str(tmp_path / "moved"))
    assert loaded(shutil.copytree(path.parent, tmp_path / "copy") / path.name).applied == FOLDED
    assert len(rewrites) == 1


def flip_a_weight(entry):
    data = bytearray((entry / "model.onnx").read_bytes())
    data[len(data) // 2] ^= 0x40
    (entry / "model.onnx").write_bytes(data)


def claim_that_nothing_changed(entry):
    saved = json.loads((entry / "record.json").read_text())
    saved["record"]["applied"] = {}
    (entry / "record.json").write_text(json.dumps(saved))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_weight,
        claim_that_nothing_changed,
        lambda entry: (entry / "model.onnx").unlink(),
        lambda entry: (entry / "record.json").write_text("[1"),
        lambda entry: (entry / "record.json").write_text("[]"),
    ],
)
def test_a_damaged_entry_is_made_again(save, cache, rewrites, damage):
    loaded(path := save())
    damage(next(cache.glob("*/model.onnx")).parent)
    assert [loaded(path).applied for _ in range(2)] == [FOLDED] * 2
    assert len(rewrites) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(save, cache):
    cache.parent.write_text("a file, and so no folder")
    assert loaded(save()).applied == FOLDED


def test_the_least_recently_used_model_goes_when_the_cache_is_full(tmp_path, cache, monkeypatch, rewrites):
    monkeypatch.setenv("TENSORBIND_CACHE_LIMIT", "22kB")
    monkeypatch.setattr(model_cache, "_SETTLED_NS", 10**12)
    cache.mkdir(parents=True)
    conversion = cache / f"{'0' * 64}.onnx"
    conversion.write_bytes(bytes(30_000))
    for seed in range(3):
        onnx.save(network(seed), tmp_path / f"{seed}.onnx")
    counts = [loaded(tmp_path / f"{seed}.onnx", seed) and len(rewrites) for seed in (0, 1, 0, 2, 0, 1)]
    assert counts == [1, 2, 2, 3, 3, 4]
    assert conversion.exists()


def test_many_may_load_at_once(save):
    path = save()
    with ThreadPoolExecutor(4) as threads:
        assert [each.applied for each in threads.map(loaded, [path] * 8)] == [FOLDED] * 8


@pytest.mark.parametrize(
    "outcome", [MemoryError, ([b"no model"], {"applied": FOLDED, "left_out": {}, "shapes": {}})]
)
def test_no_fault_in_rewriting_fails_a_load(save, monkeypatch, cache, outcome):
    def broken(*_):
        if outcome is MemoryError:
            raise outcome
        return outcome

    monkeypatch.setattr(rewriting, "rewrite", broken)
    passes = loaded(save())
    assert (passes.applied, bool(passes.left_out)) == ({}, True)
    assert not list(cache.glob("*/model.onnx"))


def test_optimize_writes_plain_onnx_and_inspect_says_what_is_done(save, tmp_path):
    path = save()
    assert (
        optimize_model(path, tmp_path / "fast.onnx").applied == inspect_model(path).passes.applied == FOLDED
    )
    written = onnx.load(tmp_path / "fast.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert (operators(written), written.metadata_props[0].value) == ("Conv Tanh Conv", "abc")
    assert loaded(tmp_path / "fast.onnx").applied == {}
    with pytest.raises(tb.ArgumentError, match="which this command reads"):
        optimize_model(path, path)
