import logging
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession as Theirs

import tensorbind as tb
from tensorbind.ort import InferenceSession
from tensorbind.ort.__main__ import main
from tensorbind.predictor.predictor import session_of
from tensorbind.runtime.engine import prepare_cuda
from tests.ort.models import PICTURES, SCALED, WORDS, assert_close, batch, encoder, recorded_shapes, saved
from tests.support import graphs

EXTERNAL = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
EMBEDDER = encoder("score", "hidden")


def assert_left_alone(model, options, reason):
    session, theirs = InferenceSession(model, options), Theirs(model, options)
    assert reason in session.applied_passes().left_out["all"]
    assert [value.shape for value in session.get_outputs()] == [value.shape for value in theirs.get_outputs()]
    assert session.run(None, PICTURES)[0].tobytes() == theirs.run(None, PICTURES)[0].tobytes()


@pytest.mark.parametrize(("name", "shape"), [("scale", (3, 1, 1)), ("scale", (1,)), ("kernel", (3, 2, 1, 1))])
def test_overridden_weights_are_not_folded(tmp_path, name, shape):
    path, options = saved(SCALED, tmp_path / "model.onnx"), ort.SessionOptions()
    assert InferenceSession(path, options).applied_passes().applied
    value = ort.OrtValue.ortvalue_from_numpy(np.full(shape, 7, np.float32))
    options.add_initializer(name, value)
    assert_left_alone(path, options, "replace some of its weights")
    assert_left_alone(SCALED, Theirs(graphs.NEGATE, options).get_session_options(), "replace some")


def test_weights_that_the_options_bring_are_used(tmp_path):
    path, ones = saved(SCALED, tmp_path / "model.onnx", **EXTERNAL), np.ones(9, np.float32)
    by_name, by_file = ort.SessionOptions(), ort.SessionOptions()
    value = ort.OrtValue.ortvalue_from_numpy(ones[:3].reshape(3, 1, 1))
    by_name.add_external_initializers(["scale"], [value])
    by_file.add_external_initializers_from_files_in_memory(["weights.bin"], [ones], [ones.nbytes])
    for options in by_name, by_file:
        options.log_severity_level = 4
        assert_left_alone(path, options, "cannot be known")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda o: o.add_free_dimension_override_by_name("n", 2), "fix the size of a free axis"),
        (lambda o: o.add_session_config_entry("session.record_ep_graph_assignment_info", "1"), "record_ep"),
        (lambda o: setattr(o, "graph_optimization_level", ort.GraphOptimizationLevel(1)), "is lowered"),
    ],
)
def test_unusual_options_leave_the_model_alone(change, reason):
    change(options := ort.SessionOptions())
    assert_left_alone(SCALED, options, reason)


def test_external_weights_are_found_and_the_callers_options_stay_as_they_were(tmp_path):
    path, options = (
        saved(EMBEDDER, tmp_path / "model.onnx", **EXTERNAL | {"size_threshold": 1024}),
        ort.SessionOptions(),
    )
    saved(SCALED, scaled := tmp_path / "scaled.onnx", **EXTERNAL | {"location": "scaled.bin"})
    for model, feeds in ((scaled, PICTURES), (scaled, PICTURES), (path, batch())):
        session = InferenceSession(model, options)
        assert session.applied_passes().applied or session.applied_passes().unpads
        assert_close(session.run(None, feeds), Theirs(model).run(None, feeds))
        for each in options, session.get_session_options():
            with pytest.raises(RuntimeError, match="does not have configuration"):
                each.get_session_config_entry("session.model_external_initializers_file_folder_path")


@pytest.mark.parametrize("seed", ["<seed = 3.0>", ""])
def test_a_random_model_draws_onnxruntimes_numbers(seed):
    text = f"""(float[n, 2, h, w] x) => (float[n, 2, h, w] y) {{
        c = Conv(x, kernel) s = Mul(c, scale) noise = RandomNormalLike{seed}(s) y = Add(s, noise)
    }}"""
    model = graphs.model(text, kernel=graphs.floats(2, 2, 1, 1), scale=np.float32([2]))
    ort.set_seed(5)
    session, theirs = InferenceSession(model), Theirs(model)
    assert bool(session.applied_passes().applied) == bool(seed)
    for _ in range(3):
        assert_close(session.run(None, PICTURES), theirs.run(None, PICTURES))


def test_a_random_output_keeps_its_numbers_when_others_are_asked_for():
    after = "hidden = Identity(mixed) noise = RandomNormalLike<seed = 1.0>(mixed)"
    model = encoder("score", "noise", after=after)
    session, theirs = InferenceSession(model), Theirs(model)
    for names in ["score"], ["noise"]:
        assert_close(session.run(names, batch()), theirs.run(names, batch()))


@pytest.mark.skipif(
    "CUDAExecutionProvider" not in ort.get_available_providers(), reason="needs the GPU build"
)
def test_passes_follow_the_provider_that_starts():
    session = InferenceSession(encoder(), providers=ort.get_available_providers())
    assert session.applied_passes().unpads == (session.get_providers() == ["CPUExecutionProvider"])
    assert session.get_providers() == Theirs(SCALED, providers=ort.get_available_providers()).get_providers()


