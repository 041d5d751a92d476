"""`tensorbind serve`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorbind.errors import ArgumentError
from tensorbind.text import decode


def _option(name: str, metavar: str | None, description: str) -> Any:
    return typer.Option(name, metavar=metavar, help=description)


def serve(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL_OR_REPOSITORY", help="An ONNX file, a Config file, or a folder of models."
        ),
    ],
    host: Annotated[str, _option("--host", "ADDRESS", "The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, _option("--http-port", "PORT", "0 takes any free port.")] = 8000,
    grpc_port: Annotated[int, _option("--grpc-port", "PORT", "0 takes any free port.")] = 8001,
    no_grpc: Annotated[bool, _option("--no-grpc", None, "Serve HTTP alone.")] = False,
    name: Annotated[str | None, _option("--name", "NAME", "Serve a single model under this name.")] = None,
    device: Annotated[
        str, _option("--device", "DEVICE", "cpu, cuda, cuda:N or auto, for models that name no device.")
    ] = "cpu",
    instances: Annotated[
        int, _option("--instances", "N", "Predictors for each model that names no count.")
    ] = 1,
    batching: Annotated[
        str, _option("--batching", "MODE", "auto: where rows are known to be independent. Or on, or off.")
    ] = "auto",
    max_batch_size: Annotated[int, _option("--max-batch-size", "N", "The most rows in a joined batch.")] = 32,
    poll_seconds: Annotated[
        float | None, _option("--poll-seconds", "S", "Look for new, changed and removed models this often.")
    ] = None,
    model: Annotated[
        list[str] | None,
        _option("--model", "NAME", "Serve only this model of the folder, with its steps. Repeatable."),
    ] = None,
    allow_python_models: Annotated[
        bool, _option("--allow-python-models", None, "Run the folder's model.py files. They are code.")
    ] = False,
    allow_model_control: Annotated[
        bool, _option("--allow-model-control", None, "Let clients load and unload models.")
    ] = False,
    allow_model_upload: Annotated[
        bool, _option("--allow-model-upload", None, "Let a load request carry a configuration and files.")
    ] = False,
    allow_shared_memory: Annotated[
        bool, _option("--allow-shared-memory", None, "Let clients on this machine register shared memory.")
    ] = False,
    token_file: Annotated[
        Path | None, _option("--token-file", "FILE", "Require this bearer token. Or set TENSORBIND_TOKEN.")
    ] = None,
    tls_certificate: Annotated[
        Path | None, _option("--tls-certificate", "FILE", "A PEM certificate chain, for both ports.")
    ] = None,
    tls_key: Annotated[Path | None, _option("--tls-key", "FILE", "Its unencrypted PEM key.")] = None,
    drain_delay_seconds: Annotated[
        int,
        _option(
            "--drain-delay-seconds", "S", "After SIGTERM, serve for this long while reporting not ready."
        ),
    ] = 0,
    drain_seconds: Annotated[
        int, _option("--drain-seconds", "S", "After that, how long accepted requests have to finish.")
    ] = 30,
    limit: Annotated[
        list[str] | None,
        _option("--limit", "NAME=VALUE", "Set a limit, as in max_request_bytes=256MiB. Repeatable."),
    ] = None,
    log_level: Annotated[str, _option("--log-level", "LEVEL", "debug, info, warning or error.")] = "info",
    access_log: Annotated[bool, _option("--access-log", None, "Log every request.")] = False,
) -> None:
    """Serve models over HTTP and gRPC to Triton's and KServe's clients."""
    from tensorbind import serving

    serving.serve(
        source,
        host=host,
        http_port=http_port,
        grpc_port=None if no_grpc else grpc_port,
        name=name,
        device=device,
        instances=instances,
        batching=batching,
        max_batch_size=max_batch_size,
        poll_seconds=poll_seconds,
        models=model or (),
        allow_python_models=allow_python_models,
        allow_model_control=allow_model_control,
        allow_model_upload=allow_model_upload,
        allow_shared_memory=allow_shared_memory,
        token=_token(token_file),
        tls_certificate=tls_certificate,
        tls_key=tls_key,
        drain_delay_seconds=drain_delay_seconds,
        drain_seconds=drain_seconds,
        limits=dict(map(_limit, limit or ())),
        log_level=log_level,
        access_log=access_log,
    )


def _token(file: Path | None) -> str | None:
    if file is None:
        return os.environ.get("TENSORBIND_TOKEN")
    return decode(file.read_bytes(), f"The token file {str(file)!r}")


def _limit(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not equals:
        raise ArgumentError(f"--limit takes NAME=VALUE, as in max_queue=1024, but it is {setting!r}.")
    return name.strip().replace("-", "_"), value.strip()
