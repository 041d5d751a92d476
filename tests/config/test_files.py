import os
import pickle
import shutil
from pathlib import Path

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorbind.config import Config, CudaOptions, Ragged, State, files
from tensorbind.errors import ConfigError

FIXTURES = Path(__file__).with_name("fixtures")
SUFFIXES = [".toml", ".json", ".yaml"]


def stored_config(folder, **changes):
    return Config(
        folder / "models/encodeur-é.onnx",
        device="cuda:0",
        threads=4,
        pool_size=2,
        optimization="extended",
        optimized_cache=folder / "cache",
        custom_ops=[folder / "ops/libtext.so"],
        timeout=2.5,
        cuda_graphs="auto",
        providers=[("TensorrtExecutionProvider", {"trt_fp16_enable": True, "trt_min_subgraph_size": 5})],
        cuda=CudaOptions(memory_limit=2**31, tf32=False),
        ragged=Ragged(inputs=["input_ids"], mask="attention_mask", fill={"token_type_ids": 0}),
        state={"present.*": "past.*", "123": State(input="on", shape=(1, 0, 64), grows=1, fill=-0.5)},
    ).replace(**changes)


def read(folder, name, text):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return Config.from_file(folder / name)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_files_of_format_one_still_load(suffix):
    assert Config.from_file(FIXTURES / f"version1{suffix}") == stored_config(FIXTURES)


def test_pickles_of_format_one_still_load():
    assert pickle.loads((FIXTURES / "version1.pickle").read_bytes()) == stored_config(Path("/srv"))


def test_a_pickle_from_a_later_release_is_refused():
    later = (FIXTURES / "version1.pickle").read_bytes().replace(b"version\x94K\x01", b"version\x94K\x02")
    with pytest.raises(ConfigError, match=r"format version 2.*Upgrade"):
        pickle.loads(later)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_loads_however_it_was_saved(tmp_path, suffix, encoding, line_end):
    text = (FIXTURES / f"version1{suffix}").read_text("utf-8").replace("\n", line_end)
    assert read(tmp_path, f"A{suffix.upper()}", text.encode(encoding)) == stored_config(tmp_path)


def test_json_may_have_comments_and_trailing_commas(tmp_path):
    config = read(tmp_path, "a.json", '// top\n{"model": "a//b /*c*/.onnx", /* why */ "threads": 3,}')
    assert config == Config(tmp_path / "a/b /*c*/.onnx", threads=3)


def test_json_may_have_single_quotes_and_bare_names(tmp_path):
    text = r"""{ # it's "mine"
        model /* c */ : 'a "b" #c\'s.onnx', state: {"x,}": 'y: //', 'z\\': "w,]", /* , */ }, // end
    }"""
    expected = Config(tmp_path / 'a "b" #c\'s.onnx', state={"x,}": "y: //", "z\\": "w,]"})
    assert read(tmp_path, "a.json", text) == expected


def test_yaml_reads_what_was_written_and_not_what_yaml_1_1_makes_of_it(tmp_path):
    config = read(
        tmp_path, "a.yml", "model: 2024-01-01\nthreads: 010\ntimeout: 1e3\nstate: {no: 007, 1.10: on}"
    )
    expected = {"no": "007", "1.10": "on"}
    assert config == Config(tmp_path / "2024-01-01", threads=10, timeout=1000, state=expected)


def test_yaml_anchors_and_merges_work(tmp_path):
    text = (
        "model: m\nstate:\n  a: &a {input: x, fill: 2}\n  b: &b {<<: *a, input: y}\n  c: {<<: *b, input: z}"
    )
    assert read(tmp_path, "a.yaml", text).state["c"] == State(input="z", fill=2)


