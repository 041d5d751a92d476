"""KServe on loopback with its logs off. Arguments: the folder of models, the HTTP port and the gRPC port."""

import asyncio
import logging
import os
import sys
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import grpc.aio
import kserve
import onnxruntime
import uvicorn
from plain_ranking import Ranker


class OnnxModel(kserve.Model):
    def __init__(self, path: Path) -> None:
        super().__init__(path.stem)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.ready = True

    async def predict(self, payload: kserve.InferRequest, headers: Any = None) -> kserve.InferResponse:
        (y,) = self.session.run(None, {"x": payload.inputs[0].as_numpy()})
        output = kserve.InferOutput("y", list(y.shape), "FP32")
        output.set_data_from_numpy(y, binary_data=payload.use_binary_outputs or payload.from_grpc)
        return kserve.InferResponse(
            payload.id or "0", self.name, [output], use_binary_outputs=payload.use_binary_outputs
        )


class Search(kserve.Model):
    def __init__(self, export: Path) -> None:
        super().__init__(export.name)
        self.rank = Ranker(export)
        self.ready = True

    async def predict(self, payload: kserve.InferRequest, headers: Any = None) -> kserve.InferResponse:
        query, passages = (each.data for each in payload.inputs)
        ranked, scores = self.rank(query[0], passages)
        outputs = [
            kserve.InferOutput("ranked", [len(ranked)], "BYTES", ranked),
            kserve.InferOutput("scores", [len(ranked)], "FP32", scores.tolist()),
        ]
        return kserve.InferResponse(payload.id or "0", self.name, outputs)


def keep_to_loopback() -> None:
    """KServe has no setting for the address, and would listen on all of them."""
    configure, make_server = uvicorn.Config.__init__, grpc.aio.server

    def configure_locally(self: uvicorn.Config, *arguments: Any, **options: Any) -> None:
        configure(self, *arguments, **options | {"host": "127.0.0.1", "access_log": False})

    def make_local_server(*arguments: Any, **options: Any) -> grpc.aio.Server:
        server = make_server(*arguments, **options)
        add_port = server.add_insecure_port
        server.add_insecure_port = lambda address: add_port(f"127.0.0.1:{address.rpartition(':')[2]}")
        return server

    uvicorn.Config.__init__, grpc.aio.server = configure_locally, make_local_server


if __name__ == "__main__":
    import uvloop

    uvloop.install()
    asyncio.set_event_loop(asyncio.new_event_loop())
    keep_to_loopback()
    logging.disable(logging.INFO)
    folder, http_port, grpc_port = sys.argv[1:]
    server = kserve.ModelServer(int(http_port), int(grpc_port), enable_latency_logging=False)
    server.start([*map(OnnxModel, Path(folder).glob("*.onnx")), *map(Search, Path(folder).glob("search"))])
