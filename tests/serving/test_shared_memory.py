import base64
import ctypes
import os
import secrets
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from starlette.testclient import TestClient
from tritonclient.utils import InferenceServerException, serialize_byte_tensor, shared_memory

from tensorbind import Tensor
from tensorbind.serving import create_app, start_server
from tests.serving import zoo
from tests.serving.clients import Client, X, call, wait_until
from tests.serving.processes import ServerProcess


@pytest.fixture(scope="module")
def sharing(zoo_folder):
    with start_server(zoo_folder, http_port=0, grpc_port=0, allow_shared_memory=True) as running:
        yield running


@pytest.fixture
def local(protocol, sharing):
    with Client(protocol, sharing) as client:
        yield client
        client.unregister_system_shared_memory()


@contextmanager
def new_path():
    path = Path("/dev/shm", f"tensorbind-test-{secrets.token_hex(6)}")
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@pytest.fixture
def segment():
    """256 bytes, with X at byte 3."""
    with new_path() as path:
        path.write_bytes((bytes(3) + X.tobytes()).ljust(256, b"\0"))
        yield path


def infer(client, source=("r", 32, 0), target=("r", 32, 100), model="scale"):
    """Each place is a region, a size and an offset."""
    x, y = client.module.InferInput("x", X.shape, "FP32"), client.module.InferRequestedOutput("y")
    x.set_shared_memory(*source)
    y.set_shared_memory(*target)
    return client.infer(model, [x], outputs=[y])


def is_open(path):
    return any(os.path.realpath(link) == str(path) for link in Path("/proc/self/fd").iterdir())


def test_it_is_off_by_default(client, segment):
    client.unregister_system_shared_memory()
    client.unregister_cuda_shared_memory()
    assert client.plain("get_system_shared_memory_status") == []
    with pytest.raises(InferenceServerException, match="--allow-shared-memory"):
        client.register_system_shared_memory("r", segment.name, 64)
    with pytest.raises(InferenceServerException, match="--allow-shared-memory"):
        infer(client)


def test_it_is_for_clients_on_loopback(zoo_folder):
    app = create_app(zoo_folder / "scale.onnx", allow_shared_memory=True)
    with TestClient(app, client=("192.0.2.1", 1)) as remote:  # In process: nothing is sent anywhere.
        answer = remote.get("/v2/systemsharedmemory/status")
    assert (answer.status_code, "loopback" in answer.text) == (403, True)


def test_tritons_own_regions_carry_inputs_and_outputs(local):
    with new_path() as path:
        region = shared_memory.create_shared_memory_region("r", f"/{path.name}", 200)
        shared_memory.set_shared_memory_region(region, [X])
        local.register_system_shared_memory("r", f"/{path.name}", 200)
        (status,) = local.plain("get_system_shared_memory_status")
        (output,) = local.response(infer(local, target=("r", 64, 100)))["outputs"]
        result = shared_memory.get_contents_as_numpy(region, np.float32, X.shape, offset=100).copy()
        shared_memory.destroy_shared_memory_region(region)
    assert_array_equal(result, X * 2)
    assert (status["name"], status["key"], int(status["byte_size"])) == ("r", f"/{path.name}", 200)
    assert list(map(int, output["shape"])) == [2, 4]


def test_offsets_need_no_alignment_and_nothing_else_is_written(local, segment):
    expected = bytearray(segment.read_bytes())
    expected[103:135] = (X * 2).tobytes()
    local.register_system_shared_memory("r", segment.name, 200, offset=3)
    infer(local)
    assert segment.read_bytes() == expected


def test_shared_and_sent_tensors_mix(local, segment):
    a, b = np.array([[5, 7]], np.int32), np.array([[1, 2]], np.int32)
    segment.write_bytes(a.tobytes() + bytes(8))
    local.register_system_shared_memory("r", segment.name, 16)
    shared = local.module.InferInput("a", a.shape, "INT32").set_shared_memory("r", 8)
    asked = [local.module.InferRequestedOutput(name) for name in ("sum", "difference")]
    asked[0].set_shared_memory("r", 8, 8)
    result = local.infer("two", [shared, *local.inputs({"b": b})], outputs=asked)
    assert_array_equal(result.as_numpy("difference"), a - b)
    assert segment.read_bytes()[8:] == (a + b).tobytes()


