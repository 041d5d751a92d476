"""The models that are being served, and how they are replaced without losing a request.

Loading happens on other threads. The switch happens on the event loop, where a request also goes from lookup
to queue without yielding, so each request belongs to a version that will answer it before it closes.
"""

import asyncio
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tensorbind.config.base import brief
from tensorbind.errors import ConfigError, ModelError, ModelNotFoundError, TensorbindError, suggestion
from tensorbind.runtime.model_version import from_one_version
from tensorbind.serving.backends.ensemble import Ensemble
from tensorbind.serving.backends.onnx_model import OnnxModel
from tensorbind.serving.backends.pipeline import check_no_cycle
from tensorbind.serving.backends.python.model import PythonModel
from tensorbind.serving.failures import RequestError, Status, for_client
from tensorbind.serving.logs import log
from tensorbind.serving.model import ServedModel
from tensorbind.serving.protocol.messages import SequenceStep
from tensorbind.serving.repository import layout
from tensorbind.serving.repository.model_config import ENSEMBLE, PYTHON, UnsupportedModelError
from tensorbind.serving.repository.plan import Fingerprint, Plan, fingerprint, is_python, make_plans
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
    wanted: Sequence[Plan] = ()
    """An ensemble that is served as soon as its steps are there and fit."""
    required: bool = False
    """Whether the server is unready without it. Only a failure at the start is, never a later change."""


