"""The models that are being served, and how they are replaced without losing a request.

Loading happens on other threads. The switch happens on the event loop, where a request also goes from lookup
to queue without yielding, so each request belongs to a version that will answer it before it closes.
"""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tensorbind.config.base import brief
from tensorbind.errors import ModelError, ModelNotFoundError, TensorbindError, suggestion
from tensorbind.runtime.model_version import from_one_version
from tensorbind.serving.failures import RequestError, Status, for_client
from tensorbind.serving.logs import log
from tensorbind.serving.model import ServedModel
from tensorbind.serving.protocol.messages import SequenceStep
from tensorbind.serving.repository import layout
from tensorbind.serving.repository.plan import Fingerprint, Plan, fingerprint, make_plans
from tensorbind.serving.repository.upload import Upload
from tensorbind.serving.settings import ServerSettings

_UNLOADED = "unloaded"


@dataclass
class _Entry:
    """One model. With no versions, `reason` says why."""

    versions: dict[str, ServedModel] = field(default_factory=dict)
    reason: str = ""
    fingerprint: Fingerprint = frozenset()
    uploaded: bool = False
    required: bool = False
    """Whether the server is unready without it. Only a failure at the start is, never a later change."""


class Repository:
    def __init__(self, root: Path, settings: ServerSettings) -> None:
        """Load and warm up every model under `root`. It blocks."""
        self._root = Path(os.path.abspath(root))  # noqa: PTH100 (a link may be repointed later)
        self._settings = settings
        self._entries: dict[str, _Entry] = {}
        self._retiring: dict[ServedModel, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._load_all()
            on_failure.pop_all()

    def _load_all(self) -> None:
        settings = self._settings
        can_recover = settings.poll_seconds or settings.allow_model_control
        sources = self._discover()
        if not sources and not can_recover:
            raise ModelNotFoundError(
                f"{self._root} holds no model. A repository has files such as NAME/1/model.onnx or NAME.onnx."
            )
        if settings.name and len(sources) > 1:
            raise ModelError(f"A name is for one model, but {self._root} holds {len(sources)}. Leave it out.")
        for name, source in sources.items():
            entry = self._entries[name] = _Entry(
                fingerprint=fingerprint(name, source, settings), required=True
            )
            try:
                entry.versions = self._build(name, source)
            except (TensorbindError, OSError) as error:
                if not can_recover:
                    raise ModelError(f"Model {name!r} cannot be served. {error}") from error
                entry.reason = self._report_failure(name, error)

    def find(self, name: str, version: str, step: SequenceStep | None = None) -> ServedModel:
        """The version that answers a request. A sequence stays with the one that it started on."""
        entry = self._entries.get(name)
        if entry is None:
            raise RequestError(
                f"There is no model {brief(name)}. {suggestion(name, self._entries)}", Status.NOT_FOUND
            )
        if step is not None and not step.start:
            for model in (*reversed(entry.versions.values()), *reversed(self._retiring)):
                if model.name == name and version in ("", model.version) and model.continues(step):
                    return model
        elif step is not None:
            for model in self._retiring:
                if model.name == name and model.sequences:
                    model.sequences.forget(step.id)
        if not entry.versions:
            raise RequestError(f"Model {name!r} is not available: {entry.reason}", Status.UNAVAILABLE)
        found = entry.versions.get(version or next(reversed(entry.versions)))
        if found is None:
            raise RequestError(
                f"Model {name!r} has no version {brief(version)}. It serves {', '.join(entry.versions)}.",
                Status.NOT_FOUND,
            )
        return found

    def served(self, name: str | None = None) -> Iterator[ServedModel]:
        """Every version of every model, or of the one called `name`."""
        for entry_name, entry in self._entries.items():
            if name in (None, entry_name):
                yield from entry.versions.values()

    def is_ready(self) -> bool:
        """Whether every model that should be served is."""
        return all(entry.versions or not entry.required for entry in self._entries.values())

    async def index(self, only_ready: bool) -> list[dict[str, str]]:
        rows = []
        for name in sorted({*await asyncio.to_thread(self._discover), *self._entries}):
            entry = self._entries.get(name) or _Entry(reason=_UNLOADED)
            for version in entry.versions or [""]:
                state = "READY" if version else "UNAVAILABLE"
                rows.append({"name": name, "version": version, "state": state, "reason": entry.reason})
        return [row for row in rows if row["version"] or not only_ready]

    async def load(self, name: str, upload: Upload | None = None) -> None:
        """Load or reload a model. If that fails, the versions that were serving go on."""
        if (
            name in ("", ".", "..")
            or "/" in name
            or "\\" in name
            or not name.isprintable()
            or len(name) > 255
        ):
            raise RequestError(
                f"{brief(name)} is not a model name. Give the name of a folder in the repository."
            )
        # Shielded: a client that gives up must not abandon a loaded model with nobody to close it.
        await asyncio.shield(self._load(name, upload))

    async def _load(self, name: str, upload: Upload | None) -> None:
        async with self._changing:
            if upload and upload.files:
                with await asyncio.to_thread(upload.lay_out) as folder:
                    await self._replace(name, Path(folder), upload)
                return
            sources = await asyncio.to_thread(self._discover)
            if name not in sources:
                raise RequestError(
                    f"The repository has no model {brief(name)}. {suggestion(name, sources)}",
                    Status.NOT_FOUND,
                )
            await self._replace(name, sources[name], upload)

    async def unload(self, name: str) -> None:
        """Stop serving a model, and return once it has answered what it accepted and freed its memory."""
        async with self._changing:
            if name not in self._entries:
                self.find(name, "")
            self._switch(name, _Entry(reason=_UNLOADED, fingerprint=self._entries[name].fingerprint))
            closing = [task for model, task in self._retiring.items() if model.name == name]
        if closing:
            await asyncio.wait(closing)

    async def poll(self) -> None:
        """Load what is new or changed on disk, and unload what is gone."""
        async with self._changing:
            sources = await asyncio.to_thread(self._discover)
            for name, source in sources.items():
                entry = self._entries.get(name, _Entry())
                try:
                    if (
                        not entry.uploaded
                        and await asyncio.to_thread(fingerprint, name, source, self._settings)
                        != entry.fingerprint
                    ):
                        await self._replace(name, source, None)
                except (RequestError, OSError):
                    continue  # Logged, or still being copied. The next change is tried again.
            for name, entry in list(self._entries.items()):
                if name not in sources and not entry.uploaded:
                    self._switch(name, _Entry())
                    del self._entries[name]

    def close(self) -> None:
        """Free every model. It blocks until the runs in progress end."""
        for model in (*self.served(), *self._retiring):
            model.close()

    def _discover(self) -> dict[str, Path]:
        return layout.discover(self._root, self._settings.name)

    def _build(self, name: str, source: Path, upload: Upload | None = None) -> dict[str, ServedModel]:
        versions = {}
        with ExitStack() as on_failure:
            for plan in make_plans(name, source, self._settings, upload and upload.config):
                versions[plan.version] = self._serve(upload.in_memory(plan) if upload else plan)
                on_failure.callback(versions[plan.version].close)
            on_failure.pop_all()
        return versions

    def _serve(self, plan: Plan) -> ServedModel:
        # Each instance reads the files, and so does the analysis that allows batching.
        return from_one_version(plan.config, lambda _: ServedModel(plan, self._settings), ServedModel.close)

    async def _replace(self, name: str, source: Path, upload: Upload | None) -> None:
        uploaded = bool(upload and upload.files)
        marks = await asyncio.to_thread(fingerprint, name, source, self._settings)
        try:
            versions = await asyncio.to_thread(self._build, name, source, upload)
        except Exception as error:
            reason = self._report_failure(name, error).replace(str(source), name)
            if not uploaded:
                entry = self._entries.setdefault(name, _Entry())
                entry.reason, entry.fingerprint = reason, marks
            raise RequestError(f"Model {name!r} failed to load. {reason}") from None
        self._switch(name, _Entry(versions, "", marks, uploaded))

    def _switch(self, name: str, entry: _Entry) -> None:
        for model in list(self.served(name)):
            self._retiring[model] = asyncio.create_task(self._retire(model))
        self._entries[name] = entry
        if not entry.versions:
            for model in self._retiring:
                if model.name == name:
                    model.end_sequences()
        log(logging.INFO, "serving changed", model=name, versions=list(entry.versions))

    async def _retire(self, model: ServedModel) -> None:
        try:
            await model.until_idle()
            await asyncio.to_thread(model.close)
            log(logging.INFO, "model unloaded", model=model.name, version=model.version)
        finally:
            del self._retiring[model]

    def _report_failure(self, name: str, error: Exception) -> str:
        """Log a failure to load, and return it as clients may see it."""
        log(logging.ERROR, "model failed to load", model=name, cause=str(error))
        if not isinstance(error, TensorbindError):
            return str(for_client(error))
        # onnxruntime's own words, which follow its name, hold paths of its source and of this machine.
        ours = str(error).partition("[ONNXRuntimeError]")[0]
        return ours.replace(f"{self._root if self._root.is_dir() else self._root.parent}{os.sep}", "").strip()
