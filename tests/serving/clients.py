"""Stock Triton clients behind one face, and plain HTTP for what they refuse to send."""

import http.client
import json
import queue
import socket
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

import grpc
import numpy as np
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

SERVICE = "/inference.GRPCInferenceService"
X = np.arange(8, dtype=np.float32).reshape(2, 4)


class Client:
    """Calls that it lacks go to the stock client."""

    def __init__(self, protocol, server, **options):
        self.protocol = protocol
        self.module = getattr(tritonclient, protocol)
        address = server.http_address() if protocol == "http" else server.grpc_address()
        self.stock = self.module.InferenceServerClient(address, **options)

    def __getattr__(self, name):
        return getattr(self.stock, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stock.close()

    def inputs(self, arrays, **options):
        return [
            self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
                array, **options
            )
            for name, array in arrays.items()
        ]

    def run(self, model, arrays, outputs=None, **options):
        """The outputs by name."""
        asked = outputs and [self.module.InferRequestedOutput(name) for name in outputs]
        return self.arrays(self.stock.infer(model, self.inputs(arrays), outputs=asked, **options))

    @contextmanager
    def stream(self):
        """A function for a gRPC stream's next response: an error, or its id, finality and outputs."""
        answers = queue.Queue()

        def receive(result, error):
            if error is None:
                message = result.get_response()
                arrays = {output.name: result.as_numpy(output.name) for output in message.outputs}
                result = message.id, message.parameters["triton_final_response"].bool_param, arrays
            answers.put(error or result)

        self.stock.start_stream(receive)
        try:
            yield lambda: answers.get(timeout=60)
        finally:
            self.stock.stop_stream(cancel_requests=True)

    def send(self, model, arrays, request_id="", **options):
        self.stock.async_stream_infer(model, self.inputs(arrays), request_id=request_id, **options)

    def arrays(self, result):
        return {each["name"]: result.as_numpy(each["name"]) for each in self.response(result)["outputs"]}

    def response(self, result):
        return result.get_response() if self.protocol == "http" else result.get_response(as_json=True)

    def plain(self, call, *arguments):
        """A call's result as JSON, without the wrapper that gRPC puts around it."""
        if self.protocol == "http":
            return getattr(self.stock, call)(*arguments)
        result = getattr(self.stock, call)(*arguments, as_json=True)
        if call.endswith("memory_status"):
            return list(result.get("regions", {}).values())
        return result.get("models", []) if call.endswith("index") else result.get("config", result)


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


def call(server, path, body=None, headers=None, method=None):
    """One request on a connection of its own. A dict is sent as JSON."""
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    with closing(http.client.HTTPConnection(server.http_address(), timeout=60)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())


def json_request(arrays, **members):
    inputs = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": np_to_triton_dtype(array.dtype),
            "data": array.ravel().tolist(),
        }
        for name, array in arrays.items()
    ]
    return {"inputs": inputs, **members}


def binary_request(name, array):
    """The body and headers for one binary input, answered in binary."""
    entry = {"name": name, "shape": array.shape, "datatype": np_to_triton_dtype(array.dtype)}
    entry["parameters"] = {"binary_data_size": array.nbytes}
    head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    return head + array.tobytes(), {"Inference-Header-Content-Length": str(len(head))}


def binary_part(answer):
    return np.frombuffer(answer.body[int(answer.headers["Inference-Header-Content-Length"]) :], np.float32)


def on_the_wire(path, body, headers=None):
    fields = {"Host": "localhost", "Content-Length": len(body), **(headers or {})}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


@contextmanager
def deaf_channel(server):
    """A gRPC channel that takes next to nothing of an answer until it is read."""
    options = {
        "grpc.http2.bdp_probe": 0,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.max_receive_message_length": -1,
    }
    with grpc.insecure_channel(server.grpc_address(), list(options.items())) as channel:
        yield channel


def grpc_request(model, arrays):
    message = service_pb2.ModelInferRequest(model_name=model)
    for name, array in arrays.items():
        message.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        message.raw_input_contents.append(array.tobytes())
    return message.SerializeToString()


def connect(server):
    host, _, port = server.http_address().rpartition(":")
    return socket.create_connection((host, int(port)), timeout=60)


def read_answer(stream):
    """The next response from `socket.makefile("rb")`."""
    status = int(stream.readline().split()[1])
    headers = http.client.parse_headers(stream)
    return Answer(status, headers, stream.read(int(headers.get("content-length", 0))))


def metric(server, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(call(server, "/metrics").body.decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.005)
