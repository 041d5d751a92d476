"""Which models get a CUDA graph, in every form of loading, and that `inspect` says the same."""

import copy

import numpy as np
import onnx
import onnx.parser
import pytest

import tensorbind as tb
from tensorbind.graph.analysis.capture import SAFE_OPERATORS
from tensorbind.graph.walking import operator_name
from tensorbind.runtime.cuda import capture_plan
from tensorbind.runtime.environment import ort
from tensorbind.tools import inspect_model
from tests.support.graphs import COUNT, MATMUL, NEGATE, floats, model, predictor, session
from tests.support.operator_cases import operator_cases


def of_x(body, **constants):
    return model(f"(float[n] x) => (float[k] y) {{ {body} }}", **constants)


def with_function(body):
    text = f"""<ir_version: 10, opset_import: ["" : 21, "mine" : 1]>
        test (float[n] x) => (float[k] y) {{ y = mine.Outer(x) }}
        <domain: "mine", opset_import: ["mine" : 1]> Outer (x) => (y) {{ y = mine.Inner(x) }}
        <domain: "mine", opset_import: ["" : 21]> Inner (x) => (y) {{ {body} }}"""
    return onnx.parser.parse_model(text).SerializeToString()


SUM_OF_NONZERO = (
    "i = NonZero(x) g = Gather(x, i) s = ReduceSum(g) one = Constant<value_ints=[1]>() y = Reshape(s, one)"
)
TRAINING = "r = Constant<value_float=0.5>() t = Constant<value=bool {1}>() y = Dropout(x, r, t)"
TIMES_LENGTH = "s = Shape(x) c = Cast<to=1>(s) m = Mul(x, c) y = Add(m, w)"
REFUSED = {
    "NonZero": (of_x(SUM_OF_NONZERO), "NonZero"),
    "Compress": (of_x("c = Cast<to=9>(x) y = Compress(x, c)"), "Compress"),
    "in a function": (with_function(SUM_OF_NONZERO), "NonZero"),
    "in a branch": (
        of_x(
            f"""y = If(c) <then_branch = a () => (float[k] p) {{ {SUM_OF_NONZERO.replace("y =", "p =")} }},
                          else_branch = b () => (float[k] q) {{ q = Neg(x) }}>""",
            c=True,
        ),
        "control flow",
    ),
    "no kernel": (of_x("y = Atan(x)"), "Atan is not known to be safe"),
    "a size from the data": (
        of_x("m = ReduceMax(x) n = Cast<to=7>(m) y = Tile(x, n)"),
        "Tile reads 'n' on the host",
    ),
}
RANDOM = {
    "RandomUniformLike": of_x("y = RandomUniformLike(x)"),
    "Dropout": of_x(TRAINING),
    "Dropout in a function": with_function(TRAINING),
}
SIZES = {
    "a length": of_x(TIMES_LENGTH, w=floats(1)),
    "Size": of_x("s = Size(x) c = Cast<to=1>(s) r = Sqrt(c) y = Mul(x, r)"),
    "several sizes": of_x(
        "s = Shape(x) d = Add(s, s) j = Concat<axis=0>(s, d, x0) y = Cast<to=1>(j)", x0=[0]
    ),
    "a size beyond doubles": of_x(
        "s = Shape(x) big = Add(s, far) i = Cast<to=7>(x) t = Add(i, big) d = Sub(t, far) y = Cast<to=1>(d)",
        far=[2**60],
    ),
    "a comparison": of_x("s = Shape(x) c = Greater(s, four) m = Neg(x) y = Where(c, x, m)", four=[4]),
    "a size used on both sides": of_x(
        "s = Shape(x) d = Add(s, s) e = Expand(one, d) c = Cast<to=1>(d) y = Mul(e, c)", one=np.float32(1)
    ),
    "in a function": with_function("s = Shape(x) c = Cast<to=1>(s) y = Mul(x, c)"),
    "Dropout that is off": of_x(TRAINING.replace("{1}", "{0}")),
}


