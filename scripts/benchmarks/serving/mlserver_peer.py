"""MLServer on loopback, in one process, with its logs and metrics off. Arguments as for kserve_peer."""

import asyncio
import logging
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import mlserver
import onnxruntime
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.settings import ModelParameters
from mlserver.types import InferenceRequest, InferenceResponse
from plain_ranking import Ranker


class OnnxModel(mlserver.MLModel):
    async def load(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.settings.parameters.uri, options)
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        (y,) = self.session.run(None, {"x": NumpyCodec.decode_input(payload.inputs[0])})
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])


class Search(mlserver.MLModel):
    async def load(self) -> bool:
        self.rank = Ranker(Path(self.settings.parameters.uri))
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        query, passages = map(StringCodec.decode_input, payload.inputs)
        ranked, scores = self.rank(query[0], passages)
        outputs = [
            StringCodec.encode_output("ranked", ranked, use_bytes=False),
            NumpyCodec.encode_output("scores", scores),
        ]
        return InferenceResponse(model_name=self.name, outputs=outputs)


async def serve(folder: str, http_port: str, grpc_port: str) -> None:
    settings = mlserver.Settings(
        host="127.0.0.1",
        http_port=int(http_port),
        grpc_port=int(grpc_port),
        debug=False,
        parallel_workers=0,
        metrics_endpoint=None,
        gzip_enabled=False,
    )
    models = [
        mlserver.ModelSettings(name=path.stem, implementation=kind, parameters=ModelParameters(uri=str(path)))
        for kind, pattern in ((OnnxModel, "*.onnx"), (Search, "search"))
        for path in Path(folder).glob(pattern)
    ]
    await mlserver.MLServer(settings).start(models)


if __name__ == "__main__":
    import uvloop

    uvloop.install()
    logging.disable(logging.INFO)
    asyncio.run(serve(*sys.argv[1:]))
