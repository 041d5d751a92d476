"""The configuration and files that a load request may carry."""

import posixpath
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorbind.config.base import brief
from tensorbind.errors import ModelError
from tensorbind.graph.outline import ExternalTensor, external_tensors, with_tensors_inside
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.protocol.messages import Parameters, text
from tensorbind.serving.repository import model_config
from tensorbind.serving.repository.plan import Plan

# Only files in a version folder, so that an upload cannot bring a Config and with it a library to load.
_FILE = re.compile(r"file:(?P<path>[1-9][0-9]{0,17}/\w[\w.+-]{0,200})", re.ASCII)


@dataclass(frozen=True)
class Upload:
    config: Any
    files: dict[str, bytes]

    @classmethod
    def of(cls, parameters: Parameters, *, allowed: bool) -> "Upload | None":
        if not parameters:
            return None
        if not allowed:
            raise RequestError(
                "A load request may not carry a configuration or files. Start the server with "
                "--allow-model-upload, or put them in the repository.",
                Status.FORBIDDEN,
            )
        files = {}
        for name, content in parameters.items():
            if name == "config":
                continue
            if not (match := _FILE.fullmatch(name)) or not isinstance(content, bytes):
                raise RequestError(
                    f"Load parameter {brief(name)} must be config, or a file as in file:1/model.onnx."
                )
            if name.lower().endswith((".py", ".pyc")):
                raise RequestError(
                    f"A load request may not bring code, as {brief(name)} is. Put it in the repository.",
                    Status.FORBIDDEN,
                )
            files[match["path"]] = content
        config = text(parameters.get("config"), "The config parameter")
        return cls(model_config.parse_json(config.encode()), files)

    def lay_out(self) -> "tempfile.TemporaryDirectory[str]":
        """A private folder to plan from, which the caller removes. All its files but labels are empty."""
        labels = {posixpath.normpath(output.label_filename) for output in self.config.output}
        folder = tempfile.TemporaryDirectory(prefix="tensorbind-upload-")
        try:
            for relative, content in self.files.items():
                path = Path(folder.name, relative)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content if relative in labels else b"")
        except BaseException:
            folder.cleanup()
            raise
        return folder

    def in_memory(self, plan: Plan) -> Plan:
        """The plan with a copy of the uploaded model and its weights, which never reach the disk."""
        if not self.files or plan.backend != model_config.BACKEND or not isinstance(plan.config.model, Path):
            return plan
        model = plan.config.model.relative_to(plan.folder)

        def read(tensor: ExternalTensor) -> bytes:
            offset, length = tensor.extent
            return self._file(model.parent / tensor.location)[offset : offset + length]

        data = self._file(model)
        try:
            # Tensors may overlap, so a small upload could ask for any amount of memory.
            if sum(abs(tensor.extent[1]) for tensor in external_tensors(data)) >= 2**31:
                raise ModelError("The uploaded model has 2 GiB of weights or more. Put it in the repository.")
        except ValueError:
            raise ModelError(
                "An offset or length of its weights is no byte count. Export it again."
            ) from None
        return replace(plan, config=plan.config.replace(model=b"".join(with_tensors_inside(data, read))))

    def _file(self, path: Path) -> bytes:
        if (content := self.files.get(path.as_posix())) is None:
            raise ModelError(
                f"The model needs {brief(path.as_posix())}, which was not uploaded. Send it too."
            )
        return content
