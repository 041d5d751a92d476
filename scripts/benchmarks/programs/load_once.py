"""Load a model and print the cost as JSON: `python load_once.py MODEL default|plain TINY_MODEL`.

It imports nothing else of ours, so that any import of `onnx` is tensorbind's own.
"""

import json
import sys
import time
from pathlib import Path

import tensorbind as tb


def status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


model, way, tiny = sys.argv[1:]
tb.create_predictor(tb.Config(tiny, passes=False)).close()  # Pays for the imports that every load needs.
Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
before, start = status_mib("VmRSS"), time.perf_counter()
with tb.create_predictor(tb.Config(model) if way == "default" else tb.Config(model, passes=False)):
    seconds, peak = time.perf_counter() - start, status_mib("VmHWM") - before
print(json.dumps({"seconds": seconds, "peak": peak, "imported_onnx": "onnx" in sys.modules}))
