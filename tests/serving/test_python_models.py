import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from tensorbind.errors import ModelError
from tensorbind.serving import start_server
from tests.serving import zoo
from tests.serving.clients import (
    SERVICE,
    Client,
    call,
    deaf_channel,
    grpc_request,
    json_request,
    metric,
    wait_until,
)

SOURCES = Path(__file__).with_name("python_models")
OBEDIENT = {
    f"m/{name}": (SOURCES / "obedient" / name).read_text()
    for name in ("config.pbtxt", "1/model.py", "1/words.py")
}
DOUBLED = zoo.ensemble(
    {"count": "INT32 [1]"},
    {"y": "FP32 [-1, 4]"},
    ("repeat", {"count": "count"}, {"x": "x"}),
    ("scale", {"x": "x"}, {"y": "y"}),
)
COUNTED = zoo.ensemble(
    {"count": "INT32 [1]"},
    {"x": "FP32 [1, -1]"},
    ("counter", {"step": "count"}, {"total": "total"}),
    ("repeat", {"count": "total"}, {"x": "x"}),
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = shutil.copytree(SOURCES, tmp_path_factory.mktemp("python") / "models")
    files = {"two.onnx": zoo.sum_and_difference(), "scale.onnx": zoo.scale(), "doubled/config.pbtxt": DOUBLED}
    return zoo.write(folder, files | {"counted/config.pbtxt": COUNTED})


@pytest.fixture(scope="module")
def server(repository):
    settings = {"allow_python_models": True, "allow_model_control": True, "allow_model_upload": True}
    with start_server(repository, http_port=0, grpc_port=0, **settings) as running:
        yield running


@pytest.fixture
def rpc(server):
    with Client("grpc", server) as client:
        yield client


def evaluate(client, code, model="obedient", **options):
    return json.loads(client.run(model, {"code": np.array([[code]], object)}, **options)["value"].item())


def count(number, **more):
    return {name: np.int32([value]) for name, value in {"count": number, **more}.items()}


def is_idle(server):
    return metric(server, "tensorbind_pending_requests") + metric(server, "tensorbind_pending_bytes") == 0


def test_a_model_completes_its_configuration_and_takes_any_bytes(client):
    outputs = client.run("shout", {"text": np.array([[b"caf\xc3\xa9", b"\xff\0a\0"]], object)})
    assert outputs["loud"].tolist() == [[b"CAF\xc3\xa9!", b"\xff\0A\0!"]]
    assert outputs["sizes"].tolist() == [[5, 4]]
    config = client.plain("get_model_config", "shout")
    assert (config["backend"], config["max_batch_size"], "dynamic_batching" in config) == ("python", 4, True)
    assert list(client.run("shout", {"text": np.array([["a"]], object)}, ["sizes"])) == ["sizes"]


def test_json_carries_text_and_refuses_other_bytes(server):
    text = {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": ["né"]}
    assert call(server, "/v2/models/shout/infer", {"inputs": [text]}).json()["outputs"][0]["data"] == ["Né!"]
    with Client("http", server) as client:
        asked = client.module.InferRequestedOutput("loud", binary_data=False)
        with pytest.raises(InferenceServerException, match="Ask for binary_data"):
            client.infer("shout", client.inputs({"text": np.array([[b"\xff"]], object)}), outputs=[asked])


def test_a_model_is_told_what_triton_tells_it(client, repository):
    arguments = evaluate(client, "self.args")
    config = json.loads(arguments.pop("model_config"))
    assert config["parameters"]["colour"]["string_value"] == "green"
    assert (config["name"], config["output"][0]["data_type"], config["output"][0]["dims"]) == (
        "obedient",
        "TYPE_STRING",
        [1],
    )
    assert arguments == {
        "model_instance_kind": "CPU",
        "model_instance_name": "obedient_0_0",
        "model_instance_device_id": "0",
        "model_repository": str(repository / "obedient"),
        "model_version": "1",
        "model_name": "obedient",
    }
    assert evaluate(client, "pb_utils.get_model_dir(), words.SUFFIX.decode()") == [
        str(repository / "obedient/1"),
        "?",
    ]
    code = "request.request_id(), json.loads(request.parameters()), request.correlation_id(), request.flags()"
    options = {
        "request_id": "r",
        "parameters": {"heat": 2, "name": "é"},
        "sequence_id": "s",
        "sequence_end": True,
    }
    assert evaluate(client, code, **options) == ["r", {"heat": 2, "name": "é"}, "s", 2]
    for heat in 1, 1, 3:  # The server remembers the form of a request.
        assert evaluate(client, "json.loads(request.parameters())", parameters={"heat": heat}) == {
            "heat": heat
        }


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("pb_utils.serialize_byte_tensor(np.array([b'a', 12], object)).hex()", "0100000061020000003132"),
        ("[s.decode() for s in pb_utils.deserialize_bytes_tensor(b'\\1\\0\\0\\0a\\0\\0\\0\\0')]", ["a", ""]),
        (
            "[pb_utils.numpy_to_triton_type(t) for t in (bool, np.uint8, np.int64, np.float32, object)]",
            [1, 2, 9, 11, 13],
        ),
        (
            "pb_utils.triton_to_numpy_type(10) is pb_utils.triton_string_to_numpy('TYPE_FP16')",
            True,
        ),
        ("pb_utils.get_output_config_by_name(json.loads(self.args['model_config']), 'value')['dims']", [1]),
        (
            "[pb_utils.get_input_tensor_by_name(request, 'absent'), request.inputs()[0].shape()]",
            [None, [1, 1]],
        ),
        (
            "[pb_utils.is_model_ready(*each) for each in (['two'], ['two', '1'], ['two', '2'], ['no'])]",
            [True, True, False, False],
        ),
        ("values(call('scale', ['y'], x=np.ones((1, 4), np.float32)))", [[[2, 2, 2, 2]]]),
        (
            "[values(r) for r in call('doubled', ['y'], True, count=np.int32([2]))]",
            [[[[0] * 4]], [[[2] * 4]], []],
        ),
        ("sum(1 for _ in call('repeat', ['x'], True, count=np.int32([9]), width=np.int32([500_000])))", 10),
        ("values(next(call('repeat', ['x'], True, count=np.int32([10**9]))))", [[[0] * 4]]),
        ("call('no', ['y']).error().code() == pb_utils.TritonError.NOT_FOUND", True),
        (
            "call('scale', ['y'], x=np.ones(4)).error().message()",
            "Input 'x' takes FP32, but it came as FP64.",
        ),
        ("'exec(decoupled=True)' in call('repeat', ['x'], count=np.int32([1])).error().message()", True),
        ("values(call(b'scale', [b'y'], x=np.ones((1, 4), np.float32)))", [[[2, 2, 2, 2]]]),
        ("values(call(Name.SCALE, [Name.Y], x=np.ones((1, 4), np.float32)))", [[[2, 2, 2, 2]]]),
        (
            "pb_utils.InferenceResponse([pb_utils.Tensor(Name.VALUE, np.array(['1']))], None, {'n': Name.Y})",
            1,
        ),
        ("[pb_utils.is_model_ready(b'two', b'1'), pb_utils.TritonError(b'No.').message()]", [True, "No."]),
        ("__import__('sys').argv[1:]", []),
        ("'calls itself' in call('obedient', ['value']).error().message()", True),
    ],
)
def test_the_utilities_and_calls_to_other_models(server, rpc, code, value):
    assert evaluate(rpc, code) == value
    wait_until(lambda: is_idle(server))


