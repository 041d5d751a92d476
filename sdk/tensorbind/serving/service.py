"""The protocol's calls, as both front ends offer them."""

import asyncio
import hmac
import ipaddress
import logging
import time
from collections import Counter
from importlib.metadata import version as package_version
from pathlib import Path
from typing import Any

from tensorbind.errors import TensorbindError
from tensorbind.serving.budget import Budget, Claim
from tensorbind.serving.failures import RequestError, Status, for_client
from tensorbind.serving.loaded_models import Repository
from tensorbind.serving.logs import log
from tensorbind.serving.protocol.messages import InferRequest, InferResponse, Parameters
from tensorbind.serving.repository.upload import Upload
from tensorbind.serving.settings import ServerSettings
from tensorbind.serving.shared_memory import Regions

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
)


class Service:
    """Everything but the constructor belongs to one event loop."""

    def __init__(self, source: Path, settings: ServerSettings) -> None:
        """Load and warm up the models. It blocks."""
        self.settings = settings
        self.limits = settings.limits
        self.budget = Budget(self.limits.max_pending_bytes)
        self.regions = Regions(self.limits.max_regions)
        self.repository = Repository(source, settings)
        self.errors: Counter[tuple[str, str]] = Counter()
        self.draining = False
        self._token = settings.token.get_secret_value().encode() if settings.token else None
        self._poller: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Begin to watch the repository, if that is asked for and has not begun."""
        if self._poller is None and self.settings.poll_seconds:
            self._poller = asyncio.create_task(self._poll(self.settings.poll_seconds))

    async def close(self) -> None:
        self.draining = True
        if self._poller:
            self._poller.cancel()
        await asyncio.to_thread(self.repository.close)
        self.regions.unregister("system", "")
        self.regions.unregister("cuda", "")

    async def _poll(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                await self.repository.poll()
            except (TensorbindError, OSError) as error:
                log(logging.WARNING, "repository unreadable", cause=str(error))

    def authorize(self, header: bytes | None) -> None:
        if self._token is None:
            return
        scheme, _, token = (header or b"").partition(b" ")
        if not (hmac.compare_digest(token.strip(), self._token) and scheme.lower() == b"bearer"):
            raise RequestError(
                "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'.",
                Status.UNAUTHENTICATED,
            )

    def refusal(self, protocol: str, error: BaseException) -> RequestError:
        """Count a failure, and return what the client is told."""
        told = for_client(error)
        self.errors[protocol, told.status.name.lower()] += 1
        return told

    def log_access(self, protocol: str, call: str, status: object, client: str, started: float) -> None:
        elapsed = round((time.perf_counter() - started) * 1000, 3)
        log(
            logging.INFO,
            "request",
            protocol=protocol,
            call=call[:300],
            status=status,
            client=client,
            ms=elapsed,
        )

    def is_ready(self) -> bool:
        return not self.draining and self.repository.is_ready()

    def is_model_ready(self, name: str, version: str) -> bool:
        return not self.draining and any(version in ("", m.version) for m in self.repository.served(name))

    def metadata(self) -> dict[str, Any]:
        shared = ("system_shared_memory", "cuda_shared_memory") if self.settings.allow_shared_memory else ()
        extensions = [*_EXTENSIONS, *shared]
        return {"name": "tensorbind", "version": package_version("tensorbind"), "extensions": extensions}

    def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        model = self.repository.find(name, version)
        versions = [version] if version else [served.version for served in self.repository.served(name)]
        return {"name": name, "versions": versions, **model.metadata()}

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        if name:
            self.repository.find(name, version)
        return {
            "model_stats": [
                {"name": model.name, "version": model.version, **model.statistics.report()}
                for model in self.repository.served(name or None)
                if version in ("", model.version)
            ]
        }

    def infer(
        self, name: str, version: str, request: InferRequest, claim: Claim, client: str
    ) -> "asyncio.Future[InferResponse]":
        """Queue a request, or answer it at once. Cancelling the future takes it out of the queue."""
        model = self.repository.find(name, version, request.sequence)
        if request.shares_memory:
            self.check_shared_memory(client)
        return model.submit(request, self.regions, claim)

    async def load(self, name: str, parameters: Parameters) -> None:
        self._check_control()
        await self.repository.load(name, Upload.of(parameters, allowed=self.settings.allow_model_upload))

    async def unload(self, name: str) -> None:
        self._check_control()
        await self.repository.unload(name)

    def _check_control(self) -> None:
        if not self.settings.allow_model_control:
            raise RequestError(
                "Loading and unloading are off. Start the server with --allow-model-control.",
                Status.FORBIDDEN,
            )

    def check_shared_memory(self, client: str, *, only_tidies: bool = False) -> None:
        """`client` is an IP address. Triton's examples list and unregister regions before anything else."""
        if not self.settings.allow_shared_memory:
            if only_tidies:
                return
            raise RequestError(
                "Shared memory is off. Start the server with --allow-shared-memory.", Status.FORBIDDEN
            )
        if not is_loopback(client):
            raise RequestError("Shared memory is for clients that connect on loopback.", Status.FORBIDDEN)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
