import onnxruntime
import pytest

import tensorbind.ort


@pytest.fixture(autouse=True)
def _empty_cache(request, tmp_path, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("TENSORBIND_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def install(monkeypatch):
    """`tensorbind.ort.install`, undone after the test."""
    theirs, before = onnxruntime.InferenceSession, dict(vars(onnxruntime.InferenceSession))
    monkeypatch.setattr(tensorbind.ort.InferenceSession, "_tensorbind_unpad", None)
    yield tensorbind.ort.install
    for name, member in list(vars(theirs).items()):
        if name not in before:
            delattr(theirs, name)
        elif member is not before[name]:
            setattr(theirs, name, before[name])