def test_a_response_carries_its_parameters_and_may_come_through_the_sender(client):
    code = "request.get_response_sender().send(pb_utils.InferenceResponse(parameters={'hits': 3}), 1)"
    response = client.response(client.infer("obedient", client.inputs({"code": np.array([[code]], object)})))
    assert response["parameters"]["hits"] in (3, {"int64_param": "3"})


@pytest.mark.parametrize(
    ("code", "status", "complaint"),
    [
        ("1 / 0", "INTERNAL", "ZeroDivisionError: division by zero"),
        ("exit(4)", "INTERNAL", "SystemExit"),
        ("None", "INTERNAL", "dropped the request"),
        ("pb_utils.MetricFamily", "INTERNAL", r"triton_python_backend_utils\.MetricFamily is not supported"),
        (
            "exec('from triton_python_backend_utils import load_model')",
            "INTERNAL",
            "load_model.*not supported",
        ),
        ("pb_utils.Tensor('value', [1])", "INTERNAL", "takes a NumPy array"),
        (
            "pb_utils.InferenceResponse(error=pb_utils.TritonError('No.', pb_utils.TritonError.INVALID_ARG))",
            "INVALID_ARGUMENT",
            r"No\.",
        ),
    ],
)
def test_a_failure_reaches_its_client_in_the_models_words(rpc, code, status, complaint):
    with pytest.raises(InferenceServerException, match=rf"StatusCode\.{status}.*{complaint}"):
        evaluate(rpc, code)


