import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from tensorbind.errors import ModelError
from tensorbind.memory.storage import address_of
from tensorbind.serving.scheduling.execution import BatchRunner
from tensorbind.tensor import Tensor
from tests.serving import zoo
from tests.serving.clients import Client, X, call, json_request, metric, wait_until
from tests.serving.test_batching import gathered, infer

ROWS = "FP32 [-1, 4]"
FIRST, SECOND = ("a", {"x": "x"}, {"y": "inner"}), ("b", {"x": "inner"}, {"y": "y"})
STEPS = {"a/1/model.onnx": zoo.scale(2), "b/1/model.onnx": zoo.scale(3)}


def chain(*steps, x=ROWS, y=ROWS, name="m"):
    return {f"{name}/config.pbtxt": zoo.ensemble({"x": x}, {"y": y}, *steps)}


def factor(server, model="m"):
    answer = call(server, f"/v2/models/{model}/infer", json_request({"x": np.ones((1, 4), np.float32)}))
    return answer.json()["outputs"][0]["data"][0] if answer.status == 200 else answer.status


def control(server, action, model):
    return call(server, f"/v2/repository/models/{model}/{action}", b"")


def test_a_request_passes_through_steps_in_any_order_and_through_other_ensembles(serve, protocol):
    outer = chain(("m", {"x": "x"}, {"y": "inner"}), SECOND, x="FP32 [4]", y="FP32 [4]", name="all")
    server = serve(STEPS | chain(SECOND, FIRST) | outer)
    with Client(protocol, server) as client:
        assert_array_equal(client.run("m", {"x": X})["y"], X * 6)
        assert_array_equal(client.run("all", {"x": X[0]})["y"], X[0] * 18, strict=True)
        assert client.plain("get_model_metadata", "m")["platform"] == "ensemble"
        asked = [client.module.InferRequestedOutput("y", class_count=1)]
        assert client.infer("all", client.inputs({"x": X[0]}), outputs=asked).as_numpy("y") == b"54.000000:3"
    assert metric(server, "tensorbind_request_seconds_count", model="m") == 3


def test_steps_batch_across_requests_and_a_failure_names_its_step(gate, serve):
    config = zoo.ensemble(
        {"ids": "INT64 [-1]"}, {"y": "FP32 [-1, 2]"}, ("a", {"ids": "ids"}, {"rows": "inner"}), SECOND
    )
    server = serve({"a.onnx": zoo.lookup(), "b.onnx": zoo.scale(3, ("batch", 2)), "m/config.pbtxt": config})
    futures = []
    for number, index in enumerate((0, 1, 99, 3), 1):
        futures.append(
            gate.queue(server, infer, "grpc", server, {"ids": np.array([index])}, request_id=str(index))
        )
        wait_until(lambda number=number: metric(server, "tensorbind_pending_requests", model="a") == number)
    gate.opened.set()
    assert "Step 1 ('a') failed. The model could not run" in str(futures.pop(2).exception())
    assert_array_equal([future.result()["y"][0] for future in futures], zoo.TABLE[[0, 1, 3]] * 3)
    assert ["1", "99", "3"] in gate.batches


def test_branches_run_side_by_side_and_only_those_that_are_needed(gate, serve):
    config = zoo.ensemble({"x": ROWS}, {"inner": ROWS, "y": ROWS}, FIRST, ("b", {"x": "x"}, {"y": "y"}))
    server = serve(STEPS | {"m/config.pbtxt": config})
    both = gate.queue(server, infer, "http", server, {"x": X})
    wait_until(lambda: len(gate.batches) == 2)
    gate.opened.set()
    assert_array_equal([both.result()["inner"], both.result()["y"]], [X * 2, X * 3])
    assert list(infer("http", server, {"x": X}, outputs=["y"])) == ["y"]
    assert len(gate.batches) == 3


@pytest.mark.parametrize("requests", [1, 4])
def test_tensors_pass_between_steps_with_no_copy(device, gate, serve, monkeypatch, requests):
    made, read, rows = [], [], ("batch", 20_000)
    answer_one, answer_all = BatchRunner._answer_one, BatchRunner._answer_all

    def watched(answer):
        def note(self, predictor, jobs):
            x, y = predictor.get_input_handle("x"), predictor.get_output_handle("y")
            if self._name == "a":
                made.append((y.data(), y.data_ptr()))
            else:
                read.append(
                    (x.data_ptr(), [job.inputs["x"] for job in (jobs if type(jobs) is list else [jobs])])
                )
            answer(self, predictor, jobs)

        return note

    monkeypatch.setattr(BatchRunner, "_answer_one", watched(answer_one))
    monkeypatch.setattr(BatchRunner, "_answer_all", watched(answer_all))
    files = {"a.onnx": zoo.scale(2, rows), "b.onnx": zoo.scale(3, rows)}
    server = serve(files | chain(FIRST, SECOND, x="FP32 [-1, -1]", y="FP32 [-1, -1]"), device=device)
    inputs = [np.random.default_rng(n).random((1, 20_000), np.float32) for n in range(requests)]
    for future, x in zip(gathered(gate, "grpc", server, [{"x": x} for x in inputs]), inputs, strict=True):
        assert_array_equal(future.result()["y"], x * 2 * 3)
    for bound, given in read:
        assert all(isinstance(each, np.ndarray if device == "cpu" else Tensor) for each in given)
        first = address_of(given[0]) if device == "cpu" else given[0].data_ptr()
        assert any(start <= first < start + 80_000 * len(result) for result, start in made)
        assert bound == first or len(given) > 1


