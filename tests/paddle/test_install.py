import subprocess
import sys
import textwrap

import pytest

from tensorbind.paddle import __main__ as launcher
from tests.paddle import peers


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def test_the_stand_in_serves_every_style_of_import_and_explains_the_rest(tmp_path):
    (tmp_path / "paddle").mkdir()  # A folder of that name is not Paddle.
    program = """
        import importlib.util, sys
        import tensorbind.paddle as ours
        ours.install()
        ours.install()
        assert importlib.util.find_spec("paddle") and "paddle" not in sys.modules

        import paddle
        assert paddle.inference.Config is ours.Config
        from paddle import inference
        from paddle.inference import *
        from paddle.fluid.core import AnalysisConfig, create_paddle_predictor
        assert inference.Predictor is Predictor is ours.Predictor and AnalysisConfig is Config
        assert paddle.is_compiled_with_cuda() == (paddle.device.cuda.device_count() > 0)
        assert not hasattr(paddle, "randn")

        class Samples(paddle.io.Dataset):
            pass

        for attempt in (lambda: paddle.randn, Samples, lambda: paddle.utils.try_import("no_such_thing")):
            try:
                attempt()
            except Exception as error:
                print(error)
    """
    lines = peers.run(sys.executable, write(tmp_path / "program.py", program)).splitlines()
    assert lines[0].startswith(
        "paddle.randn is not in tensorbind's stand-in for Paddle. Install paddlepaddle"
    )
    assert lines[1].startswith("paddle.io.Dataset needs Paddle itself.")
    assert lines[2].startswith("Cannot import no_such_thing.")


def test_the_stand_in_has_what_scripts_call_before_inference(tmp_path, launch):
    program = """
        import paddle
        paddle.disable_signal_handler()
        paddle.set_device("cpu")
        paddle.device.set_device(paddle.CPUPlace())
        for dtype in (paddle.float32, paddle.int64):
            print(paddle.to_tensor([1], dtype=dtype, place=paddle.CPUPlace()).numpy().dtype)
        try:
            paddle.set_device("xpu")
        except ValueError as error:
            print(paddle.get_device(), error)
    """
    printed = launch(write(tmp_path / "program.py", program))
    assert printed.startswith("float32\nint64\ncpu There is no device 'xpu' here. Choose from cpu")


def test_a_script_runs_as_python_would_run_it_and_its_children_follow(tmp_path, launch):
    write(tmp_path / "site" / "sitecustomize.py", "import builtins; builtins.CUSTOMISED = True")
    write(tmp_path / "my app" / "beside.py", "NAME = 'beside'")
    program = """
        import multiprocessing, sys
        from paddle.inference import Config
        import beside

        def ask():
            return Config.__module__.split(".")[0], CUSTOMISED

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(sys.argv[1:], beside.NAME, pool.apply_async(ask).get(120))
    """
    script = write(tmp_path / "my app" / "main.py", program)
    printed = launch(script, "--help", "a b", PYTHONPATH=str(tmp_path / "site"))
    assert printed == "['--help', 'a b'] beside ('tensorbind', True)\n"


def test_a_module_runs_and_its_exit_status_passes_through(tmp_path):
    write(tmp_path / "tool.py", "import sys, paddle.inference; sys.exit(int(sys.argv[1]))")
    command = [sys.executable, "-m", "tensorbind.paddle", "-m", "tool", "7"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage:"),
        (["-m"], "usage:"),
        (["absent.py"], "Cannot open the script 'absent.py'"),
        (["-m", "absent"], "no module named 'absent'"),
    ],
)
def test_a_wrong_command_line_is_explained(capsys, arguments, message):
    assert launcher.main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("before", ["pass", "import paddle.inference"])
def test_a_real_paddle_keeps_all_but_its_inference(before):
    program = f"""
        {before}
        import tensorbind.paddle as ours
        ours.install()
        import paddle
        from paddle.inference import Config
        print(Config is paddle.inference.Config is ours.Config, float(paddle.ones([3]).sum()))
    """
    assert peers.run(peers.paddle(), "-c", textwrap.dedent(program)) == "True 3.0\n"