def test_strings_in_shared_memory_are_checked(local, segment):
    words = np.array([b"one", b"three"], object)
    segment.write_bytes(serialize_byte_tensor(words).item())
    local.register_system_shared_memory("r", segment.name, 16)
    tensor = local.module.InferInput("in_x", [2], "BYTES").set_shared_memory("r", 16)
    assert_array_equal(local.infer("text", [tensor]).as_numpy("out_x"), words)
    segment.write_bytes(b"\xff" * 16)
    with pytest.raises(InferenceServerException, match="end inside string 0"):
        local.infer("text", [tensor])


@pytest.mark.parametrize(
    "key", ["", "///", "a/b", "..", "../shm/{name}", "{name}-absent", "{name}\0", "n" * 300]
)
def test_a_key_must_name_a_shared_memory_object(local, segment, key):
    with pytest.raises(InferenceServerException, match=r"Key .* (must be the name|names no shared memory)"):
        local.register_system_shared_memory("r", key.format(name=segment.name), 8)


def test_links_and_pipes_are_not_followed(local, segment):
    with new_path() as link, new_path() as pipe:
        link.symlink_to(segment)
        os.mkfifo(pipe)
        for path in (link, pipe):
            with pytest.raises(InferenceServerException, match="names no shared memory"):
                local.register_system_shared_memory("r", path.name, 0)


@pytest.mark.parametrize(("size", "offset"), [(257, 0), (1, 256), (2**64 - 1, 2), (2, 2**64 - 1)])
def test_a_region_must_lie_inside_its_memory(local, segment, size, offset):
    with pytest.raises(InferenceServerException, match="past the end of its memory"):
        local.register_system_shared_memory("r", segment.name, size, offset)
    assert local.plain("get_system_shared_memory_status") == []


@pytest.mark.parametrize(
    "numbers", [{"byte_size": -1}, {"byte_size": 8, "offset": -4}, {"byte_size": 1.5}, {}]
)
def test_sizes_and_offsets_are_whole_and_not_negative(sharing, segment, numbers):
    answer = call(sharing, "/v2/systemsharedmemory/region/r/register", {"key": segment.name, **numbers})
    assert (answer.status, "whole number from 0 up" in answer.json()["error"]) == (400, True)


@pytest.mark.parametrize(
    ("places", "complaint"),
    [
        ({"source": ("other", 32, 0)}, "Register that first"),
        ({"source": ("r", 32, 169)}, "would end at byte 201"),
        ({"source": ("r", 32, 2**63 - 1)}, "would end at byte"),
        ({"source": ("r", 32, -4)}, "whole number from 0 up"),
        ({"source": ("r", 28, 0)}, "takes 32 bytes"),
        ({"target": ("r", 32, 169)}, "would end at byte 201"),
        ({"target": ("r", 31, 100)}, "takes 32 bytes, but its shared_memory_byte_size is 31"),
    ],
)
def test_each_use_must_lie_inside_the_region(local, segment, places, complaint):
    before = segment.read_bytes()
    local.register_system_shared_memory("r", segment.name, 200)
    with pytest.raises(InferenceServerException, match=complaint):
        infer(local, **places)
    assert segment.read_bytes() == before


@pytest.mark.parametrize("size", [0, 64])
def test_memory_that_shrinks_fails_the_request_and_not_the_server(local, segment, size):
    local.register_system_shared_memory("r", segment.name, 200)
    os.truncate(segment, size)
    with pytest.raises(InferenceServerException, match="has shrunk"):
        infer(local)
    assert segment.stat().st_size == size


