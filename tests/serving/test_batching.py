import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from tests.serving import zoo
from tests.serving.clients import Client, X, call, connect, json_request, metric, on_the_wire, wait_until
from tests.support import graphs
from tests.support.random_graphs import assert_as_alone, awkward_sequences, model_of, random_model

ENCODER = {"m/model.onnx": zoo.encoder(), "m/tensorbind.toml": zoo.RAGGED_CONFIG}


def infer(protocol, server, arrays, **options):
    with Client(protocol, server) as client:
        return client.run("m", arrays, **options)


def gathered(gate, protocol, server, requests, options=None):
    """The futures of requests of which all but the first queued up behind the first."""
    futures = [
        gate.queue(
            server, infer, protocol, server, arrays, request_id=str(index), **(options or {}).get(index, {})
        )
        for index, arrays in enumerate(requests)
    ]
    gate.opened.set()
    return futures


def test_an_idle_model_runs_at_once_and_what_gathers_runs_together(gate, serve, protocol):
    server = serve({"m.onnx": zoo.scale()})
    inputs = [np.full((rows, 4), rows, np.float32) for rows in (1, 2, 3, 4)]
    for future, x in zip(gathered(gate, protocol, server, [{"x": x} for x in inputs]), inputs, strict=True):
        assert_array_equal(future.result()["y"], x * 2)
    assert gate.batches == [["0"], ["1", "2", "3"]]
    assert metric(server, "tensorbind_runs_total") == 2


def test_large_rows_are_joined_on_every_device(device, gate, serve):
    server = serve({"m.onnx": zoo.scale(shape=("batch", 20_000))}, device=device)
    inputs = [np.random.default_rng(rows).random((rows, 20_000), np.float32) for rows in (1, 2, 1)]
    for future, x in zip(gathered(gate, "grpc", server, [{"x": x} for x in inputs]), inputs, strict=True):
        assert_array_equal(future.result()["y"], x * 2)
    assert gate.batches == [["0"], ["1", "2"]]


def test_a_batch_holds_only_matching_shapes_up_to_the_limit(gate, serve):
    server = serve({"m.onnx": zoo.sum_and_difference()}, max_batch_size=4)
    shapes = [(1, 1), (2, 3), (2, 5), (2, 3), (1, 3), (9, 5)]
    requests = [
        {"a": np.full(shape, 5, np.int32), "b": np.full(shape, n, np.int32)} for n, shape in enumerate(shapes)
    ]
    futures = gathered(gate, "grpc", server, requests, {3: {"outputs": ["difference"]}})
    for future, request in zip(futures, requests, strict=True):
        assert_array_equal(future.result()["difference"], request["a"] - request["b"])
    assert list(futures[3].result()) == ["difference"]
    assert gate.batches == [["0"], ["1", "3"], ["2"], ["4"], ["5"]]


def test_a_request_that_broadcasts_its_rows_runs_alone(gate, serve):
    server = serve({"m.onnx": zoo.sum_and_difference()})
    one, two = np.array([[10]], np.int32), np.array([[1], [2]], np.int32)
    futures = gathered(
        gate, "http", server, [{"a": one, "b": one}, {"a": one, "b": two}, {"a": two, "b": one}]
    )
    assert [future.result()["sum"].tolist() for future in futures] == [[[20]], [[11], [12]], [[11], [12]]]
    assert gate.batches == [["0"], ["1"], ["2"]]


def test_one_bad_request_fails_alone(gate, serve, protocol):
    server = serve({"m.onnx": zoo.lookup()})
    futures = gathered(gate, protocol, server, [{"ids": np.array([id_])} for id_ in (0, 1, 2, 99, 4)])
    with pytest.raises(InferenceServerException, match="could not run on these inputs"):
        futures[3].result()
    for index in (0, 1, 2, 4):
        assert_array_equal(futures[index].result()["rows"], zoo.TABLE[[index]])
    assert gate.batches[1] == ["1", "2", "3", "4"]


def test_rows_that_depend_on_each_other_are_never_joined(gate, serve):
    server = serve({"m.onnx": zoo.centre()})
    for future in gathered(gate, "http", server, [{"x": X + shift} for shift in range(3)]):
        assert_array_equal(future.result()["y"], X - X.mean(axis=0))
    assert gate.batches == [["0"], ["1"], ["2"]]
    obstacle = call(server, "/v2/models/m/config").json()["parameters"]["batching_obstacle"]
    assert obstacle == {"string_value": "its ReduceMean node may mix rows"}


