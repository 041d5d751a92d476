"""OpenVINO's PrePostProcessor alone. Its arguments and replies are those of `openvino_side.py`.

The inputs' file also holds `mean` and `std`, in levels of a pixel.
"""

import sys

import numpy as np
from openvino import Core, Layout, Type
from openvino.preprocess import PrePostProcessor

path, threads, inputs, output = sys.argv[1:]
core, given = Core(), dict(np.load(inputs))
steps = PrePostProcessor(core.read_model(path))
steps.input().tensor().set_element_type(Type.u8).set_layout(Layout("NHWC"))
steps.input().model().set_layout(Layout("NCHW"))
steps.input().preprocess().convert_element_type(Type.f32).mean(given["mean"]).scale(given["std"])
options = {
    "INFERENCE_NUM_THREADS": int(threads),
    "INFERENCE_PRECISION_HINT": "f32",
    "PERFORMANCE_HINT": "LATENCY",
}
request = core.compile_model(steps.build(), "CPU", options).create_infer_request()
np.save(output, request.infer([given["x"]])[0])
print("ready", flush=True)
for line in sys.stdin:
    for _ in range(int(line)):
        request.infer([given["x"]], share_inputs=True, share_outputs=True)
    print("done", flush=True)
