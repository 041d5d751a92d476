"""Runs in a Python that has Paddle: `on_paddle.py SUFFIX COUNT` runs models 0, 1 and so on, on their samples.

N.in holds a model's samples and N.out gets its results. Each is an .npz file, whose "index" is JSON text with
an entry for each run: a list of [name, key of the array, LoD], or else the text of an error.
"""

import importlib
import json
import re
import sys
from pathlib import Path
from typing import Any

_LACKS_PACKAGE = 3


def main(suffix: str, count: str) -> int:
    try:
        np, inference = importlib.import_module("numpy"), importlib.import_module("paddle.inference")
    except ModuleNotFoundError:
        return _LACKS_PACKAGE
    for number in range(int(count)):
        runs: list[Any] = []
        arrays: dict[str, Any] = {}
        with np.load(f"{number}.in") as given:
            for sample in json.loads(str(given["index"])):
                try:
                    # A new predictor each time, since a run can change parameters and leave LoDs behind.
                    predictor = _load(inference, f"{number}{suffix}", f"{number}.pdiparams")
                    runs.append(_run(predictor, sample, given, arrays))
                except Exception as error:
                    # The call stacks of the export and of the run come before the message.
                    runs.append(" ".join(re.split(r"\n(?=\s*\w+Error: )", str(error))[-1].split())[-600:])
        with Path(f"{number}.out").open("wb") as file:
            np.savez(file, index=json.dumps(runs), **arrays)
    return 0


def _load(inference: Any, program: str, parameters: str) -> Any:
    """With each operator's own kernel, and none of Paddle's fusions."""
    config = inference.Config(program, parameters if Path(parameters).stat().st_size else "")
    config.disable_glog_info()
    config.disable_gpu()
    config.switch_ir_optim(False)
    if hasattr(config, "disable_mkldnn"):
        config.disable_mkldnn()
    return inference.create_predictor(config)


def _run(predictor: Any, sample: Any, given: Any, arrays: Any) -> Any:
    for name, key, lod in sample:
        handle = predictor.get_input_handle(name)
        handle.copy_from_cpu(given[key])
        handle.set_lod(lod)
    predictor.run()
    results = []
    for name in dict.fromkeys(predictor.get_output_names()):
        handle, key = predictor.get_output_handle(name), str(len(arrays))
        arrays[key] = handle.copy_to_cpu()
        results.append([name, key, handle.lod()])
    return results


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
