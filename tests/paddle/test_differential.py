"""The same programs on Paddle and on tensorbind.

The default tests compare with what Paddle gave when the fixtures were made. The slow ones ask Paddle again.
"""

import json
import sys

import numpy as np
import pytest

from tensorbind import paddle as inference
from tests.paddle import peers
from tests.paddle.files import FIXTURES, JSON_MODELS, PDMODELS, PROGRAMS, assert_same_results

PADDLES = json.loads((FIXTURES / "edges.json").read_text())
RECTIFIED = PADDLES["copy_without_reshape"]["gives"]

# Where tensorbind differs on purpose, with what it raises or gives. docs/paddle-compatibility.md tells users.
STRICTER = {
    "scalar_array": "ValueError",
    "extra_dimension": "ValueError",
    "reshape_minus_two": "ValueError",
    "reshape_smaller_then_read": "RuntimeError",
    "lod_decreasing": "ValueError",
    "lod_past_the_rows": "ValueError",
}
ANOTHER_ERROR = {
    "empty_list": "ValueError",
    "numpy_scalar": "ValueError",
    "integers_for_floats": "TypeError",
    "run_with_an_unset_input": "RuntimeError",
    "lod_negative": "ValueError",
    "lod_flat": "ValueError",
}
ANOTHER_VALUE = {
    "number_list": RECTIFIED,
    "copy_a_paddle_tensor": RECTIFIED,
    "doubles_for_floats": PADDLES["floats_for_floats"]["gives"],
    "reshape_to_rank_ten": [1] * 10,
    "run_a_list_of_arrays": RECTIFIED,
    "share_an_array": None,
    "bytes_of_float16": 2,
    "narrow_integers": ["INT64"] * 3,
    "listed_results_after_another_run": "kept",
    "copy_after_sharing": "kept",
    "freeing_memory_keeps_the_handles": ["int", PADDLES["read_an_input"]["gives"], RECTIFIED],
    "config_used_twice": [["x"], ["x"]],
}
DIFFERENCES = {
    **{row: {"raises": [kind]} for row, kind in (STRICTER | ANOTHER_ERROR).items()},
    **{row: {"gives": value} for row, value in ANOTHER_VALUE.items()},
}


@pytest.fixture(scope="module", params=["stand-in", pytest.param("patched", marks=pytest.mark.slow)])
def edges(request, shared_cache):
    python = peers.paddle() if request.param == "patched" else sys.executable
    arguments = ["-m", "tensorbind.paddle", PROGRAMS / "edges.py", PDMODELS]
    return json.loads(peers.run(python, *arguments, TENSORBIND_CACHE=str(shared_cache)))


def agrees(found, wanted):
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(agrees, found, wanted))
    # The program rounds to four places, so the last may fall either way.
    return found == (pytest.approx(wanted, abs=1.01e-4) if isinstance(wanted, float) else wanted)


@pytest.mark.parametrize("row", PADDLES)
def test_each_edge_is_as_in_paddle_or_a_known_difference(edges, row):
    wanted, found = DIFFERENCES.get(row, PADDLES[row]), edges[row]
    if "raises" in wanted:
        assert wanted["raises"][0] in found.get("raises", ()), found
    elif row.endswith("_names"):
        assert set(wanted["gives"]) - set(found["gives"]) == set()
    else:
        assert agrees(found.get("gives", found), wanted["gives"]), found


@pytest.mark.parametrize("folder", [PDMODELS, JSON_MODELS], ids=["pdmodel", "json"])
def test_programs_give_paddles_names_and_results(launch, tmp_path, folder):
    launch(PROGRAMS / "models.py", folder, tmp_path / "ours.npz")
    assert_same_results(tmp_path / "ours.npz", folder / "results.npz")


@pytest.mark.parametrize("kind", ["pdmodel", "json"])
@pytest.mark.parametrize("form", sorted(path.stem for path in (FIXTURES / "forms" / "json").glob("*.json")))
def test_delicate_forms_give_paddles_results(cache, kind, form):
    folder = FIXTURES / "forms" / kind
    with np.load(folder / "results.npz") as paddles:
        expected = [values for name, values in paddles.items() if name.startswith(f"{form} ")]
        found = inference.create_predictor(inference.Config(folder, form)).run([paddles["x"]])
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.copy_to_cpu(), theirs, rtol=0, atol=1e-5, strict=True)


@pytest.mark.slow
def test_paddle_still_gives_the_recorded_edges():
    live = json.loads(peers.run(peers.paddle(), PROGRAMS / "edges.py", PDMODELS))
    assert [row for row in PADDLES if not agrees(list(live[row].values()), list(PADDLES[row].values()))] == []


@pytest.mark.slow
@pytest.mark.parametrize("folder", [PDMODELS, JSON_MODELS], ids=["pdmodel", "json"])
def test_paddle_still_gives_the_recorded_results(folder, tmp_path):
    peers.run(peers.paddle(), PROGRAMS / "models.py", folder, tmp_path / "live.npz")
    assert_same_results(tmp_path / "live.npz", folder / "results.npz")
