"""Runs in the converter's own Python: `to_onnx.py MAJOR SUFFIX COUNT` writes 0.onnx, 1.onnx and so on.

It loads paddle2onnx's compiled module directly. The package around it would import Paddle, which version 1
does not need, and version 2 would run pip.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

_LACKS_PACKAGE = 3
_OPSET = 14


def main(major: str, suffix: str, count: str) -> int:
    try:
        if version("paddle2onnx").split(".")[0] != major:
            return _LACKS_PACKAGE
        if major == "2":
            importlib.import_module("paddle")  # Loads the library that the module links to.
    except (PackageNotFoundError, ModuleNotFoundError):
        return _LACKS_PACKAGE
    package = importlib.util.find_spec("paddle2onnx")
    folders = package and package.submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec("paddle2onnx_cpp2py_export", folders or [])
    if spec is None:
        return _LACKS_PACKAGE
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError:  # It was built for another Paddle.
        return _LACKS_PACKAGE
    for number in range(int(count)):
        program, parameters = f"{number}{suffix}", f"{number}.pdiparams"
        parameters = parameters if Path(parameters).stat().st_size else ""
        # The switches: raise the opset if needed, not verbose, no checker, experimental operators, optimise.
        model = module.export(
            program, parameters, _OPSET, True, False, False, True, True, {}, "onnxruntime", "", "", False
        )
        Path(f"{number}.onnx").write_bytes(model)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