@pytest.mark.parametrize(
    ("model", "config", "setting", "joined"),
    [
        (zoo.centre, "max_batch_size: 8 dynamic_batching {}", "auto", True),
        (zoo.centre, "max_batch_size: 8", "auto", False),
        (zoo.centre, "", "on", True),
        (zoo.scale, "", "off", False),
    ],
)
def test_the_owner_may_vouch_for_the_rows_or_forbid_batches(gate, serve, model, config, setting, joined):
    server = serve({"m/1/model.onnx": model(), "m/config.pbtxt": config}, batching=setting)
    for future in gathered(gate, "http", server, [{"x": X}] * 3):
        future.result()
    assert len(gate.batches) == (2 if joined else 3)


HITS = "(float[n] x) => (float[n] y) { above = Greater(x, zero) y = Compress(x, above) }"


@pytest.mark.parametrize(
    ("config", "setting"), [("max_batch_size: 8 dynamic_batching {}", "auto"), ("", "on")]
)
def test_hits_are_never_dealt_out_by_counting_rows_whoever_vouches(gate, serve, config, setting):
    model = graphs.model(HITS, zero=np.float32(0))
    server = serve({"m/1/model.onnx": model, "m/config.pbtxt": config}, batching=setting)
    requests = [[1], [-1, 2], [3]]
    futures = gathered(gate, "http", server, [{"x": np.float32(each)} for each in requests])
    assert [future.result()["y"].tolist() for future in futures] == [[1], [2], [3]]
    assert len(gate.batches) == 3
    obstacle = call(server, "/v2/models/m/config").json()["parameters"]["batching_obstacle"]["string_value"]
    assert "first axis of output 'y'" in obstacle


@pytest.mark.parametrize("ragged", [False, True], ids=["one shape", "ragged"])
def test_random_models_answer_each_request_as_if_it_came_alone(gate, serve, ragged):
    config = 'model = "model.onnx"\n[ragged]\ninputs = ["x"]\nmask = "mask"\nrun_cost = 10000\n'
    models = {f"m{seed}": random_model(seed) for seed in range(1000, 1012)}
    models["resize"] = "linear resize", model_of(["linear resize"])
    files = {f"{name}/model.onnx": model for name, (_, model) in models.items()}
    server = serve(files | {f"{name}/tensorbind.toml": config for name in models if ragged})

    def ask(name, x):
        with Client("grpc", server) as client:
            feeds = {"x": x} if ragged else {"x": x[None], "mask": np.ones((1, len(x)), np.float32)}
            return client.run(name, feeds)

    for seed, (name, (message, model)) in enumerate(models.items()):
        data, session = (
            awkward_sequences(seed, [3, 1, 2, 3, 5, 5] if ragged else [3] * 6),
            graphs.session(model),
        )
        gate.opened.clear()
        futures = [gate.queue(server, ask, name, x) for x in data]
        gate.opened.set()
        for x, future in zip(data, futures, strict=True):
            answer = future.result()
            assert_as_alone(session, x, answer["tokens"].reshape(-1, 2), answer["pooled"][0], message)
    assert sum(len(batch) > 1 for batch in gate.batches) >= 7


def test_sequences_of_different_lengths_batch_without_padding(gate, serve, protocol):
    server = serve(ENCODER)
    groups = [[[1]], [[2, 3, 4]], [[5, 6], [7, 8, 9, 10]], [[11, 99]], [[12] * 9]]
    requests = [{"ids": np.concatenate(group)} for group in groups]
    requests[2]["ids.lod"] = np.array([0, 2, 6])
    futures = gathered(gate, protocol, server, requests)
    assert isinstance(futures[3].exception(), InferenceServerException)
    for index in (0, 1, 2, 4):
        tokens, pooled = zip(*map(zoo.encoded, groups[index]), strict=True)
        outputs = futures[index].result()
        assert_array_equal(outputs["tokens"], np.concatenate(tokens))
        assert_array_equal(outputs["pooled"], pooled)
        assert_array_equal(np.diff(outputs["tokens.lod"], prepend=0), [0, *map(len, tokens)])
    assert gate.batches[1] == ["1", "2", "3", "4"]


def test_sequences_are_joined_only_with_equal_shared_inputs(gate, serve):
    server = serve({**ENCODER, "m/model.onnx": zoo.encoder(with_gain=True)})
    gains = (1, 2, 3, 2)
    requests = [
        {"ids": np.arange(1 + n), "gain": np.full(2, gain, np.float32)} for n, gain in enumerate(gains)
    ]
    for future, request in zip(gathered(gate, "grpc", server, requests), requests, strict=True):
        assert_array_equal(future.result()["tokens"], zoo.encoded(request["ids"])[0] * request["gain"])
    assert gate.batches == [["0"], ["1", "3"], ["2"]]


