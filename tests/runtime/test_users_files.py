"""Caches are private, and a file that is replaced keeps its mode and links."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorbind as tb
from tensorbind.cache import replacing
from tests.support.external import save


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write(path, data):
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def test_a_replaced_file_keeps_its_mode_and_a_new_one_has_the_usual(tmp_path):
    write(path := tmp_path / "out", b"old")
    assert mode(path) == 0o644
    path.chmod(0o640)
    os.utime(path, (0, 0))
    with path.open("rb") as reader:
        write(path, b"new")
        assert reader.read() == b"old"
    assert (mode(path), path.read_bytes()) == (0o640, b"new")
    assert path.stat().st_mtime > 0


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_still_lead_to_one_file(tmp_path, link):
    (tmp_path / "real").write_bytes(b"a longer text")
    link(tmp_path / "real", tmp_path / "link")
    write(tmp_path / "link", b"new")
    assert (tmp_path / "real").read_bytes() == b"new"
    assert (tmp_path / "link").samefile(tmp_path / "real")
    assert len(list(tmp_path.iterdir())) == 2


def test_a_pipe_is_written_to_and_stays(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as threads:
        written = threads.submit(write, pipe, b"new")
        assert pipe.read_bytes() == b"new"
    written.result()
    assert pipe.is_fifo()


def test_the_cache_is_private_and_an_old_one_becomes_so(tmp_path, monkeypatch):
    monkeypatch.delenv("TENSORBIND_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    config = tb.Config(save(tmp_path, 1), optimized_cache=True)
    for _ in range(2):
        tb.create_predictor(config)
        paths = list((tmp_path / "caches").rglob("*"))
        assert {(path.is_dir(), mode(path)) for path in paths} == {(True, 0o700), (False, 0o600)}
        for path in paths:
            path.chmod(0o755 if path.is_dir() else 0o644)


def test_a_cache_among_the_users_files_leaves_those_alone(tmp_path):
    path = save(tmp_path / "model", 1)
    for _ in range(2):
        tb.create_predictor(tb.Config(path, optimized_cache=path.parent))
    [entry] = (file for file in path.parent.iterdir() if file.is_dir())
    assert (mode(path.parent), mode(path), mode(entry)) == (0o755, 0o644, 0o700)