def test_on_a_gpu_it_gets_the_gpus_passes_and_keeps_its_padding(cuda_device):
    prepare_cuda(0)
    providers = [("CUDAExecutionProvider", {"use_tf32": 0})]
    session = InferenceSession(SCALED, ort.SessionOptions(), providers)
    assert (session.get_providers()[0], bool(session.applied_passes().applied)) == (providers[0][0], True)
    assert_close(session.run(None, PICTURES), Theirs(SCALED).run(None, PICTURES))
    session = InferenceSession(encoder(), None, providers)
    assert session.applied_passes().unpad_obstacle == "unpad='auto' is for the CPU"
    session.set_providers(["CPUExecutionProvider"])
    assert session.applied_passes().unpads


def test_padding_is_dropped_for_the_outputs_that_allow_it():
    session, feeds = InferenceSession(EMBEDDER), batch()
    score, hidden = Theirs(EMBEDDER).run(None, feeds)
    with recorded_shapes() as shapes:
        assert_close(session.run(None, feeds), [score, hidden])
        assert_close(session.run(["score"], {name: value.tolist() for name, value in feeds.items()}), [score])
        assert not shapes
        assert_close(session.run(["score"], feeds), [score])
    assert min(width for _, width in shapes) < 60
    hidden[feeds["mask"] == 0] = 0
    assert_close(InferenceSession(EMBEDDER, unpad=True).run(["hidden", "score"], feeds), [hidden, score])


@pytest.mark.parametrize(
    "change",
    [
        lambda feeds: feeds["ids"].__setitem__((5, 40), WORDS),
        lambda feeds: feeds.update(batch(width=70)),
        lambda feeds: feeds.update(ids=feeds["ids"].astype(np.int32)),
        lambda feeds: feeds.update(ids=feeds["ids"][:, :-1]),
        lambda feeds: feeds.update(ids=feeds["ids"][..., None]),
        lambda feeds: feeds.pop("ids"),
    ],
)
def test_a_padded_batch_fails_as_it_does_on_onnxruntime(change):
    change(feeds := batch())
    caught = []
    for kind in Theirs, InferenceSession:
        with pytest.raises(Exception, match=None if kind is Theirs else "ids") as raised:
            kind(EMBEDDER).run(["score"], feeds)
        caught.append(raised.type)
    assert caught[0] is caught[1]


def test_install_reaches_earlier_imports_and_subclasses_but_not_predictors(install, caplog):
    class Mine(Theirs):
        def __init__(self, model):
            super().__init__(model, providers=["CPUExecutionProvider"])

    earlier = Theirs(SCALED)
    install()
    install(unpad=True)
    with caplog.at_level(logging.INFO, "tensorbind"):
        session, mine = Theirs(SCALED), Mine(EMBEDDER)
        predictor = tb.create_predictor(tb.Config(SCALED, passes=False))
    assert caplog.messages == [
        "A model in bytes: applied fold_output_scales.",
        "A model in bytes: applied no pass; drops padding.",
    ]
    assert not session_of(predictor).model.session.applied_passes().applied
    assert not mine.run(["hidden"], batch([1]))[0][0, 1:].any()
    assert isinstance(earlier, ort.InferenceSession)
    assert_close(earlier.run(None, PICTURES), session.run(None, PICTURES))
    with pytest.raises(tb.ConfigError, match="unpad should be True, False or 'auto'"):
        install(unpad="yes")


def test_a_variable_turns_it_all_off(monkeypatch, caplog):
    monkeypatch.setenv("TENSORBIND_ORT_DISABLE", "1")
    with caplog.at_level(logging.INFO, "tensorbind"):
        assert_left_alone(SCALED, None, "turned off")
        assert InferenceSession(EMBEDDER, unpad=True).run(["hidden"], batch([1]))[0].all()
    assert not caplog.messages


def test_a_model_in_bytes_stays_off_the_disk(tmp_path):
    session = InferenceSession(model := encoder())
    assert (session.applied_passes().unpads, session._model_bytes, session._model_path) == (True, model, None)
    assert not list(tmp_path.rglob("*"))


def test_the_launcher_reaches_a_script_and_its_children_whatever_they_import_first(tmp_path):
    path = saved(encoder("hidden"), tmp_path / "model.onnx")
    program = """
        import importlib.util, subprocess, sys
        assert importlib.util.find_spec("onnxruntime")
        importlib.import_module(sys.argv[1])
        from onnxruntime import InferenceSession
        print(InferenceSession("model.onnx").applied_passes().unpads, "onnx" in sys.modules, flush=True)
        for first in sys.argv[2:]:
            subprocess.run([sys.executable, __file__, first], check=True)
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    command = [
        sys.executable,
        "-m",
        "tensorbind.ort",
        "--unpad",
        "program.py",
        "os",
        "onnxruntime",
        "tensorbind",
    ]
    paths = str(Path(tb.__file__).parents[1])
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.stdout == "True True\nTrue False\nTrue False\n", done.stderr
    assert done.stderr == f"tensorbind: {path.name!r}: applied no pass; drops padding.\n"


def test_a_wrong_flag_gets_the_usage(capsys):
    assert main(["--unpad", "--fast", "program.py"]) == 2
    assert "usage: python -m tensorbind.ort [--unpad]" in capsys.readouterr().err
