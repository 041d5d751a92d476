import json
import os

import numpy as np
import pytest

from tensorbind import paddle as inference
from tensorbind.errors import TensorbindError
from tensorbind.paddle import Config
from tensorbind.paddle.conversion.files import locate, read
from tensorbind.paddle.program.parameters import parameter_file, read_parameters
from tensorbind.paddle.program.parsing import parse
from tensorbind.paddle.program.schema import ProgramMessage
from tests.paddle.files import JSON_MODELS, PDMODELS, assert_is_the_dense_model, config_of, run
from tests.paddle.handmade import chain, op, write

pytestmark = pytest.mark.usefixtures("cache")


def refusal(config, match):
    with pytest.raises(RuntimeError, match=match) as caught:
        inference.create_predictor(config)
    assert isinstance(caught.value, TensorbindError)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda folder: (str(folder / "inference.pdmodel"), str(folder / "inference.pdiparams")),
        lambda folder: (folder / "inference.pdmodel", folder / "inference.pdiparams"),
        lambda folder: (folder / "inference.json", folder / "inference.pdiparams"),
        lambda folder: (folder / "inference.pdmodel",),
        lambda folder: (folder / "inference",),
        lambda folder: (str(folder),),
        lambda folder: (f"{folder}/", "inference"),
    ],
    ids=["two files", "paths", "the other format", "one file", "prefix", "folder", "folder and prefix"],
)
def test_every_way_to_name_the_files_loads_the_model(exported, arguments):
    assert_is_the_dense_model(Config(*arguments(exported)))


def test_the_files_can_be_set_one_by_one(exported):
    config = Config()
    config.set_prog_file(exported / "inference.pdmodel")
    config.set_params_file(exported / "inference.pdiparams")
    assert_is_the_dense_model(config)


def test_files_without_extensions_load(exported):
    files = [(exported / f"inference.{old}").rename(exported / old[2:]) for old in ("pdmodel", "pdiparams")]
    assert_is_the_dense_model(Config(*files))


def test_the_folders_of_paddle_1_load(exported):
    (exported / "inference.pdmodel").rename(exported / "__model__")
    combined = (exported / "inference.pdiparams").rename(exported / "__params__")
    assert_is_the_dense_model(Config(exported))

    data = combined.read_bytes()
    combined.unlink()
    second = data.rindex(bytes(16), 0, len(data) - 48)
    (exported / "linear_0.b_0").write_bytes(data[:second])
    (exported / "linear_0.w_0").write_bytes(data[second:])
    assert_is_the_dense_model(Config(exported))


def test_buffers_load_and_are_copied():
    program, parameters = (
        bytearray((PDMODELS / f"dense.{end}").read_bytes()) for end in ("pdmodel", "pdiparams")
    )
    config = Config()
    config.set_model_buffer(program + b"beyond", len(program), parameters, len(parameters))
    parameters[:] = b""
    assert config.model_from_memory()
    assert_is_the_dense_model(config)


def test_onnx_loads_as_a_file_a_folder_and_a_buffer(tmp_path):
    path = inference.convert(PDMODELS, "dense", output=tmp_path / "model.onnx").model
    in_memory = Config()
    in_memory.set_model_buffer(path.read_bytes(), path.stat().st_size, b"", 0)
    for config in (Config(path), Config(tmp_path), in_memory):
        assert_is_the_dense_model(config)


def test_a_json_file_beside_a_pdmodel_is_chosen_only_if_it_is_a_program(exported):
    (exported / "inference.json").write_text('{"labels": []}')
    assert_is_the_dense_model(Config(exported))
    assert_is_the_dense_model(Config(exported, "inference"))
    (exported / "inference.json").write_bytes((JSON_MODELS / "dense.json").read_bytes())
    assert locate(exported)[0].name == "inference.json"


def test_a_folder_of_several_models_asks_for_a_choice():
    refusal(Config(PDMODELS), "several models: adaptive, branching")


def test_absent_files_are_named(exported, tmp_path):
    refusal(Config(), "No model is set")
    refusal(Config(tmp_path), "holds no model")
    refusal(Config(exported, "best"), r"best\.json, best\.pdmodel and best\.onnx are all absent")
    refusal(Config("n" * 400), "There is no model")
    refusal(Config(exported / "inference.pdmodel", "gone.pdiparams"), r"gone\.pdiparams does not exist")


def test_parameters_of_another_model_are_refused():
    refusal(
        Config(PDMODELS / "dense.pdmodel", PDMODELS / "image.pdiparams"), "needs 2 tensors, and there are 8"
    )
    refusal(
        Config(PDMODELS / "dense.pdmodel", PDMODELS / "pair.pdiparams"),
        r"'linear_0.b_0' should have shape \[3\], and has \[2\]",
    )
    refusal(Config(JSON_MODELS / "dense.json", JSON_MODELS / "pair.pdiparams"), "do not match the program")


def test_parameters_of_another_type_are_refused(exported):
    parameters = exported / "inference.pdiparams"
    parameters.write_bytes(parameters.read_bytes().replace(b"\x08\x05\x10", b"\x08\x02\x10"))
    refusal(Config(exported), "'linear_0.b_0' should be float32, and is int32")


