"""One side of a benchmark: `python timed.py paddle|openvino PROGRAM THREADS INPUTS.npz [OUTPUT.npy]`.

It prints a line when it has its first result, and runs again for each line that it reads. An array called
"lod" is the LoD of the inputs.
"""

import ctypes
import re
import sys
from pathlib import Path

import numpy as np


def paddle(program, threads):
    from paddle import inference

    config = inference.Config(str(program), str(program.with_suffix(".pdiparams")))
    config.enable_mkldnn()
    config.set_mkldnn_cache_capacity(10)
    config.set_cpu_math_library_num_threads(threads)
    config.enable_memory_optim()
    if "2.6" in inference.get_version():  # It needs AVX-512, whatever the model.
        config.delete_pass("self_attention_fuse_pass")
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    sources = {name: predictor.get_input_handle(name) for name in predictor.get_input_names()}
    result = predictor.get_output_handle(predictor.get_output_names()[0])

    def infer(shrink=False):
        for name, source in sources.items():
            source.copy_from_cpu(data[name])
            if lod:
                source.set_lod(lod)
        predictor.run()
        values = result.copy_to_cpu()
        if shrink:
            predictor.try_shrink_memory()
        return values

    return infer


def openvino(program, threads):
    from openvino import Core

    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = Core().compile_model(str(program), "CPU", options).create_infer_request()
    return lambda shrink=False: request.infer(data)[0]


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


data = dict(np.load(sys.argv[4]))
lod = data.pop("lod").tolist() if "lod" in data else None
infer = {"paddle": paddle, "openvino": openvino}[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
# Give back what the load has freed, and forget its peak.
ctypes.CDLL(None).malloc_trim(0)
Path("/proc/self/clear_refs").write_text("5")
loaded = mebibytes("VmRSS")
first = infer()
for path in sys.argv[5:]:
    np.save(path, first)
print("ready", flush=True)
for line in sys.stdin:
    infer(shrink=line == "shrink\n")
    print("done", mebibytes("VmHWM") - loaded if line == "memory\n" else "", flush=True)