@pytest.mark.parametrize("fault", ["1 / 0", "os._exit(1)"])
def test_waiting_requests_share_a_call_and_a_fault_fails_only_its_own(server, rpc, tmp_path, fault):
    codes = [f"[until(Path({str(tmp_path / 'go')!r}).exists)]", "1", fault, "len(requests)", "len(requests)"]
    with ThreadPoolExecutor(5) as threads:
        futures = []
        for code in codes:
            futures.append(threads.submit(evaluate, rpc, code))
            wait_until(lambda: metric(server, "tensorbind_pending_requests") == len(futures))
        (tmp_path / "go").touch()
    assert "Model 'obedient' failed" in str(futures.pop(2).exception())
    assert [future.result() for future in futures] == [[None], 1, 2, 2]


def test_a_model_that_holds_its_interpreter_holds_up_nothing_else(server, rpc):
    child = psutil.Process(evaluate(rpc, "os.getpid()"))
    with ThreadPoolExecutor(1) as threads:
        stuck = threads.submit(evaluate, rpc, "sum(range(10**15))")
        wait_until(
            lambda: child.status() == psutil.STATUS_RUNNING and metric(server, "tensorbind_pending_requests")
        )
        assert call(server, "/v2/health/ready").status == 200
        assert rpc.run("shout", {"text": np.array([["a"]], object)})["loud"] == b"A!"
        child.kill()
    assert "ended with status -9" in str(stuck.exception())
    assert evaluate(rpc, "1") == 1


def test_a_crash_is_noticed_although_the_model_has_forked_and_ends_its_children(rpc):
    child = psutil.Process(evaluate(rpc, "os.fork() or (time.sleep(60), os._exit(0))"))
    with pytest.raises(InferenceServerException, match="ended with status 1"):
        evaluate(rpc, "os._exit(1)", client_timeout=30)
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE, 10)


def test_steps_that_read_one_tensor_may_each_write_to_it(serve):
    code = """
import triton_python_backend_utils as pb_utils
class TritonPythonModel:
    def execute(self, requests):
        x, z = (tensor.as_numpy() for tensor in requests[0].inputs())
        x += 1
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x * z)])]
"""
    config = " ".join(
        f'{role} {{ name: "{name}" data_type: TYPE_INT32 dims: [1] }}'
        for role, name in (("input", "x"), ("input", "z"), ("output", "y"))
    )
    both = zoo.ensemble(
        {"count": "INT32 [1]"}, {"y": "INT32 [1]"}, ("m", {"x": "count", "z": "count"}, {"y": "y"})
    )
    files = {"m/1/model.py": code, "m/config.pbtxt": config, "both/config.pbtxt": both}
    server = serve(files, allow_python_models=True)
    assert call(server, "/v2/models/both/infer", json_request(count(3))).json()["outputs"][0]["data"] == [12]