def test_steps_on_different_devices_pass_their_tensors(cuda_device, gate, serve):
    files = STEPS | {"c.onnx": zoo.scale(5), "b/config.pbtxt": "instance_group { kind: KIND_CPU }"}
    steps = FIRST, ("b", {"x": "inner"}, {"y": "later"}), ("c", {"x": "later"}, {"y": "y"})
    server = serve(files | chain(*steps), device=cuda_device)
    for n, future in enumerate(gathered(gate, "http", server, [{"x": X + n} for n in range(4)])):
        assert_array_equal(future.result()["y"], (X + n) * 30)


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        (chain(FIRST, ("c", {"x": "inner"}, {"y": "y"})), r"Step 2 \('c'\) has no model to run"),
        (chain(("a@7", *FIRST[1:]), SECOND), r"Step 1 \('a'\).*no version '7'"),
        (chain(("a", {"x": "y"}, {"y": "inner"}), SECOND), r"cycle: Step . \('.'\) > Step"),
        (chain(("m", {"x": "x"}, {"y": "y"})), r"Step 1 \('m'\) closes a cycle"),
        (chain(("n", {"x": "x"}, {"y": "y"})) | chain(("m", {"x": "x"}, {"y": "y"}), name="n"), "m > n > m"),
        (chain(FIRST, SECOND, x="INT32 [-1, 4]"), r"INT32, but input 'x' of Step 1 \('a'\) is FP32"),
        (chain(FIRST, SECOND, y="FP64 [-1, 4]"), r"Step 2 \('b'\) gives 'y' as FP32.*FP64"),
        (chain(FIRST, SECOND, x="FP32 [-1, 5]"), r"\[-1, 5\], but input 'x' of Step 1"),
        (chain(FIRST, ("b", {"x": "iner"}, {"y": "y"})), r"Step 2 \('b'\) reads 'iner'.*'inner'"),
        (chain(FIRST, ("b", {"z": "inner"}, {"y": "y"})), r"Step 2 \('b'\) maps the input 'z'"),
        (chain(FIRST, ("b", {}, {"y": "y"})), r"Step 2 \('b'\) needs the input 'x'"),
        (chain(FIRST, ("b", {"x": "x"}, {"y": "inner"})), r"Step 2 \('b'\) makes 'inner', which Step 1"),
        (chain(FIRST), "No step makes the output 'y'"),
        (chain(), "1 to 1,024 steps"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_an_ensemble_that_does_not_fit_fails_at_load_and_names_the_step(serve, files, complaint):
    with pytest.raises(ModelError, match=complaint):
        serve(STEPS | files)


def test_reloading_a_step_under_load_fails_no_request(serve, tmp_path):
    server, done = serve(STEPS | chain(FIRST, SECOND), allow_model_control=True), threading.Event()

    def load():
        return [factor(server) for _ in iter(done.is_set, True)]

    with ThreadPoolExecutor(3) as threads:
        loads = [threads.submit(load) for _ in range(3)]
        try:
            for version in (4, 5, 6):
                zoo.write(tmp_path, {f"b/{version}/model.onnx": zoo.scale(version)})
                assert [control(server, "load", name).status for name in "bam"] == [200] * 3
                assert factor(server) == 2 * version
        finally:
            done.set()
    for future in loads:
        assert future.result() == sorted(future.result())
        assert set(future.result()) <= {6, 8, 10, 12}


def test_an_ensemble_keeps_a_step_whose_new_version_does_not_fit(serve, tmp_path, caplog):
    caplog.set_level("INFO", "tensorbind.serving")
    server = serve(STEPS | chain(FIRST, ("b@1", *SECOND[1:])), poll_seconds=0.02)
    zoo.write(tmp_path, {"b/2/model.onnx": zoo.scale(5)})
    wait_until(lambda: factor(server, "b") == 5)
    assert factor(server) == 6
    assert "keeps its old steps" in caplog.text
    zoo.write(tmp_path, chain(FIRST, SECOND))
    wait_until(lambda: factor(server) == 10)
    wait_until(lambda: "model unloaded {'model': 'b', 'version': '1'}" in caplog.text)


def test_an_ensemble_brings_its_steps_and_comes_and_goes_with_them(serve, tmp_path):
    files = (
        STEPS
        | chain(FIRST, SECOND)
        | chain(("m", {"x": "x"}, {"y": "y"}), name="all")
        | {"other.onnx": b"broken"}
    )
    server = serve(files, models=["all"], allow_model_control=True, allow_model_upload=True)
    assert (factor(server, "all"), factor(server, "other"), call(server, "/v2/health/ready").status) == (
        6,
        404,
        200,
    )
    control(server, "unload", "b")
    assert (factor(server), factor(server, "all"), factor(server, "a")) == (503, 503, 2)
    control(server, "load", "b")
    assert factor(server, "all") == 6
    for name in "all", "m", "b":
        control(server, "unload", name)
    assert (control(server, "load", "all").status, factor(server, "all")) == (200, 6)
    config = call(server, "/v2/models/all/config").json() | {"name": "b"}
    answer = call(server, "/v2/repository/models/b/load", {"parameters": {"config": json.dumps(config)}})
    assert "closes a cycle" in answer.json()["error"]
    assert factor(server, "all") == 6


def test_a_sequence_passes_through_in_order_and_outlives_a_reload_of_its_step(serve, tmp_path):
    steps = ("total", {"id": "id"}, {"y": "inner"}), SECOND
    files = {
        "total/1/model.onnx": zoo.accumulator(),
        "total/tensorbind.toml": zoo.STATE_CONFIG,
        "b.onnx": zoo.scale(3, (1,)),
        "m/config.pbtxt": zoo.ensemble({"id": "INT64 [1]"}, {"y": "FP32 [1]"}, *steps),
    }
    server, one = serve(files, allow_model_control=True), {"id": np.array([1])}
    with Client("grpc", server) as client, client.stream() as receive:
        for number in range(20):
            client.send("m", one, sequence_id=1, sequence_start=not number)
        assert [receive()[2]["y"].item() for _ in range(20)] == list(range(6, 126, 6))
        zoo.write(tmp_path, {"total/2/model.onnx": zoo.accumulator(100)})
        client.load_model("total")
        assert client.run("m", one, sequence_id=1, sequence_end=True)["y"] == 126
        assert client.run("m", one, sequence_id=1, sequence_start=True)["y"] == 600
        with pytest.raises(InferenceServerException, match="needs a sequence_id"):
            client.run("m", one)


def test_a_client_that_leaves_gives_up_its_place_in_the_step(gate, serve):
    server = serve(STEPS | chain(FIRST, SECOND))
    first = gate.queue(server, infer, "http", server, {"x": X}, request_id="first")
    with Client("grpc", server) as client:
        leaving = client.async_infer("m", client.inputs({"x": X}), lambda result, error: None)
        wait_until(lambda: metric(server, "tensorbind_pending_requests") == 4)
        leaving.cancel()
        wait_until(lambda: metric(server, "tensorbind_pending_requests") == 2)
    gate.opened.set()
    assert_array_equal(first.result()["y"], X * 6)
    assert gate.batches == [["first"], ["first"]]


def test_an_output_has_the_labels_of_the_step_that_makes_it(serve, tmp_path):
    labelled = {"b/config.pbtxt": 'output { name: "y" label_filename: "names" }', "b/names": "p\nq\nr\ns"}
    outer = chain(("m", {"x": "x"}, {"y": "y"}), x="FP32 [4]", y="FP32 [4]", name="all")
    server = serve(STEPS | labelled | chain(FIRST, SECOND) | outer, allow_model_control=True)
    with Client("http", server) as client:
        asked = [client.module.InferRequestedOutput("y", class_count=1)]
        for label in b"s", b"new":
            best = client.infer("all", client.inputs({"x": X[0]}), outputs=asked).as_numpy("y")
            assert best == b"18.000000:3:" + label
            zoo.write(tmp_path, {"b/names": "p\nq\nr\nnew"})
            client.load_model("b")


def test_a_failure_says_if_the_state_has_moved_on(serve):
    steps = ("total", {"id": "id"}, {"y": "y"}), ("look", {"ids": "row"}, {"rows": "rows"})
    tensors = {"id": "INT64 [1]", "row": "INT64 [1]"}, {"y": "FP32 [1]", "rows": "FP32 [-1, 2]"}
    files = {"total/model.onnx": zoo.accumulator(), "total/tensorbind.toml": zoo.STATE_CONFIG}
    server = serve(files | {"look.onnx": zoo.lookup(), "m/config.pbtxt": zoo.ensemble(*tensors, *steps)})

    def step(index, row, **options):
        body = json_request({"id": np.array([index]), "row": np.array([row])})
        answer = call(
            server, "/v2/models/m/infer", body | {"parameters": {"sequence_id": 1, **options}}
        ).json()
        return answer.get("error") or answer["outputs"][0]["data"]

    assert step(1, 0, sequence_start=True) == [2]
    assert "do not send it again" not in step(99, 0)
    assert "Step 1 ('total') has taken the request into its state, so do not send it again" in step(1, 99)
    assert step(1, 0) == [6]