def test_a_second_ragged_input_that_the_mask_does_not_cover_is_never_padded(gate, serve, protocol):
    config = 'model = "model.onnx"\n[ragged]\ninputs = ["x", "w"]\nmask = "mask"\npad_value = 0\n'
    server = serve({"m/model.onnx": zoo.two_means(), "m/tensorbind.toml": config})
    requests = [{"x": np.ones(3, np.float32), "w": np.full(length, 2, np.float32)} for length in (1, 2, 4)]
    for future in gathered(gate, protocol, server, requests):
        assert_array_equal(future.result()["y"], [[5]])
    assert gate.batches == [["0"], ["1", "2"]]


def test_a_ragged_model_shows_packed_tensors_and_their_offsets(server):
    metadata = call(server, "/v2/models/encoder").json()
    shapes = {tensor["name"]: tensor["shape"] for tensor in metadata["inputs"] + metadata["outputs"]}
    assert shapes == {"ids": [-1], "ids.lod": [-1], "tokens": [-1, 2], "tokens.lod": [-1], "pooled": [-1, 2]}


@pytest.mark.parametrize("offsets", [[], [0], [1, 3], [0, 2], [0, 4], [0, 2, 1, 3], [0, -(2**63), 3]])
def test_bad_offsets_are_refused(client, offsets):
    with pytest.raises(InferenceServerException, match="must rise from 0 to its 3 rows"):
        client.run("encoder", {"ids": np.arange(3), "ids.lod": np.array(offsets, np.int64)})


def test_urgent_requests_go_first(gate, serve, protocol):
    server = serve({"m.onnx": zoo.scale()}, batching="off")
    for future in gathered(gate, protocol, server, [{"x": X}] * 4, {2: {"priority": 2}, 3: {"priority": 1}}):
        future.result()
    assert gate.batches == [["0"], ["3"], ["2"], ["1"]]


def test_a_request_whose_timeout_passes_in_the_queue_never_runs(gate, serve, protocol):
    server = serve({"m.onnx": zoo.scale()})
    first = gate.queue(server, infer, protocol, server, {"x": X}, request_id="first")
    with pytest.raises(InferenceServerException, match="timeout expired"):
        infer(protocol, server, {"x": X}, timeout=1000)
    gate.opened.set()
    first.result()
    assert gate.batches == [["first"]]


def test_a_full_queue_answers_unavailable_and_loses_nothing(gate, serve, protocol):
    server = serve({"m.onnx": zoo.scale()}, limits={"max_queue": 2})
    futures = [gate.queue(server, infer, protocol, server, {"x": X}) for _ in range(3)]
    with pytest.raises(InferenceServerException, match="max_queue") as refusal:
        infer(protocol, server, {"x": X})
    assert refusal.value.status() in ("503", "StatusCode.UNAVAILABLE")
    gate.opened.set()
    for future in futures:
        assert_array_equal(future.result()["y"], X * 2)


@pytest.mark.parametrize("rows", [2, 20_000])
def test_a_client_that_leaves_gives_up_its_place(gate, serve, rows):
    server = serve({"m.onnx": zoo.scale()})
    first = gate.queue(server, infer, "http", server, {"x": X}, request_id="first")
    body = np.zeros((rows, 4), np.float32).tobytes()
    with connect(server) as leaving, Client("grpc", server) as client:
        leaving.sendall(on_the_wire("/v2/models/m/infer", body, {"Inference-Header-Content-Length": 0}))
        cancelled = client.async_infer("m", client.inputs({"x": X}), lambda result, error: None)
        wait_until(lambda: metric(server, "tensorbind_pending_requests") == 3)
        cancelled.cancel()
    wait_until(lambda: metric(server, "tensorbind_pending_requests") == 1)
    gate.opened.set()
    first.result()
    assert gate.batches == [["first"]]
    wait_until(lambda: metric(server, "tensorbind_pending_bytes") == 0)


def test_instances_run_side_by_side(gate, serve):
    server = serve(
        {"m/1/model.onnx": zoo.scale(), "m/config.pbtxt": "instance_group { count: 2 kind: KIND_CPU }"}
    )
    futures = [
        gate.queue(server, call, server, "/v2/models/m/infer", json_request({"x": X})) for _ in range(2)
    ]
    wait_until(lambda: len(gate.batches) == 2)
    gate.opened.set()
    assert [future.result().status for future in futures] == [200, 200]
