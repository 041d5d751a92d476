"""The server's settings and limits."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, field_validator, model_validator

from tensorbind.config.base import Settings
from tensorbind.config.fields import AbsolutePath, Integer, Name, Number, folded, one_or_many

Count = Annotated[Integer, Field(ge=1, lt=2**31)]
Port = Annotated[Integer, Field(ge=0, le=65535)]
Seconds = Annotated[Number, Field(gt=0, le=1e9)]
Size = Annotated[ByteSize, Field(gt=0)]


class Limits(Settings):
    """What the server refuses beyond. Sizes are in bytes, or text such as "64MiB"."""

    max_request_bytes: Annotated[Size, Field(lt=2**31)] = ByteSize(64 << 20)
    """One body or gRPC message, before and after decompression, and one tensor."""
    max_pending_bytes: Size = ByteSize(1 << 30)
    """All requests that are arriving, waiting or running, and the answers that clients have yet to read."""
    max_json_depth: Annotated[Integer, Field(ge=5, le=1000)] = 100
    """Nesting of arrays and objects."""
    max_tensors: Count = 1024
    """The inputs of a request, and the outputs that it asks for."""
    max_strings: Count = 1 << 20
    """The elements of one BYTES tensor."""
    max_ragged_sequences: Count = 1 << 16
    """The sequences in one ragged input."""
    max_header_bytes: Size = ByteSize(64 << 10)
    """An HTTP request line with its headers."""
    max_connections: Count = 1000
    """Open HTTP connections, and gRPC calls in progress."""
    max_queue: Count = 256
    """Requests that wait for one model version."""
    max_sequences: Count = 1024
    """Open sequences of one model version."""
    max_state_bytes: Size = ByteSize(1 << 30)
    """The state of all sequences of one model version."""
    max_regions: Count = 256
    """Registered shared memory regions."""
    client_seconds: Seconds = 30
    """How long an HTTP client may take over its headers, over its body, and any client over an answer."""
    sequence_idle_seconds: Seconds = 60
    """How long a sequence keeps its state without a request."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.max_pending_bytes < self.max_request_bytes:
            raise ValueError(
                f"max_pending_bytes is {self.max_pending_bytes:,}, which has no room for a request of "
                f"max_request_bytes, {self.max_request_bytes:,}. Raise the first or lower the second."
            )
        return self


class ServerSettings(Settings):
    """How to serve. A model's own configuration wins over the settings that describe models."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on."""
    http_port: Port = 8000
    """0 takes any free port."""
    grpc_port: Port | None = 8001
    """0 takes any free port, and None turns gRPC off."""
    name: Annotated[str, Field(pattern=r"^[^/\x00-\x1f]+$")] | None = None
    """The name of a model that is served alone, in place of its file's stem."""
    device: str = "cpu"
    """Where models run: "cpu", "cuda", "cuda:N" or "auto"."""
    instances: Annotated[Integer, Field(ge=1, le=256)] = 1
    """The predictors of each model version, which share its weights."""
    batching: Annotated[Literal["auto", "on", "off"], BeforeValidator(folded)] = "auto"
    """"auto" batches where rows are known to be independent, and "on" vouches that they are."""
    max_batch_size: Count = 32
    """The most rows or sequences that requests are joined into."""
    poll_seconds: Seconds | None = None
    """Look for new, changed and removed models this often."""
    models: Annotated[tuple[Name, ...], BeforeValidator(one_or_many)] = ()
    """The models of the repository to serve, with the steps of those that are ensembles. By default, all."""
    allow_python_models: bool = False
    """Run the model.py files of the repository, which can do whatever the server's user can."""
    allow_model_control: bool = False
    """Let clients load and unload models."""
    allow_model_upload: bool = False
    """Let a load request carry a configuration and model files."""
    allow_shared_memory: bool = False
    """Let clients on this machine register system and CUDA shared memory."""
    token: SecretStr | None = None
    """The bearer token that every call but the health checks must carry."""
    tls_certificate: AbsolutePath | None = None
    """A PEM certificate chain, for both ports."""
    tls_key: AbsolutePath | None = None
    """Its unencrypted PEM key."""
    drain_delay_seconds: Annotated[Integer, Field(ge=0)] = 0
    """After SIGTERM, keep serving for this long while reporting not ready."""
    drain_seconds: Count = 30
    """After that, how long accepted requests have to finish."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(folded)] = "info"
    """The least severe message that is logged."""
    access_log: bool = False
    """Log every request."""
    limits: Limits = Field(default_factory=Limits)
    """What is refused."""

    @field_validator("token")
    @classmethod
    def _fit_for_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        text = token.get_secret_value().strip()
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError(
                "should be one line of printable ASCII, but it is empty or holds something else."
            )
        return SecretStr(text)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("TLS needs both a certificate and a key, but only one is given.")
        if self.allow_model_upload and not self.allow_model_control:
            raise ValueError("Uploads arrive in load requests, so allow model control as well.")
        if self.http_port and self.http_port == self.grpc_port:
            raise ValueError(f"HTTP and gRPC cannot share port {self.http_port}. Give each its own.")
        return self
