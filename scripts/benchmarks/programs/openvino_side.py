"""OpenVINO's side of a benchmark: `python openvino_side.py MODEL THREADS INPUTS.npz OUTPUT.npy`.

It prints a line when it has saved its first output. Each line that it reads is a number of runs to make.
"""

import sys

import numpy as np
from openvino import Core

model, threads, inputs, output = sys.argv[1:]
options = {
    "INFERENCE_NUM_THREADS": int(threads),
    "INFERENCE_PRECISION_HINT": "f32",
    "PERFORMANCE_HINT": "LATENCY",
}
request = Core().compile_model(model, "CPU", options).create_infer_request()
feed = dict(np.load(inputs))
np.save(output, request.infer(feed)[0])
print("ready", flush=True)
for line in sys.stdin:
    for _ in range(int(line)):
        request.infer(feed, share_inputs=True, share_outputs=True)
    print("done", flush=True)
