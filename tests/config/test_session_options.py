import json
import pickle
import re

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorbind as tb
from tensorbind.predictor.predictor import session_of
from tests.support import graphs

FOLDABLE = graphs.model("(float[n] x) => (float[n] y) { k = Sqrt(four) y = Mul(x, k) }", four=np.float32([4]))
OPTIONS = {
    "enable_mem_reuse": False,
    "enable_cpu_mem_arena": False,
    "execution_mode": onnxruntime.ExecutionMode.ORT_PARALLEL,
    "execution_order": "priority_based",
    "logid": "mine",
    "session.disable_prepacking": True,
    "session.dynamic_block_base": 4,
    "disabled_optimizers": "ConstantFolding",
}


def test_attributes_and_entries_reach_the_session():
    predictor = graphs.predictor(FOLDABLE, session_options=OPTIONS, threads=2)
    found = session_of(predictor).model.session.get_session_options()
    assert (found.enable_mem_reuse, found.enable_cpu_mem_arena, found.logid) == (False, False, "mine")
    assert (found.execution_mode.name, found.inter_op_num_threads) == ("ORT_PARALLEL", 2)
    assert found.execution_order.name == "PRIORITY_BASED"
    entries = ("session.disable_prepacking", "session.dynamic_block_base")
    assert list(map(found.get_session_config_entry, entries)) == ["1", "4"]
    assert predictor.predict({"x": [1, 2]})["y"].tolist() == [2, 4]
    predictor.try_shrink_memory()


def test_a_disabled_optimiser_stays_off_even_after_a_cached_load_with_it_on(tmp_path):
    def operators(**options):
        settings = {"profile": tmp_path / "profile", "optimized_cache": tmp_path / "cache"}
        predictor = graphs.predictor(FOLDABLE, session_options=options, **settings)
        predictor.predict({"x": [1]})
        events = json.loads(predictor.end_profiling().read_text())
        return {event["args"]["op_name"] for event in events if event["cat"] == "Node"}

    assert operators() == {"Mul"}
    assert operators(disabled_optimizers=["ConstantFolding"]) == {"Mul", "Sqrt"}


@pytest.mark.parametrize("suffix", ["toml", "json", "yaml"])
def test_they_survive_files_and_pickles(tmp_path, suffix):
    config = tb.Config(tmp_path / "model.onnx", session_options=OPTIONS)
    config.to_file(path := tmp_path / f"settings.{suffix}")
    assert tb.Config.from_file(path) == pickle.loads(pickle.dumps(config)) == config
    assert tb.Config.model_validate_json(config.model_dump_json()) == config


def test_an_entry_needs_no_quotes_in_toml(tmp_path):
    (path := tmp_path / "a.toml").write_text("model = 'm'\n[session_options]\nsession.disable_prepacking = 1")
    assert tb.Config.from_file(path).session_options == {"session.disable_prepacking": "1"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intra_op_num_threads": 2}, "'intra_op_num_threads' is covered by the setting 'threads'"),
        ({"graph_optimization_level": 0}, "setting 'optimization'"),
        ({"session.intra_op.allow_spinning": 0}, "setting 'spinning'"),
        ({"session": {"force_spinning_stop": 1}}, "setting 'spinning'"),
        ({"enable_mem_resue": False}, "Did you mean 'enable_mem_reuse'?"),
        ({"enable_mem_reuse": "perhaps"}, "'enable_mem_reuse' cannot be 'perhaps'"),
        ({"execution_mode": "fast"}, "'ORT_SEQUENTIAL' or 'ORT_PARALLEL'"),
        ({"inter_op_num_threads": True}, "'inter_op_num_threads' cannot be True"),
        ({"session.x": None}, "'session.x' cannot be None"),
        ({"session.x": 1, "session": {"x": 2}}, "given twice"),
        (onnxruntime.SessionOptions(), "should be a dict"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(tb.ConfigError, match=f"session_options: .*{re.escape(message)}"):
        tb.Config("model.onnx", session_options=options)


def test_every_plain_attribute_of_onnxruntime_is_taken_or_pointed_to_a_setting():
    defaults = onnxruntime.SessionOptions()
    refusals = []
    for name in (name for name in dir(defaults) if name[0] != "_" and not callable(getattr(defaults, name))):
        try:
            tb.Config("model.onnx", session_options={name: getattr(defaults, name)})
        except tb.ConfigError as error:
            refusals.append(str(error))
    assert refusals
    assert all("is covered by the setting" in refusal for refusal in refusals)


def test_metadata_is_the_models_own_whatever_is_done_to_the_graph(tmp_path):
    model = onnx.load_from_string(graphs.MATMUL)
    stored = {"character": "甲\n乙\n ", "names": "{0: 'person'}"}
    onnx.helper.set_model_props(model, stored)
    model.producer_name, model.model_version = "maker", 7
    for settings in ({}, {"outputs": ["y"]}, *[{"optimized_cache": tmp_path}] * 2):
        predictor = tb.create_predictor(tb.Config(model, **settings))
        predictor.metadata().clear()
        found = pickle.loads(pickle.dumps(predictor.clone().metadata()))
        assert found == found.custom_metadata_map == stored
        assert (found.producer_name, found.version, found.graph_name) == ("maker", 7, "test")
    assert graphs.predictor(graphs.MATMUL).metadata() == {}