_NONE = _Entry()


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
        for name in settings.models:
            if name not in sources:
                raise ModelNotFoundError(
                    f"{self._root} has no model {brief(name)}. {suggestion(name, sources)}"
                )
        for path in layout.passed_over(self._root):
            cure = "A repository has files such as NAME.onnx, NAME/1/model.onnx and NAME/tensorbind.toml."
            log(logging.WARNING, "not served", path=path.name, cause=cure)
        for name in settings.models or sources:
            self._load_first(name, sources, (name,))
        if not can_recover and not any(self.served()):
            name, entry = next(iter(self._entries.items()))
            raise ModelError(f"Model {name!r} cannot be served. {entry.reason}")

    def _load_first(self, name: str, sources: dict[str, Path], chain: tuple[str, ...]) -> None:
        """Load a model at the start, after its steps. `chain` holds the ensembles that lead to it."""
        if name in self._entries:
            return
        settings, source = self._settings, sources[name]
        entry = self._entries[name] = _Entry(fingerprint=fingerprint(name, source, settings), required=True)
        try:
            plans = self._plans(name, source, None)
            entry.wanted = plans if plans[0].backend == ENSEMBLE else ()
            for step in list(check_no_cycle(plans[0].declared, chain)):
                if step in sources:
                    self._load_first(step, sources, (*chain, step))
            entry.versions, entry.wanted = self._build(plans), ()
        except (TensorbindError, OSError) as error:
            entry.required = not isinstance(error, UnsupportedModelError) or name in settings.models
            if entry.required and not (settings.poll_seconds or settings.allow_model_control):
                raise ModelError(f"Model {name!r} cannot be served. {error}") from error
            entry.reason = self._report_failure(name, error)

    def holder_of(self, name: str, version: str, step: SequenceStep) -> ServedModel | None:
        """The version, served or replaced, on which a sequence is open."""
        for model in (*reversed(self._entries.get(name, _NONE).versions.values()), *reversed(self._retiring)):
            if model.name == name and version in ("", model.version) and model.continues(step):
                return model
        return None

    def find(self, name: str, version: str, step: SequenceStep | None = None) -> ServedModel:
        """The version that answers a request. A sequence stays with the one that it started on."""
        entry = self._entries.get(name)
        if entry is None:
            raise RequestError(
                f"There is no model {brief(name)}. {suggestion(name, self._entries)}", Status.NOT_FOUND
            )
        if step is not None and not step.start:
            if (holder := self.holder_of(name, version, step)) is not None:
                return holder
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
        for entry in self._entries.values() if name is None else [self._entries.get(name, _NONE)]:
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
            sources = await asyncio.to_thread(self._discover)
            if upload is not None and await asyncio.to_thread(
                self._is_python, name, sources, list(self.served(name))
            ):
                raise RequestError(
                    f"Model {name!r} is a Python model, which a load request may not replace or configure.",
                    Status.FORBIDDEN,
                )
            if upload and upload.files:
                try:
                    folder = await asyncio.to_thread(upload.lay_out)
                except OSError as error:
                    raise RequestError(
                        f"The upload cannot be stored: {error.strerror}.", Status.UNAVAILABLE
                    ) from None
                with folder:
                    await self._replace(name, sources | {name: Path(folder.name)}, upload)
                return
            if name not in sources:
                raise RequestError(
                    f"The repository has no model {brief(name)}. {suggestion(name, sources)}",
                    Status.NOT_FOUND,
                )
            await self._replace(name, sources, upload)

    @staticmethod
    def _is_python(name: str, sources: dict[str, Path], served: list[ServedModel]) -> bool:
        with suppress(TensorbindError, OSError):  # An upload may stand in for a model that is broken.
            return any(isinstance(each, PythonModel) for each in served) or (
                name in sources and is_python(sources[name])
            )
        return False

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
                if self._settings.models and name not in self._entries and name not in self._settings.models:
                    continue
                entry = self._entries.get(name, _NONE)
                try:
                    if (
                        not entry.uploaded
                        and await asyncio.to_thread(fingerprint, name, source, self._settings)
                        != entry.fingerprint
                    ):
                        await self._replace(name, sources, None)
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

    def _plans(self, name: str, source: Path, upload: Upload | None) -> list[Plan]:
        plans = make_plans(name, source, self._settings, upload and upload.config)
        for plan in plans:
            file = plan.config.model
            if plan.backend == PYTHON and not Path(os.fsdecode(file)).resolve().is_relative_to(
                self._root.resolve()
            ):
                raise ConfigError("Its code is a link to a file outside the repository. Put a copy there.")
        return [upload.in_memory(plan) for plan in plans] if upload else plans

    def _build(self, plans: Sequence[Plan]) -> dict[str, ServedModel]:
        versions = {}
        with ExitStack() as on_failure:
            for plan in plans:
                versions[plan.version] = self._serve(plan)
                on_failure.callback(versions[plan.version].close)
            on_failure.pop_all()
        return versions

    def _serve(self, plan: Plan) -> ServedModel:
        if plan.backend in (ENSEMBLE, PYTHON):
            return (Ensemble if plan.backend == ENSEMBLE else PythonModel)(plan, self._settings, self)
        # Each instance reads the files, and so does the analysis that allows batching.
        return from_one_version(plan.config, lambda _: OnnxModel(plan, self._settings, self), OnnxModel.close)

    async def _replace(
        self, name: str, sources: dict[str, Path], upload: Upload | None, chain: tuple[str, ...] = ()
    ) -> None:
        source, uploaded, chain = sources[name], bool(upload and upload.files), (*chain, name)
        marks = await asyncio.to_thread(fingerprint, name, source, self._settings)
        wanted: Sequence[Plan] = ()
        try:
            plans = await asyncio.to_thread(self._plans, name, source, upload)
            if plans[0].backend == ENSEMBLE:
                wanted = () if upload else plans
                for step in dict.fromkeys(check_no_cycle(plans[0].declared, chain)):
                    if step in sources and not any(self.served(step)):
                        with suppress(RequestError):  # The ensemble's own error will name it.
                            await self._replace(step, sources, None, chain)
                versions = self._build(plans)
            else:
                versions = await asyncio.to_thread(self._build, plans)
        except Exception as error:
            reason = self._report_failure(name, error).replace(str(source), name)
            if not uploaded:
                entry = self._entries.setdefault(name, _Entry())
                entry.reason, entry.fingerprint, entry.wanted = reason, marks, wanted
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
        for other in list(self._entries):
            self._follow(other, name)

    def _follow(self, name: str, changed: str) -> None:
        """Bring an ensemble in line with a change to one of its steps."""
        entry = self._entries[name]
        if entry.wanted and changed in entry.wanted[0].step_names:
            with suppress(TensorbindError):  # It still lacks something.
                self._switch(name, _Entry(self._build(entry.wanted), "", entry.fingerprint, entry.uploaded))
                return
        users = [
            m for m in entry.versions.values() if isinstance(m, Ensemble) and changed in m.plan.step_names
        ]
        if users and not any(self.served(changed)):
            wanted = entry.wanted or [model.plan for model in users]
            reason = f"Its step {changed!r} is not loaded."
            self._switch(name, _Entry({}, reason, entry.fingerprint, entry.uploaded, wanted))
            return
        for model in users:
            model.follow_steps()

    async def _retire(self, model: ServedModel) -> None:
        try:
            await model.retire()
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
