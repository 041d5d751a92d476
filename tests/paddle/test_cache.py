import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tensorbind import paddle as inference
from tensorbind.errors import MissingDependencyError
from tensorbind.paddle.conversion import converter
from tests.paddle.files import FIXTURES, JSON_MODELS, PDMODELS, assert_is_the_dense_model, config_of

COMMAND = [sys.executable, "-m", "tensorbind", "convert"]


@pytest.fixture
def no_converter(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBIND_PADDLE2ONNX1_PYTHON", str(tmp_path / "no-python"))


def test_the_cache_goes_by_content(empty_cache, exported):
    first = inference.convert(PDMODELS, "dense")
    second = inference.convert(exported)
    assert (first.cached, second.cached, second.model) == (False, True, first.model)

    weights = exported / "inference.pdiparams"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert inference.convert(exported).model != first.model


@pytest.mark.parametrize("release", ["cache", "cache_version_1"])
def test_what_an_earlier_release_cached_is_made_again_with_no_converter(empty_cache, no_converter, release):
    shutil.copytree(FIXTURES / release, empty_cache / "paddle")
    assert not inference.convert(PDMODELS, "dense").cached
    assert_is_the_dense_model(config_of("dense"))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.onnx", lambda path: path.write_bytes(path.read_bytes().replace(b"Tanh", b"Relu"))),
        ("*.onnx", lambda path: path.unlink()),
        ("*.json", lambda path: path.write_text("[]")),
    ],
    ids=["altered model", "deleted model", "garbled record"],
)
def test_a_damaged_entry_is_rebuilt(empty_cache, pattern, damage):
    damage(next(inference.convert(PDMODELS, "dense").model.parent.glob(pattern)))
    assert_is_the_dense_model(config_of("dense"))
    assert inference.convert(PDMODELS, "dense").cached


def test_a_cache_that_cannot_be_written_warns_and_still_runs(empty_cache):
    # Permissions do not stop root, and a file in the folder's place stops everyone.
    empty_cache.touch()
    with pytest.warns(RuntimeWarning, match="Cannot write to the cache .* Set TENSORBIND_CACHE"):
        assert_is_the_dense_model(config_of("dense"))
    with pytest.raises(ValueError, match=r"Cannot write to the cache .* or give an output"):
        inference.convert(PDMODELS, "dense")


def test_set_optim_cache_dir_moves_the_cache(empty_cache, no_converter, tmp_path):
    config = config_of("dense")
    config.set_optim_cache_dir(tmp_path / "elsewhere")
    assert_is_the_dense_model(config)
    assert any((tmp_path / "elsewhere").glob("*.onnx"))
    assert not empty_cache.exists()


def test_processes_that_convert_at_once_all_succeed(empty_cache):
    command = [*COMMAND, PDMODELS / "dense.pdmodel", "--json"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = map(json.loads, [process.communicate()[0] for process in processes])
    assert (first["model"], first["inputs"]) == (second["model"], ["x"])
    assert sorted(path.suffix for path in (empty_cache / "paddle").iterdir()) == [".json", ".onnx"]
    assert_is_the_dense_model(config_of("dense"))


def test_the_command_writes_a_file(cache, tmp_path):
    done = subprocess.run(
        [*COMMAND, PDMODELS, "pooled", "-o", tmp_path / "out.onnx"], capture_output=True, text=True
    )
    assert "Forms outside the table: none" in done.stdout
    assert inference.create_predictor(inference.Config(tmp_path / "out.onnx")).get_input_names() == ["x"]


def test_a_missing_json_converter_gives_the_commands_and_installs_nothing(empty_cache, monkeypatch):
    monkeypatch.delenv("TENSORBIND_PADDLE2ONNX2_PYTHON", raising=False)
    with pytest.raises(MissingDependencyError) as caught:
        inference.convert(JSON_MODELS, "unconvertible")
    create, install = (shlex.split(line) for line in str(caught.value).splitlines()[1:3])
    folder = empty_cache / "paddle2onnx-2"
    assert create == [sys.executable, "-m", "venv", str(folder)]
    assert install[:5] == [str(folder / "bin" / "python"), "-m", "pip", "install", "paddle2onnx==2.1.0"]
    assert not empty_cache.exists()


def test_a_python_with_no_converter_wheels_is_told_to_use_an_older_one(empty_cache, monkeypatch):
    monkeypatch.setattr(converter, "_NEWEST_PYTHON", (3, 10))
    message = str(converter.CONVERTERS[".pdmodel"].missing("the model"))
    assert f"python3.12 -m venv {empty_cache / 'paddle2onnx-1'}" in message


def test_a_wrong_choice_of_python_is_named(empty_cache, no_converter):
    with pytest.raises(MissingDependencyError, match=r"unset TENSORBIND_PADDLE2ONNX1_PYTHON, as .*no-python"):
        inference.convert(PDMODELS, "unconvertible")


def from_buffers():
    program, parameters = ((PDMODELS / f"dense.{end}").read_bytes() for end in ("pdmodel", "pdiparams"))
    config = inference.Config()
    config.set_model_buffer(program, len(program), parameters, len(parameters))
    return config


def test_a_model_from_memory_never_reaches_the_disk(empty_cache):
    assert_is_the_dense_model(from_buffers())
    assert not empty_cache.exists()


def test_a_model_from_memory_is_kept_privately_where_that_is_asked(tmp_path):
    config = from_buffers()
    config.set_optim_cache_dir(tmp_path / "asked")
    assert_is_the_dense_model(config)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "asked").iterdir()} == {0o600}


def test_a_model_from_memory_uses_an_entry_that_is_there(empty_cache, no_converter):
    entry = inference.convert(PDMODELS, "dense").model
    assert from_buffers().to_tensorbind_config().model == entry


def test_the_output_is_no_other_name_of_the_models_files(exported, tmp_path):
    (tmp_path / "out.onnx").hardlink_to(exported / "inference.pdiparams")
    with pytest.raises(ValueError, match="one of the model's files"):
        inference.convert(exported, output=tmp_path / "out.onnx")
