"""A form that is not in the table loads only once it has been compared with Paddle."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

from tensorbind import paddle as inference
from tensorbind.errors import MissingDependencyError
from tensorbind.paddle.conversion import workers
from tensorbind.paddle.errors import MismatchError
from tensorbind.paddle.lowering.program import LOWERINGS
from tensorbind.paddle.program.schema import ProgramMessage
from tests.paddle import peers
from tests.paddle.files import FIXTURES, JSON_MODELS, PDMODELS, run
from tests.paddle.handmade import chain, op, write

pytestmark = pytest.mark.usefixtures("empty_cache")

X = np.linspace(-1, 1, 8, dtype="f").reshape(2, 4)
HARMLESS = ("relu", {"flavour": 3})
# Paddle 3 clips at 6, whatever the program says. The last step hides the difference.
WRONG = [("scale", {"scale": 10.0}), ("relu6", {"threshold": 3.0}), ("sign", {})]


@pytest.fixture(scope="module")
def paddle():
    """Made before the cache folder is moved, so that it is kept between sessions."""
    return str(peers.paddle())


@pytest.fixture(scope="module")
def paddle_2():
    return str(peers.paddle_2())


def load(path):
    return inference.create_predictor(inference.Config(path))


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "tensorbind", *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("step", "form"),
    [
        (HARMLESS, "relu with the attribute flavour=3"),
        (WRONG[1], "relu6 with threshold=3.0"),
        (("relu", {"fuse_relu": True}), "relu with the attribute fuse_relu=True"),
        (("softmax", {"data_format": "NHWC"}), "softmax with the attribute data_format='NHWC'"),
    ],
)
def test_without_paddle_an_unverified_attribute_is_refused_by_name(empty_cache, tmp_path, step, form):
    path = chain(tmp_path, step)
    with pytest.raises(RuntimeError, match=form) as caught:
        load(path)
    assert f"tensorbind convert {path} --check --python PYTHON" in str(caught.value)
    assert not empty_cache.exists()


def test_an_unverified_input_or_type_is_refused_by_name(tmp_path):
    variables = {"x": ("int32", [-1]), "extra": [-1], "y": ("int32", [-1])}
    path = write(tmp_path, variables, "x extra", "y", op("relu", {"X": "x", "Bias": "extra"}, {"Out": "y"}))
    with pytest.raises(RuntimeError, match="relu with the input Bias\n  relu with X=a tensor of int32"):
        load(path)


def test_an_unverified_attribute_of_a_json_program_is_refused_by_name(tmp_path):
    program = json.loads((JSON_MODELS / "rectifier.json").read_text())
    (relu,) = (each for each in program["program"]["regions"][0]["blocks"][0]["ops"] if each["#"] == "1.relu")
    relu["A"].append({"N": "flavour", "AT": {"#": "0.a_i32", "D": 3}})
    (tmp_path / "model.json").write_text(json.dumps(program))
    with pytest.raises(RuntimeError, match="relu with the attribute flavour=3"):
        load(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("step", "form"),
    [
        (("dropout", {"is_test": False}), "dropout with is_test=False"),
        (("pool2d", {"ksize": [2, 2], "adaptive": True}), "pool2d with adaptive=True and a maximum"),
        (("hard_swish", {"offset": 2.0}), "hard_swish with another threshold"),
        (("split", {"num": 1, "axis": -1}), "split with a negative axis"),
    ],
)
def test_a_form_that_cannot_match_paddle_is_refused_by_name(tmp_path, step, form):
    with pytest.raises(RuntimeError, match=f"cannot convert its operator {form}"):
        load(chain(tmp_path, step, shape=[1, 2, 4, 4]))


def test_a_check_says_where_it_finds_no_paddle():
    with pytest.raises(MissingDependencyError, match="Give --python PYTHON"):
        inference.convert(PDMODELS, "dense", check=True)
    for python in (sys.executable, "no-such-python"):
        with pytest.raises(MissingDependencyError, match=f"{python} is not a Python that has Paddle"):
            inference.convert(PDMODELS, "dense", python=python)


def test_the_command_exits_with_2_where_it_cannot_check():
    assert command("convert", PDMODELS, "dense", "--check")[0] == 2


@pytest.mark.slow
def test_the_command_in_the_error_makes_the_model_load(paddle, tmp_path):
    (folder := tmp_path / "it's a $model").mkdir()
    path = chain(folder, HARMLESS)
    with pytest.raises(RuntimeError) as caught:
        load(path)
    status, printed = command(*shlex.split(str(caught.value).splitlines()[-2])[1:-1], paddle)
    assert (status, "Checked" in printed) == (0, True), printed
    assert inference.convert(path).checked
    elsewhere = inference.Config(path)
    elsewhere.set_optim_cache_dir(tmp_path / "own cache")
    for predictor in (load(path), inference.create_predictor(elsewhere)):
        np.testing.assert_array_equal(run(predictor, X), np.maximum(X, 0))


@pytest.mark.slow
def test_a_load_finds_a_fault_that_the_outputs_hide_and_remembers_it(paddle, tmp_path, monkeypatch):
    path = chain(tmp_path, *WRONG)
    monkeypatch.setenv("TENSORBIND_PADDLE_PYTHON", paddle)
    with pytest.raises(MismatchError, match=r"first part at the operator relu6 with threshold=3\.0"):
        load(path)
    monkeypatch.delenv("TENSORBIND_PADDLE_PYTHON")
    with pytest.raises(MismatchError, match="An earlier check found this"):
        load(path)


@pytest.mark.slow
def test_the_command_exits_with_1_and_names_the_operator_on_the_users_inputs(paddle, tmp_path):
    np.save(tmp_path / "x.npy", X)
    options = [
        "--python",
        paddle,
        "--input",
        f"x={tmp_path / 'x.npy'}",
        "--json",
        "-o",
        tmp_path / "out.onnx",
    ]
    status, printed = command("convert", chain(tmp_path, *WRONG), "--check", *options)
    assert (status, json.loads(printed)["operator"]) == (1, "relu6")
    assert "x [2, 4]" in printed
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.slow
def test_the_first_operator_that_differs_is_found_in_a_json_program(paddle, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "hardswish", lambda g, op: g("Relu", op.x))
    with pytest.raises(MismatchError, match="first part at the operator hardswish"):
        inference.convert(JSON_MODELS, "image", python=paddle)


@pytest.mark.slow
def test_an_operator_with_no_lowering_goes_through_paddle2onnx_and_the_check(paddle, tmp_path, monkeypatch):
    variables = {name: [-1, 4] for name in "xh"} | {"y": [-1, 2]}
    adding = op("partial_sum", {"X": "x h"}, {"Out": "y"}, start_index=1, length=2)
    path = write(tmp_path, variables, "x", "y", op("relu", {"X": "x"}, {"Out": "h"}), adding)
    with pytest.raises(RuntimeError, match="not been compared with Paddle:\n  partial_sum"):
        load(path)
    monkeypatch.setenv("TENSORBIND_PADDLE_PYTHON", paddle)
    np.testing.assert_allclose(run(load(path), X), (X + np.maximum(X, 0))[:, 1:3])


@pytest.mark.slow
def test_a_model_that_reads_a_lod_is_checked_on_generated_sequences(paddle_2):
    assert inference.convert(FIXTURES / "sequences", "tagger", python=paddle_2).checked


@pytest.mark.slow
def test_a_model_from_memory_is_checked_off_the_disk(paddle, empty_cache, tmp_path, monkeypatch):
    start, in_memory = workers._run, []

    def watched(arguments, folder, descriptors):
        done = start(arguments, folder, descriptors)
        in_memory.extend("memfd:" in str(path.resolve()) for path in folder.rglob("*"))
        return done

    monkeypatch.setattr(workers, "_run", watched)
    monkeypatch.setenv("TENSORBIND_PADDLE_PYTHON", paddle)
    config, program = inference.Config(), chain(tmp_path, HARMLESS).read_bytes()
    config.set_model_buffer(program, len(program), b"", 0)
    np.testing.assert_array_equal(run(inference.create_predictor(config), X), np.maximum(X, 0))
    assert (set(in_memory), empty_cache.exists()) == ({True}, False)


@pytest.fixture(scope="module")
def json_converter():
    return peers.json_converter()


@pytest.mark.slow
def test_the_converter_of_json_programs_serves_as_paddle_too(json_converter, empty_cache, tmp_path):
    empty_cache.mkdir()
    (empty_cache / "paddle2onnx-2").symlink_to(json_converter.parents[1])
    program = (JSON_MODELS / "pair.json").read_text()
    (tmp_path / "model.json").write_text(
        program.replace('"1.add"', '"1.atan2"').replace('"1.atan2"', '"1.add"', 1)
    )
    conversion = inference.convert(tmp_path / "model.json", JSON_MODELS / "pair.pdiparams")
    assert (conversion.unverified, conversion.checked) == (["atan2"], True)
    with pytest.raises(RuntimeError, match="cannot convert its operator lgamma"):
        inference.convert(JSON_MODELS, "unconvertible")


@pytest.mark.slow
def test_sizes_that_paddle2onnx_builds_in_stay_fixed(paddle, tmp_path):
    path = chain(
        tmp_path,
        ("temporal_shift", {"seg_num": 1, "shift_ratio": 0.25, "data_format": "NCHW"}),
        shape=[-1, 8, 3, 3],
    )
    assert inference.convert(path, python=paddle).fixed_sizes == {"x": [-1, 8, 3, 3]}


@pytest.mark.slow
def test_a_form_in_a_branch_that_no_sample_takes_is_checked_alone(paddle, tmp_path):
    program = ProgramMessage.FromString((PDMODELS / "branching.pdmodel").read_bytes())
    (step,) = (each for each in program.blocks[1].operators if each.type == "scale")
    step.type = "relu6"
    step.ClearField("attributes")
    step.attributes.add(name="threshold", kind=1, real=0.25)
    del step.inputs[: next(at for at, slot in enumerate(step.inputs) if slot.name == "X")]
    (tmp_path / "model.pdmodel").write_bytes(program.SerializeToString())
    with pytest.raises(MismatchError, match="operator relu6"):
        inference.convert(
            tmp_path / "model.pdmodel", PDMODELS / "branching.pdiparams", python=paddle, inputs={"x": X}
        )