def gives_the_cpus_results(p, source, sizes=(7, 3)):
    plain = session(source)
    for turn in range(4 * len(sizes)):
        feed = {"x": (np.arange(sizes[turn % len(sizes)]) < 2 + turn // 2).astype(np.float32)}
        np.testing.assert_allclose(p.predict(feed)["y"], plain.run(None, feed)[0], rtol=1e-6)


@pytest.mark.parametrize(("source", "reason"), REFUSED.values(), ids=REFUSED)
def test_an_unsafe_model_runs_without_a_graph_and_says_why(cuda_device, source, reason):
    with pytest.raises(tb.GraphCaptureError, match=f"(?s){reason}.*'auto'"):
        predictor(source, cuda_device, cuda_graphs=True)
    p = predictor(source, cuda_device, cuda_graphs="auto")
    gives_the_cpus_results(p, source)
    status = p.graph_status()
    assert (status.enabled, status.captured, status.replays) == (False, 0, 0)
    assert reason in status.reason


@pytest.mark.parametrize("source", RANDOM.values(), ids=RANDOM)
def test_random_numbers_are_new_in_each_run(cuda_device, source):
    p = predictor(source, cuda_device, cuda_graphs="auto")
    assert len({p.predict({"x": floats(64, start=1)})["y"].tobytes() for _ in range(6)}) == 6
    assert "random numbers" in p.graph_status().reason


@pytest.mark.parametrize("optimization", ["none", "all"])
@pytest.mark.parametrize("source", SIZES.values(), ids=SIZES)
def test_arithmetic_on_shapes_does_not_cost_the_graph(cuda_device, source, optimization):
    p = predictor(source, cuda_device, cuda_graphs="auto", optimization=optimization)
    gives_the_cpus_results(p, source)
    assert p.graph_status() == tb.GraphStatus(enabled=True, captured=2, replays=4, reason=None)


def test_a_node_that_onnxruntime_leaves_on_the_cpu_stops_the_capture(cuda_device):
    # Every operator is on the list, but Pad has no CUDA kernel for integers.
    source = of_x("i = Cast<to=7>(x) p = Pad(i, one) y = Cast<to=1>(p)", one=[1, 1])
    p = predictor(source, cuda_device, cuda_graphs="auto")
    gives_the_cpus_results(p, source)
    assert "compute on the CPU" in p.graph_status().reason
    assert inspect_model(source).cuda.graphs_reason == p.graph_status().reason


ALL = {
    **{f"refused: {name}": (source, False) for name, (source, _) in REFUSED.items()},
    **{f"random: {name}": (source, False) for name, source in RANDOM.items()},
    **{f"sizes: {name}": (source, True) for name, source in SIZES.items()},
    "a loop": (COUNT, False),
    "an output that is an input": (model("(float[n] x) => (float[n] x, float[n] y) { y = Neg(x) }"), False),
    "strings": (model("(string[n] x) => (string[n] y) { y = Identity(x) }"), False),
    "a product": (MATMUL, True),
}


@pytest.mark.parametrize(("source", "captured"), ALL.values(), ids=ALL)
def test_inspect_says_what_the_loader_does_with_or_without_a_gpu(device, source, captured):
    outlook = inspect_model(source).cuda
    assert (outlook.graphs_apply, outlook.graphs_reason is None) == (captured, captured)
    if device != "cpu":
        assert outlook.graphs_reason == predictor(source, device, cuda_graphs="auto").graph_status().reason


def saved(folder, source, name="model.onnx"):
    folder.mkdir(exist_ok=True)
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load_from_string(source), folder / name, **external)
    return folder / name


def as_in_a_hubs_cache(folder, source):
    """Links with the files' names, to blobs in another folder."""
    saved(folder / "blobs", source, "1")
    (folder / "blobs" / "weights.bin").touch()
    (folder / "blobs" / "weights.bin").rename(folder / "blobs" / "2")
    (folder / "snapshot").mkdir()
    (folder / "snapshot" / "model.onnx").symlink_to("../blobs/1")
    (folder / "snapshot" / "weights.bin").symlink_to("../blobs/2")
    return {"source": folder / "snapshot" / "model.onnx"}


def out_of_order(source):
    proto = onnx.load_from_string(source)
    proto.graph.node.reverse()
    return proto


FORMS = {
    "a ModelProto out of order": lambda folder, source: {"source": out_of_order(source)},
    "external weights": lambda folder, source: {"source": saved(folder, source)},
    "a hub's cache": as_in_a_hubs_cache,
    "private weights": lambda folder, source: {"source": saved(folder, source), "private_weights": True},
    "bytes and a folder": lambda folder, source: {
        "source": saved(folder, source).read_bytes(),
        "external_data_dir": folder,
    },
    "an optimised cache": lambda folder, source: {"source": source, "optimized_cache": folder / "cache"},
    "float16": lambda folder, source: {"source": source, "cuda": {"float16": True}},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("safe", [True, False])
def test_the_decision_holds_in_every_form_of_loading(cuda_device, tmp_path, form, safe):
    body = TIMES_LENGTH if safe else SUM_OF_NONZERO.replace("y =", "m =") + " y = Add(m, w)"
    source = of_x(body, w=floats(1, start=2))
    settings = form(tmp_path, source)
    for _ in range(2):  # The second load finds any cache warm.
        p = predictor(device=cuda_device, cuda_graphs="auto", **settings)
        gives_the_cpus_results(p, source)
        assert p.graph_status().replays == 4 * safe


def test_a_model_in_onnxruntimes_own_format_cannot_be_checked_so_gets_no_graph(cuda_device, tmp_path):
    source, options = REFUSED["NonZero"][0], ort().SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_ENABLE_BASIC
    ort().InferenceSession(source, options, ["CPUExecutionProvider"])
    for form in tmp_path / "model.ort", (tmp_path / "model.ort").read_bytes():
        p = predictor(form, cuda_device, cuda_graphs="auto")
        gives_the_cpus_results(p, source)
        assert "cannot be checked" in p.graph_status().reason


def test_an_old_onnxruntime_gets_no_graphs(cuda_device, monkeypatch):
    monkeypatch.setattr(capture_plan, "release", lambda: (1, 31))
    assert "need 1.32" in predictor(NEGATE, cuda_device, cuda_graphs="auto").graph_status().reason


def test_a_damaged_model_is_blamed_and_not_its_graph(cuda_device):
    for source in NEGATE[:-9], of_x("y = Neg(missing)"):
        with pytest.raises(tb.ModelError):
            predictor(source, cuda_device, cuda_graphs=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.once("lazy")
def test_the_providers_code_for_each_listed_operator_behaves_in_a_capture(mock):
    """ONNX's own cases. Most kernels do nothing on the mock, but the host code around them is real."""
    captured, faults = set(), {}
    for case in copy.deepcopy(operator_cases()):
        operators = {operator_name(node) for node in case.model.graph.node}
        arrays = [
            np.asarray(value) for value in case.data_sets[0][0] if isinstance(value, np.ndarray | np.generic)
        ]
        if not operators <= SAFE_OPERATORS or len(arrays) != len(case.model.graph.input):
            continue
        # The newest opsets have the fewest CUDA kernels.
        for opset in dict.fromkeys([case.model.opset_import[0].version, 21, 17]):
            case.model.opset_import[0].version = opset
            try:
                p = predictor(case.model, "cuda", cuda_graphs="auto", threads=1)
                if not p.graph_status().enabled:
                    continue
                p.run(arrays)
            except tb.TensorbindError:
                mock.take_reports()
                continue
            mock.take_reports()
            p.run()
            if p.graph_status().captured:
                captured |= operators
            if bad := [report for report in mock.take_reports() if report.startswith(("hazard", "capture"))]:
                faults[case.name, opset] = bad
            p.close()
    assert faults == {}
    assert len(captured) > 110