def test_swapped_files_are_refused():
    refusal(Config(PDMODELS / "dense.pdiparams", PDMODELS / "dense.pdmodel"), "is not a Paddle program")


@pytest.mark.parametrize("suffix", ["pdmodel", "pdiparams"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-7], lambda data: b"", lambda data: b"version https://git-lfs.github.com/spec/v1\n"],
    ids=["cut short", "empty", "pointer"],
)
def test_a_damaged_file_is_named(exported, suffix, damage):
    path = exported / f"inference.{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    refusal(Config(exported), f"inference.{suffix} (is not a Paddle|do not match)")


@pytest.mark.parametrize("text", ["{}", '{"program": 3}', '{"a":' * 100_000], ids=["empty", "other", "deep"])
def test_json_that_is_no_program_is_refused(tmp_path, text):
    (tmp_path / "model.json").write_text(text)
    refusal(Config(tmp_path / "model.json"), "is not a Paddle program")


def test_a_json_program_that_an_editor_saved_again_reads_the_same():
    original = (JSON_MODELS / "pair.json").read_bytes()
    edited = json.dumps(json.loads(original), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert parse(edited, "edited") == parse(original, "original")


def test_a_pdmodel_whose_length_looks_like_a_brace_is_not_taken_for_json():
    program = ProgramMessage.FromString((PDMODELS / "dense.pdmodel").read_bytes())
    padding = program.blocks[0].variables.add(name="p" * 200)
    padding.name += "p" * (0x6F + ord("{") * 128 - program.blocks[0].ByteSize())
    data = program.SerializeToString()
    assert data.startswith(b"\n\xef{")
    assert list(parse(data, "padded").inputs) == ["x"]


def test_a_file_over_the_limit_is_refused_unread(exported):
    with (exported / "inference.pdiparams").open("wb") as file:
        file.truncate(3 << 30)
    refusal(Config(exported), "has 3,221,225,472")


def test_a_pipe_in_place_of_a_file_is_refused_unread(exported):
    os.mkfifo(exported / "pipe")
    refusal(Config(exported / "inference.pdmodel", exported / "pipe"), "not an ordinary file")


def test_an_operator_that_cannot_be_converted_is_named():
    refusal(config_of("unconvertible"), "cannot convert its operator lgamma")


def test_a_conversion_that_does_not_load_is_refused_and_not_kept(empty_cache, tmp_path):
    path = chain(tmp_path, ("transpose2", {"axis": [2, 0, 1]}))
    refusal(Config(path), "the result does not load.*Transpose")
    assert not empty_cache.exists()


@pytest.mark.parametrize("name", ["pooled", "adaptive"])
def test_adaptive_pooling_takes_any_size(name):
    assert inference.convert(PDMODELS, name).fixed_sizes == {}
    result = run(inference.create_predictor(config_of(name)), np.ones((2, 3, 14, 9), np.float32))
    assert result.shape == (2, 4, 2, 2)


def test_convert_never_overwrites_its_sources(exported):
    before = (exported / "inference.pdiparams").read_bytes()
    for output in (exported / "inference.pdiparams", exported):
        with pytest.raises(TensorbindError, match="Name a new file"):
            inference.convert(exported, output=output)
    assert (exported / "inference.pdiparams").read_bytes() == before


def test_a_recurrent_layer_loads_with_its_dropout_state_saved(tmp_path):
    """As paddle.static.save_inference_model writes it."""
    source = read(*locate(JSON_MODELS, "recurrent"))
    program, document = parse(source.program, ""), json.loads(source.program)
    stored = read_parameters(program, source)
    arrays = {name: stored[variable] for name, variable in program.parameters.items()}
    for each in document["program"]["regions"][0]["blocks"][0]["ops"]:
        if each["#"] == "p" and each["A"][3] not in arrays:
            each["OA"][0], arrays[each["A"][3]] = 1, np.zeros(each["O"]["TT"]["D"][1], np.uint8)
    assert len(arrays) == len(stored) + 1
    (tmp_path / "model.json").write_text(json.dumps(document))
    (tmp_path / "model.pdiparams").write_bytes(parameter_file(array for _, array in sorted(arrays.items())))
    configs, ids = (Config(tmp_path), Config(JSON_MODELS, "recurrent")), np.array([[3, 1, 4]])
    np.testing.assert_array_equal(*(run(inference.create_predictor(each), ids) for each in configs))


def test_a_value_that_passes_through_float16_is_rounded(tmp_path):
    there = op("cast", {"X": "x"}, {"Out": "half"}, in_dtype=5, out_dtype=4)
    back = op("cast", {"X": "half"}, {"Out": "y"}, in_dtype=4, out_dtype=5)
    path = write(tmp_path, {"x": [-1], "half": ("float16", [-1]), "y": [-1]}, "x", "y", there, back)
    assert run(inference.create_predictor(Config(path)), np.array([2049], "f")).tolist() == [2048]
