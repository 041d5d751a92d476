"""The calls that name the model."""

from pathlib import Path

from tensorbind.config.base import brief
from tensorbind.paddle.config.record import PathLike, Recording, integer, text_of
from tensorbind.paddle.conversion import files
from tensorbind.paddle.conversion.store import converted
from tensorbind.paddle.errors import WrongArgumentError


class ModelCalls(Recording):
    def set_model(self, model: PathLike, second: PathLike | None = None, /) -> None:
        """Name a program and its parameters, a folder, a folder and a prefix, or an ONNX file."""
        first = text_of(model, "The model")
        parameters = "" if second is None else text_of(second, "The parameter file")
        record = self._record
        record.buffers = None
        if second is None and Path(first).suffix.lower() not in files.SUFFIXES:
            record.folder, record.program, record.parameters = first, "", ""
        elif first and parameters and files.is_folder(first):
            record.folder = ""
            record.program, record.parameters = map(str, files.in_folder_with_prefix(first, parameters))
        else:
            record.folder, record.program, record.parameters = "", first, parameters

    def set_prog_file(self, path: PathLike, /) -> None:
        self._record.program, self._record.buffers = text_of(path, "The program file"), None

    def set_params_file(self, path: PathLike, /) -> None:
        self._record.parameters, self._record.buffers = text_of(path, "The parameter file"), None

    def set_model_buffer(
        self, program: bytes | str, program_size: int, parameters: bytes, parameters_size: int, /
    ) -> None:
        """Take the contents of the two files, or of an ONNX file and nothing. Mutable buffers are copied.

        The model is not written to disk, unless `set_optim_cache_dir` or `enable_save_optim_model` asks.
        """
        record = self._record
        record.buffers = (
            _leading(program, program_size, "program"),
            _leading(parameters, parameters_size, "parameter"),
        )
        record.folder = record.program = record.parameters = ""

    def set_optim_cache_dir(self, folder: PathLike, /) -> None:
        """Keep the converted model, the optimised one and TensorRT's engines here."""
        self._record.cache_folder = text_of(folder, "The cache folder")

    def model_dir(self) -> str:
        return self._record.folder

    def prog_file(self) -> str:
        return self._record.program

    def params_file(self) -> str:
        return self._record.parameters

    def model_from_memory(self) -> bool:
        return self._record.buffers is not None

    def _onnx_model(self) -> Path | bytes:
        record = self._record
        if record.buffers is not None:
            if files.is_onnx(record.buffers[0]):
                return record.buffers[0]
            asked = bool(record.cache_folder) or record.keep_optimized
            source = files.in_memory(*record.buffers, may_reach_disk=asked)
        else:
            paths = files.locate(record.program or record.folder, record.parameters if record.program else "")
            if paths[0].suffix.lower() == ".onnx":
                return paths[0]
            source = files.read(*paths)
        folder = Path(record.cache_folder) if record.cache_folder else None
        return converted(source, folder=folder).model


def _leading(buffer: bytes | str, size: int, what: str) -> bytes:
    if isinstance(buffer, str):
        # A .json program that was read as text, and measured in characters.
        size = len(buffer.encode()) if size == len(buffer) else size
        buffer = buffer.encode()
    if not isinstance(buffer, bytes | bytearray | memoryview):
        raise WrongArgumentError(f"The {what} buffer should be bytes, but it is {brief(buffer)}.")
    data = bytes(buffer)
    if not 0 <= integer(size, f"The size of the {what} buffer") <= len(data):
        raise WrongArgumentError(
            f"The {what} buffer has {len(data):,} bytes, but its size is given as {size:,}. Give len(buffer)."
        )
    return data[:size]
