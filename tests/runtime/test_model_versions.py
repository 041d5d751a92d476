"""A loaded model does not change, and a new load is never stale."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest

import tensorbind as tb
from tensorbind.runtime import loading, model_version, weights
from tensorbind.runtime.environment import ort, release
from tensorbind.runtime.session import Session
from tests.support.external import PLACES, SIZE, added, save
from tests.support.graphs import model


def load(source, **settings):
    return tb.create_predictor(tb.Config(source, **settings))


@pytest.fixture(params=["small", "over the limit"])
def _any_size(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(weights, "_LARGEST_EMBEDDED", 0)
        monkeypatch.setattr("tensorbind.runtime.diagnose.source._LARGEST_READ_WHOLE", 0)


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("location", ["weights.bin", "./weights.bin", "data/weights.bin"])
@pytest.mark.parametrize("place", PLACES)
def test_overwriting_the_weights_reaches_only_a_new_load(tmp_path, place, location, as_bytes):
    path = save(tmp_path, 1, place, location)
    config = tb.Config(path.read_bytes(), external_data_dir=tmp_path) if as_bytes else tb.Config(path)
    before, old = model_version.stamps(config), tb.create_predictor(config)
    save(tmp_path, 2, place, location)
    assert (added(old), added(tb.create_predictor(config))) == (1, 2)
    assert model_version.stamps(config) != before


@pytest.mark.parametrize("place", PLACES)
def test_a_tensor_need_not_state_its_length(tmp_path, place):
    assert added(load(save(tmp_path, 3, place, with_length=False))) == 3


def test_mapping_is_the_option(tmp_path):
    mapped = load(save(tmp_path, 1), private_weights=False)
    save(tmp_path, 2)
    assert added(mapped) == 2


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("place", ["main graph", "subgraph"])
def test_weights_behind_a_hubs_links_are_private_and_leave_no_copy(tmp_path, monkeypatch, place):
    for folder in "snapshot", "temporary":
        (tmp_path / folder).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    save(tmp_path / "blobs", 1, place)
    for name in "model.onnx", "weights.bin":
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    old = load(tmp_path / "snapshot/model.onnx")
    save(tmp_path / "blobs", 2, place)
    assert added(old) == 1
    assert not list((tmp_path / "temporary").iterdir())


def test_no_room_for_the_copy_is_an_error_with_its_cure(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_LARGEST_EMBEDDED", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(tb.ModelError, match=r"TMPDIR.*private_weights=False"):
        load(save(tmp_path, 1))


def test_an_ort_file_may_be_overwritten(tmp_path):
    def write(value):
        options = ort().SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "new.ort"), 3
        text = "(float[n] x) => (float[m] y) { y = Add(x, w) }"
        ort().InferenceSession(model(text, w=np.full(SIZE, value, "f")), options, ["CPUExecutionProvider"])
        (tmp_path / "model.ort").write_bytes((tmp_path / "new.ort").read_bytes())
        return load(tmp_path / "model.ort")

    assert [added(predictor) for predictor in (write(1), write(2))] == [1, 2]


@pytest.mark.parametrize("private", [True, False])
def test_a_file_takes_its_own_weights_before_those_of_external_data_dir(tmp_path, private):
    path, other = save(tmp_path / "own", 1), save(tmp_path / "other", 2).parent
    assert added(load(path, external_data_dir=other, private_weights=private)) == 1
    (path.parent / "weights.bin").unlink()
    assert added(load(path, external_data_dir=other, private_weights=private)) == 2


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("private", [True, False])
def test_the_optimised_model_never_reads_the_originals_weights(tmp_path, private, place):
    data = save(tmp_path / "model", 3, place).read_bytes()
    settings = {"external_data_dir": tmp_path / "model", "private_weights": private}
    assert [added(load(data, optimized_cache=tmp_path / "cache", **settings)) for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("place", PLACES)
def test_the_cache_hits_follows_the_weights_and_may_be_overwritten(tmp_path, place, caplog):
    cache = tmp_path / "cache"
    for value in 1, 2:
        path = save(tmp_path, value, place)
        load(path, optimized_cache=cache)
        written = {file: model_version.stamp(file) for file in cache.glob("*/*")}
        warm = load(path, optimized_cache=cache)
        assert written == {file: model_version.stamp(file) for file in cache.glob("*/*")} != {}
        for file in written:
            file.write_bytes(bytes(file.stat().st_size))
        assert added(warm) == value
    # Older releases cannot load a subgraph's weights as they saved them.
    assert not caplog.records or (place == "subgraph" and release() < (1, 32))


def test_an_entry_that_does_not_load_is_reported_and_not_written_again(tmp_path, monkeypatch, caplog):
    path, original = save(tmp_path, 1), loading.open_model
    load(path, optimized_cache=tmp_path / "cache")
    [saved] = tmp_path.glob("cache/*/model.onnx")
    before = model_version.stamp(saved)
    monkeypatch.setattr(loading, "open_model", lambda m, *rest: original(m if m == path else b"no", *rest))
    assert added(load(path, optimized_cache=tmp_path / "cache")) == 1
    assert "does not load" in caplog.text
    assert model_version.stamp(saved) == before


@pytest.mark.parametrize("cached", [False, True])
def test_files_that_change_during_a_load_are_read_again(tmp_path, monkeypatch, cached):
    path, original, values = save(tmp_path, 1), loading.open_model, [2]

    def open_and_change(*given):
        loaded = original(*given)
        if values:
            save(tmp_path, values.pop())
        return loaded

    monkeypatch.setattr(loading, "open_model", open_and_change)
    assert added(load(path, optimized_cache=cached and tmp_path / "cache")) == 2
    values += range(3, 13)
    with pytest.raises(tb.ModelError, match="keeps changing"):
        load(path, optimized_cache=cached and tmp_path / "cache")


def test_a_session_is_loaded_again_only_from_the_same_files(tmp_path):
    session = Session(tb.Config(save(tmp_path, 1)))
    assert session.loaded_again() is not session
    dates = (tmp_path / "weights.bin").stat()
    save(tmp_path, 2)
    os.utime(tmp_path / "weights.bin", ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert session.loaded_again() is session


@pytest.mark.parametrize("place", PLACES)
def test_embedding_gives_a_valid_model_with_no_other_file(tmp_path, place):
    whole = weights.self_contained(save(tmp_path, 5, place), None)
    onnx.checker.check_model(whole)
    assert added(load(whole)) == 5


def test_listing_and_copying_weights_do_not_import_onnx(tmp_path):
    script = (
        "import sys, tensorbind as tb\n"
        "for path in sys.argv[1:]: tb.create_predictor(path)\n"
        "sys.exit('onnx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *(save(tmp_path / p, 1, p) for p in PLACES)], check=True)


def test_clones_and_a_pools_new_members_are_the_model_that_was_loaded(tmp_path):
    first = load(path := save(tmp_path, 1))
    with tb.PredictorPool(path, 1) as pool:
        save(tmp_path, 2)
        with pool.acquire() as member:
            member.close()
        assert added(pool) == added(first.clone(share_weights=False)) == 1