def test_a_model_that_calls_others_loads_although_its_warm_up_cannot(serve, caplog):
    sample = b"[pb_utils.is_model_ready('a') or os._exit(1), call('a', ['y']).output_tensors()[0]]"
    warm_up = """instance_group { kind: KIND_AUTO }
        model_warmup { inputs { key: "code" value { dims: [1] input_data_file: "code" } } }"""
    files = OBEDIENT | {"a.onnx": zoo.scale(), "m/warmup/code": len(sample).to_bytes(4, "little") + sample}
    files["m/config.pbtxt"] += warm_up
    with Client("http", serve(files, allow_python_models=True)) as client:
        (group,) = evaluate(client, "json.loads(self.args['model_config'])['instance_group']", "m")
    assert (group["count"], group["kind"] == "KIND_AUTO") == (1, False)
    assert "no warm-up, as it calls other models" in caplog.text
    with pytest.raises(ModelError, match="model_warmup failed: ZeroDivisionError"):
        serve({"m/warmup/code": b"\3\0\0\0" + b"1/0"}, allow_python_models=True)


def test_a_model_sees_that_its_client_has_left(server, rpc, tmp_path):
    code = f"[Path({str(tmp_path / 'began')!r}).touch(), until(request.is_cancelled)]"
    waiting = rpc.async_infer(
        "obedient", rpc.inputs({"code": np.array([[code]], object)}), lambda result, error: None
    )
    wait_until((tmp_path / "began").exists)
    waiting.cancel()
    wait_until(lambda: is_idle(server))


@pytest.mark.parametrize(("model", "output", "factor"), [("repeat", "x", 1), ("doubled", "y", 2)])
def test_a_decoupled_model_streams_in_order_and_says_when_it_is_done(rpc, model, output, factor):
    assert rpc.plain("get_model_config", model)["model_transaction_policy"] == {"decoupled": True}
    with rpc.stream() as receive:
        rpc.send(model, count(0), "silent")
        rpc.send(model, count(50), "long", enable_empty_final_response=True)
        for number in range(50):
            request_id, is_final, arrays = receive()
            assert (request_id, is_final) == ("long", False)
            assert_array_equal(arrays[output], [[number * factor] * 4])
        assert receive() == ("long", True, {})
        for bad, complaint in (-1, "cannot count backwards"), (-2, "dropped the request"):
            rpc.send(model, count(bad))
            assert complaint in str(receive())


def test_an_endless_answer_holds_up_no_other_and_ends_with_its_stream(server, rpc):
    with rpc.stream() as receive:
        rpc.send("repeat", count(10**9), "endless")
        rpc.send("scale", {"x": np.ones((1, 4), np.float32)}, "quick")
        while (answer := receive())[0] != "quick":
            pass
        assert answer[1]
    wait_until(lambda: is_idle(server))


def test_an_endless_step_of_a_sequence_ends_with_its_stream(server, rpc):
    with rpc.stream() as receive:
        rpc.send("counted", count(10**9), sequence_id=9, sequence_start=True)
        assert list(receive()[2]) == ["x"]
    wait_until(lambda: is_idle(server), 10)


def test_a_decoupled_model_needs_a_stream(client):
    with pytest.raises(InferenceServerException, match=r"(501|UNIMPLEMENTED).*Call it on a gRPC stream"):
        client.run("repeat", count(1))


def test_a_client_that_reads_nothing_stops_its_model_and_is_given_up(serve):
    files = {
        f"repeat/{name}": (SOURCES / "repeat" / name).read_text() for name in ("config.pbtxt", "1/model.py")
    }
    server, done, most = (
        serve(files, allow_python_models=True, limits={"client_seconds": 0.4}),
        threading.Event(),
        0,
    )

    def requests():
        yield grpc_request("repeat", count(10**9, width=2**18))
        done.wait(60)

    with deaf_channel(server) as channel:
        deaf = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")(requests())
        wait_until(lambda: metric(server, "tensorbind_pending_requests"))
        while metric(server, "tensorbind_pending_requests"):
            most = max(most, metric(server, "tensorbind_pending_bytes"))
        assert 2**20 < most < 6 * 2**20
        done.set()
        with pytest.raises(Exception, match="not read within client_seconds"):
            list(deaf)
    wait_until(lambda: is_idle(server))