def test_paths_start_from_the_file_and_not_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a.toml").write_text('model = "m.onnx"\nprofile = "~/p"\ncuda.engine_cache = "e"')
    monkeypatch.chdir(tmp_path)
    config = Config.from_file("deep/a.toml")
    assert (config.model, config.profile) == (tmp_path / "deep/m.onnx", Path.home() / "p")
    assert config.cuda.engine_cache == tmp_path / "deep/e"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_written_folder_can_be_moved(tmp_path, suffix):
    def config_in(folder):
        outside = tmp_path / "outside.so"
        return stored_config(folder, optimized_cache=folder / "on", profile=folder / "~", custom_ops=outside)

    config_in(tmp_path / "here").to_file(tmp_path / f"here/a{suffix}")
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert Config.from_file(tmp_path / f"there/a{suffix}") == config_in(tmp_path / "there")


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    name=st.text(min_size=1) | st.sampled_from(["null", "true", "1e3", "<<", "~", ".inf", "a: b", "\r"]),
    fill=st.floats(allow_nan=False),
)
def test_any_name_and_number_survives_a_file(tmp_path_factory, suffix, name, fill):
    path = tmp_path_factory.getbasetemp() / f"names{suffix}"
    config = Config("m.onnx", state={name: State(input=name, fill=fill)})
    config.to_file(path)
    assert Config.from_file(path) == config


def test_only_the_version_and_what_differs_from_the_defaults_is_written(tmp_path):
    Config(tmp_path / "m.onnx", device="cpu", threads=2).to_file(tmp_path / "a.toml")
    assert (tmp_path / "a.toml").read_text() == 'version = 1\nmodel = "m.onnx"\nthreads = 2\n'


def test_writing_keeps_a_link_and_the_permissions(tmp_path):
    real, link = tmp_path / "real.toml", tmp_path / "link.toml"
    real.touch(0o600)
    link.symlink_to(real)
    Config(tmp_path / "m.onnx").to_file(link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600
    assert Config.from_file(real).model == tmp_path / "m.onnx"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (Config(b"bytes"), "model is in bytes"),
        (Config(os.fsdecode(b"/\xff.onnx")), "not Unicode text"),
        (Config("m.onnx", state={"a" * 70_000: "b"}), "a file may have 65,536"),
    ],
)
def test_a_failed_write_leaves_the_old_file(tmp_path, config, reason):
    (tmp_path / "a.toml").write_text("old")
    with pytest.raises(ConfigError, match=reason):
        config.to_file(tmp_path / "a.toml")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def laughs(form):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(40)
    )


REFUSED = [
    ("a.toml", "# nothing", "holds no settings"),
    ("a.json", "", "holds no settings"),
    ("a.json", "[1, 2]", r"holds \[1, 2\]"),
    ("a.toml", "threads = 2", "model: this setting is required"),
    ("a.toml", 'model = "m"\nthread = 2', r"a\.toml.*Did you mean 'threads'"),
    ("a.yaml", "model: m\ncuda: {max_graphs: 0}", r"cuda\.max_graphs: should be greater"),
    ("a.yaml", "model: m\ntimeout: 1:30", "timeout: should be a valid number"),
    ("a.toml", 'version = 2\nmodel = "m"\nnew = 1', "format version 2.*Upgrade"),
    ("a.yaml", "version: 2\nmodel: m", "format version 2.*Upgrade"),
    ("a.json", '{"version": "new", "model": "m"}', "number of the settings format"),
    ("a.toml", 'threads = 1\nmodel = "C:\\models"', "not valid TOML.*line 2.*with / rather"),
    ("a.toml", 'model =\u00a0"m"', "no-break spaces"),
    ("a.json", "{\u201cmodel\u201d: 1}", "curly quotes"),
    ("a.json", '{\n"model": "m"\n"threads": 2}', "not valid JSON: line 3"),
    ("a.yaml", "model: m\n threads: 2", "not valid YAML: line 2"),
    ("a.yaml", "model: !!python/name:os.getcwd", "not valid YAML"),
    ("a.yaml", "model: !!bool m", "not valid YAML"),
    ("a.yaml", "model: m\n---\nmodel: n", "single document"),
    ("a.json", '{"model": "m", "model": "n"}', "'model' is given twice"),
    ("a.json", '{"model": "m", "model": "n",}', "'model' is given twice"),
    ("a.yaml", "model: m\nmodel: n", "'model' is given twice"),
    ("a.toml", '\nmodel = "é"'.encode("cp1252"), "not Unicode text at line 2"),
    ("a.ini", "model = m", "ends in .toml, .json, .yaml or .yml"),
    ("a.onnx", "", r"call Config\(path\)"),
    ("a.toml", "#" * (files.MAX_BYTES + 1), "limit of 64 KiB"),
    ("a.json", "[" * 17 + "]" * 17, "deeper than 16"),
    ("a.json", "[" * 60_000, "deeper than 16"),
    ("a.json", "//\n" + "[" * 60_000, "deeper than 16"),
    ("a.toml", "a = " + "[" * 60_000, "deeper than 16"),
    ("a.toml", '"=".' * 15_000 + "a = 1", "deeper than 16"),
    ("a.yaml", "- " * 30_000, "deeper than 16"),
    ("a.yaml", "model: &a [*a]", "deeper than 16"),
    ("a.yaml", laughs("[@, @, @]"), "more than 20,000 values"),
    ("a.yaml", laughs("{<<: [@, @, @]}"), "more than 20,000 values"),
    ("a.yaml", f"a: &a {{{','.join(map(str, range(5000)))}}}\nb: [{'{<<: *a},' * 4000}]", "20,000 values"),
    ("a.yaml", f"model: m\ncustom_ops: [&a {'x/' * 10_000}{',*a' * 12_000}]", "20,000 values"),
    ("a.yaml", "[" * 60_000, "deeper than 16"),
    ("a.yaml", "[" + "a," * 30_000 + "]", "more than 20,000 values"),
    ("a.json", '{"model": "m"} /* never closed', "not valid JSON: line 1"),
    ("a.json", '/*\n\n*/ {"model": "m", "threads": 1/**/2}', "not valid JSON: line 3"),
    ("a.json", '{"model": "m",,}', "not valid JSON"),
    ("a.json", "{'model': 'm}", "not valid JSON"),
    ("a.json", '"\\' * 30_000, "not valid JSON"),
    ("a.json", "'\\" * 30_000, "not valid JSON"),
    ("a.json", "/* " * 20_000, "not valid JSON"),
    ("a.json", '{"model": "m", "threads": ' + "9" * 5000 + "}", "not valid JSON"),
]