def test_names_are_unique_across_both_kinds_and_bounded(serve, segment):
    server = serve({"m.onnx": zoo.scale()}, allow_shared_memory=True, limits={"max_regions": 1})
    with Client("grpc", server) as client:
        client.register_system_shared_memory("r", segment.name, 8)
        with pytest.raises(InferenceServerException, match="ALREADY_EXISTS"):
            client.register_cuda_shared_memory("r", base64.b64encode(bytes(64)), 0, 8)
        with pytest.raises(InferenceServerException, match="max_regions"):
            client.register_system_shared_memory("s", segment.name, 8)
        client.unregister_cuda_shared_memory()
        assert len(client.plain("get_system_shared_memory_status", "r")) == 1


def test_a_region_outlasts_unregistering_until_its_requests_are_done(gate, serve, segment):
    server = serve({"scale.onnx": zoo.scale()}, allow_shared_memory=True)
    with Client("grpc", server) as client:
        client.register_system_shared_memory("r", segment.name, 200, offset=3)
        running = gate.queue(server, infer, client)
        client.unregister_system_shared_memory("r")
        assert is_open(segment)
        gate.opened.set()
        running.result()
    assert segment.read_bytes()[103:135] == (X * 2).tobytes()
    wait_until(lambda: not is_open(segment))


@pytest.mark.parametrize("model_device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("offset", [64, 65, 68])
def test_cuda_memory_carries_inputs_and_outputs(mock, serve, protocol, model_device, offset):
    memory = Tensor(None, np.uint8, "cuda:0")
    memory.copy_from_cpu(np.frombuffer((bytes(offset) + X.tobytes()).ljust(256, b"\0"), np.uint8))
    mock.advance()
    handle = base64.b64encode(mock.export_ipc(memory.data_ptr()))
    server = serve({"scale.onnx": zoo.scale()}, allow_shared_memory=True, device=model_device)
    with Client(protocol, server) as client:
        with pytest.raises(InferenceServerException, match="past the end of its memory"):
            client.register_cuda_shared_memory("r", handle, 0, 1 << 30)
        client.register_cuda_shared_memory("r", handle, 0, 256)
        mock.reset_counts()
        infer(client, ("r", 32, offset), ("r", 32, 2 * offset))
        through_host = mock.copied()["d2h"] + mock.copied()["h2d"]
        # Read without waiting, as another process would.
        result = mock.array(memory.data_ptr(), (256,), np.uint8)[2 * offset :][:32].tobytes()
        assert [each["name"] for each in client.plain("get_cuda_shared_memory_status")] == ["r"]
    assert result == (X * 2).tobytes()
    assert (through_host == 0) == (model_device != "cpu" and offset != 65)


def test_a_bad_cuda_handle_is_refused(mock, local):
    with pytest.raises(InferenceServerException, match="has 64 bytes"):
        local.register_cuda_shared_memory("r", base64.b64encode(b"short"), 0, 8)
    with pytest.raises(InferenceServerException, match="cannot be opened on device 0"):
        local.register_cuda_shared_memory("r", base64.b64encode(bytes(64)), 0, 8)


@pytest.mark.card
def test_cuda_memory_crosses_to_another_process(tmp_path, protocol):
    from cuda.bindings import driver

    def checked(status, *values):
        assert status == driver.CUresult.CUDA_SUCCESS
        return values[0] if values else None

    checked(*driver.cuInit(0))
    checked(*driver.cuCtxSetCurrent(checked(*driver.cuDevicePrimaryCtxRetain(0))))
    memory, result = checked(*driver.cuMemAlloc(256)), np.zeros_like(X)
    checked(*driver.cuMemcpyHtoD(memory, X.ctypes.data, X.nbytes))
    checked(*driver.cuCtxSynchronize())
    handle = checked(*driver.cuIpcGetMemHandle(memory))
    folder = zoo.write(tmp_path, {"scale.onnx": zoo.scale()})
    with (
        ServerProcess(folder, "--allow-shared-memory", "--device", "cuda") as server,
        Client(protocol, server) as client,
    ):
        client.register_cuda_shared_memory(
            "r", base64.b64encode(ctypes.string_at(handle.getPtr(), 64)), 0, 256
        )
        infer(client)
        checked(*driver.cuMemcpyDtoH(result.ctypes.data, int(memory) + 100, X.nbytes))
    checked(*driver.cuMemFree(memory))
    assert_array_equal(result, X * 2)