def test_a_sequence_stays_with_its_instance_and_a_crash_is_never_hidden(rpc):
    def step(sequence, size, **options):
        return rpc.run("counter", {"step": np.int32([size])}, sequence_id=sequence, **options)["total"].item()

    assert [step(n, n, sequence_start=True) for n in (1, 2, 3)] == [1, 2, 3]
    assert [step(n, 10) for n in (1, 2, 3)] == [11, 12, 13]
    with pytest.raises(InferenceServerException, match="status 3"):
        step(1, 0)
    with pytest.raises(InferenceServerException, match="lost the sequence's state"):
        step(3, 1)
    assert [step(2, 1), step(3, 5, sequence_start=True), step(3, 1)] == [13, 5, 6]
    with pytest.raises(InferenceServerException, match="fits UINT64"):
        step("name", 1, sequence_start=True)


@pytest.mark.parametrize(
    ("name", "config", "files"),
    [
        ("new", {"backend": "python"}, {"file:1/model.py": b""}),
        ("new", {"backend": "python", "default_model_filename": "code"}, {"file:1/code": b""}),
        ("two", {"backend": "python"}, None),
        ("obedient", {}, {"file:1/model.onnx": zoo.scale()}),
        ("obedient", {"default_model_filename": "words.py"}, None),
    ],
)
def test_an_upload_never_adds_replaces_or_configures_code(rpc, name, config, files):
    with pytest.raises(InferenceServerException, match="load request may not"):
        rpc.load_model(name, config=json.dumps(config), files=files)
    assert evaluate(rpc, "1") == 1


def test_a_reload_takes_the_new_code_and_finalizes_the_old(serve, tmp_path, caplog):
    caplog.set_level("INFO", "tensorbind.serving")
    server = serve(OBEDIENT, allow_python_models=True, poll_seconds=0.02)
    with Client("http", server) as client:
        old = evaluate(client, "os.getpid()", "m")
        zoo.write(tmp_path, {"m/1/words.py": "SUFFIX = 'new'"})
        wait_until(lambda: evaluate(client, "words.SUFFIX == 'new'", "m"))
        new = evaluate(client, "os.getpid()", "m")
    server.close()
    assert {path.name for path in tmp_path.glob("m/.f*")} == {f".finalized-{old}", f".finalized-{new}"}
    assert not any(map(psutil.pid_exists, (old, new)))
    assert not list(tmp_path.rglob("*.pyc"))
    assert caplog.text.count(r"first line\nsecond line") == 2


def test_code_runs_only_with_the_flag_and_from_the_repository(serve, tmp_path, tmp_path_factory):
    proof = tmp_path / ".ran"
    code = f"open({str(proof)!r}, 'w')"
    server = serve({"m/1/model.py": code, "good.onnx": zoo.scale()}, allow_model_control=True)
    assert call(server, "/v2/health/ready").status == 200
    assert "--allow-python-models" in call(server, "/v2/repository/models/m/load", b"").json()["error"]
    with pytest.raises(ModelError, match="--allow-python-models"):
        serve({"m/config.pbtxt": OBEDIENT["m/config.pbtxt"]})
    outside = (tmp_path / "m/1/model.py").rename(tmp_path_factory.mktemp("outside") / "model.py")
    (tmp_path / "m/1/model.py").symlink_to(outside)
    with pytest.raises(ModelError, match="outside the repository"):
        serve({}, allow_python_models=True)
    assert not proof.exists()


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("import absent_package", "No module named 'absent_package'"),
        ("class TritonPythonModel: pass", "with a method execute"),
        (
            "class TritonPythonModel:\n execute = print\n def initialize(self, _): raise KeyError('k')",
            "KeyError: 'k'",
        ),
    ],
)
def test_code_that_does_not_start_says_why_and_leaves_no_process(serve, code, complaint):
    before = psutil.Process().children()
    with pytest.raises(ModelError, match=f"Model 'm' cannot be served.*{complaint}"):
        serve(OBEDIENT | {"m/1/model.py": code}, allow_python_models=True)
    assert psutil.Process().children() == before
