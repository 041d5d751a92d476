"""A library on onnxruntime and under `install()`, in turns. It takes FOLDER LIBRARY SIZE ROUNDS."""

import json
import sys
from pathlib import Path

import numpy as np

import tensorbind.ort
from scripts.benchmarks.measure import in_turns
from tests.ort.programs import libraries

folder, name, size, rounds = sys.argv[1:]
load = getattr(libraries, name)
sides = {"onnxruntime": load(Path(folder), int(size))}
expected = sides["onnxruntime"]()  # Before `install`, since a library may load at its first call.
tensorbind.ort.install(unpad=name == "chromadb" or "auto")
sides["tensorbind"] = load(Path(folder), int(size))
found = sides["tensorbind"]()
np.testing.assert_equal(found.get("exact"), expected.get("exact"))
np.testing.assert_allclose(found["numbers"], expected["numbers"], atol=1e-3)
print(json.dumps(in_turns(sides, rounds=int(rounds), pause=0.1)))