@pytest.mark.parametrize(
    ("name", "text", "reason"), REFUSED, ids=[f"{case[0]}: {case[2]}" for case in REFUSED]
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, reason):
    with pytest.raises(ConfigError, match=reason) as caught:
        read(tmp_path, name, text)
    assert name in str(caught.value)
    assert len(str(caught.value)) < 1000


def test_a_missing_file_is_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.toml' does not exist"):
        Config.from_file(tmp_path / "a.toml")


def test_a_folder_is_neither_read_nor_replaced(tmp_path):
    (tmp_path / "a.toml").mkdir()
    with pytest.raises(ConfigError, match="not a regular file"):
        Config.from_file(tmp_path / "a.toml")
    with pytest.raises(ConfigError, match="cannot be written"):
        Config("m.onnx").to_file(tmp_path / "a.toml")


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    start=st.integers(0, 500),
    length=st.integers(0, 12),
    insert=st.text("[]{}:,=\"'\n -*&!?.<|0a", max_size=4),
)
def test_an_edited_file_loads_or_raises_config_error(tmp_path_factory, suffix, start, length, insert):
    text = (FIXTURES / f"version1{suffix}").read_text("utf-8")
    try:
        outcome = read(
            tmp_path_factory.getbasetemp(), f"a{suffix}", text[:start] + insert + text[start + length :]
        )
    except ConfigError as error:
        outcome = str(error)
    assert isinstance(outcome, Config) or f"a{suffix}" in outcome


def test_pydantic_reads_a_config_from_json_text_alone_or_as_a_field(tmp_path):
    config = stored_config(tmp_path, external_data_dir=tmp_path, profile=tmp_path / "trace")
    holder = pydantic.create_model("Holder", inference=(Config, ...))
    assert Config.model_validate_json(config.model_dump_json()) == config
    assert holder.model_validate_json(holder(inference=config).model_dump_json()).inference == config
    assert Config.model_validate_strings({"model": "m.onnx", "threads": "2"}) == Config("m.onnx", threads=2)
    with pytest.raises(ConfigError, match="profile: should be a path"):
        Config.model_validate_json('{"model": "m.onnx", "profile": 3}')
