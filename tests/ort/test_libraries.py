import numpy as np
import pytest

from tests.ort import peers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    peers.lay_out_models(folder := tmp_path_factory.mktemp("models"))
    return peers.run_clients("-m", "tests.ort.programs.libraries", folder)


@pytest.mark.parametrize(
    ("library", "way", "logged"),
    [
        ("chromadb", "default", ["keeps padding"]),
        ("chromadb", "unpad", ["drops padding"]),
        ("fastembed", "default", ["keeps padding"]),
        ("fastembed", "unpad", ["drops padding"]),
        ("fastembed_reranker", "default", ["applied compute_only_what_is_read; drops padding"]),
        ("flashrank", "default", ["applied compute_only_what_is_read; drops padding"]),
        ("rapidocr", "default", ["applied"] * 3),
        ("rapidocr_onnxruntime", "default", ["fold_output_scales"] * 3),
        ("piper", "default", ["has no seed of its own"]),
        ("faster_whisper", "default", ["applied"]),
    ],
)
def test_a_library_gives_what_it_gives_on_onnxruntime(results, library, way, logged):
    expected, found = results[library]["expected"], results[library][way]
    assert len(found["log"]) == len(logged)
    assert all(part in line for part, line in zip(logged, found["log"], strict=True)), found["log"]
    assert expected.get("exact", True)
    assert found.get("exact") == expected.get("exact")
    scale = np.abs(expected["numbers"]).max()
    assert scale > 0
    np.testing.assert_allclose(found["numbers"], expected["numbers"], rtol=0, atol=1e-3 * scale)
