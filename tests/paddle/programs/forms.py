"""Save operator forms that are easy to get wrong, and Paddle's results: `python forms.py FOLDER`.

Programs that are there already are only run. paddlepaddle 2.6.2 wrote the programs in
../fixtures/forms/pdmodel, and 3.3.1 wrote those in ../fixtures/forms/json and both sets of results.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import inference, static
from paddle.base.proto.framework_pb2 import ProgramDesc
from paddle.nn import functional

SHAPE = [1, 2, 8, 8]
FORMS = {
    "uneven_average": lambda x: [functional.adaptive_avg_pool2d(x, 3)],
    "uneven_maximum": lambda x: [functional.adaptive_max_pool2d(x, 3)],
    "uneven_volume": lambda x: [functional.adaptive_avg_pool3d(x.unsqueeze(0), [1, 3, 3])],
    "widening": lambda x: [functional.adaptive_avg_pool2d(x, [1, 40])],
    "channels_last": lambda x: [functional.avg_pool2d(x, 2, data_format="NHWC")],
    "softplus_beta": lambda x: [functional.softplus(x, beta=2)],
    "softplus_threshold": lambda x: [functional.softplus(x, threshold=1)],
    "mixed_gelu": lambda x: [functional.gelu(x, approximate=True), functional.gelu(x)],
    "approximate_gelu": lambda x: [functional.gelu(functional.gelu(x, True) - x, True)],
    "exact_gelu": lambda x: [functional.gelu(x)],
    "softplus": lambda x: [functional.softplus(x)],
    "halves": lambda x: [paddle.round(paddle.floor(x * 4) / 2)],
    "even_average": lambda x: [
        functional.adaptive_avg_pool2d(x, [2, 4]),
        functional.adaptive_avg_pool2d(x, 1),
        functional.avg_pool2d(x, 3, 2),
    ],
    "even_maximum": lambda x: [functional.adaptive_max_pool2d(x, [2, 4])],
}


def export(form, path):
    main = static.Program()
    with static.program_guard(main, static.Program()):
        x = static.data("x", SHAPE)
        static.save_inference_model(str(path.with_suffix("")), [x], form(x), static.Executor(), program=main)
    if path.suffix == ".pdmodel":  # Call stacks hold the paths of the exporting machine.
        program = ProgramDesc.FromString(path.read_bytes())
        for attribute in (each for operator in program.blocks[0].ops for each in operator.attrs):
            if attribute.name == "op_callstack":
                attribute.ClearField("strings")
        path.write_bytes(program.SerializeToString())


folder = Path(sys.argv[1])
results = {"x": np.random.default_rng(0).normal(scale=2, size=SHAPE).astype("f")}
paddle.enable_static()
for name, form in FORMS.items():
    if not (path := folder / f"{name}.{folder.name}").exists():
        export(form, path)
for name in FORMS:
    path = folder / f"{name}.{folder.name}"
    config = inference.Config(str(path), "")
    config.disable_glog_info()
    config.disable_mkldnn()
    predictor = inference.create_predictor(config)
    predictor.get_input_handle("x").copy_from_cpu(results["x"])
    predictor.run()
    for position, key in enumerate(predictor.get_output_names()):
        results[f"{name} {position}"] = predictor.get_output_handle(key).copy_to_cpu()
np.savez_compressed(folder / "results.npz", **results)
