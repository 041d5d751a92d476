"""What one predictor's slots share. It refers to none of them, so dropping the predictor frees it at once."""

from collections import Counter
from collections.abc import Hashable, Iterator

from tensorbind.errors import SharingError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.memory.spans import Spans
from tensorbind.memory.storage import Storage
from tensorbind.place import Place
from tensorbind.predictor.abandoned import AbandonedInput
from tensorbind.predictor.guard import Guard
from tensorbind.predictor.rows import Rows
from tensorbind.runtime.table import Outputs
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape


class StateValues:
    """All of the state, by input name. Only a draft changes, so one assignment restores any other."""

    __slots__ = ("is_draft", "key", "pending", "regions", "rows", "shared")

    def __init__(self, regions: dict[str, Region | None], rows: Rows = ()) -> None:
        self.regions = regions
        # Under state="auto", in place of `regions`.
        self.rows = rows
        self.pending: dict[str, Shape | None] = {}
        self.shared: dict[str, bool] = {}
        self.is_draft = False
        keys = [region.key for region in regions.values() if region]
        # None while a piece has yet to be made, or may yet change.
        self.key = tuple(keys) if len(keys) == len(regions) else None

    def draft(self) -> "StateValues":
        """These values, to be changed in place. Setting every piece in turn copies them only once."""
        if self.is_draft:
            return self
        draft = StateValues({})
        draft.regions, draft.pending, draft.shared = dict(self.regions), dict(self.pending), dict(self.shared)
        draft.is_draft, draft.key = True, None
        return draft


class Workspace:
    __slots__ = (
        "_always_has_steps",
        "_read",
        "_slots",
        "_written",
        "abandoned",
        "counts",
        "device",
        "guard",
        "has_steps",
        "input_lods",
        "keys",
        "moved",
        "output_places",
        "outputs",
        "state",
        "stream",
        "targets",
    )

    def __init__(
        self, guard: Guard, device: Place, stream: Stream | None, counts: Counter[str], has_steps: bool
    ) -> None:
        self.guard = guard
        self.device = device
        self.stream = stream
        self.counts = counts
        # Whether the next run has something to do before or after the runner.
        self.has_steps = self._always_has_steps = has_steps
        # The commit of a run sets these two. With no `outputs`, the output handles refuse to be read.
        self.outputs: Outputs | None = None
        self.state = StateValues({})
        # These three have an entry only where a caller has asked for it.
        self.input_lods: dict[str, LoD] = {}
        self.targets: dict[str, Region] = {}
        self.output_places: dict[str, Place] = {}
        self.abandoned: dict[Storage, AbandonedInput] = {}
        # For each slot, the memory that the next run reads or writes.
        self.keys: list[Hashable] = []
        # By slot, the start and end of that memory where it has changed since the spans were last needed.
        self.moved: dict[int, tuple[int, int]] = {}
        self._read, self._written = Spans(), Spans()
        self._slots: list[tuple[str, str]] = []

    def add_slot(self, role: str, name: str) -> int:
        """The index of a new slot."""
        self.keys.append(None)
        self._slots.append((role, name))
        return len(self.keys) - 1

    def check_overlap(self, index: int, region: Region, *, written: bool) -> None:
        """Refuse contiguous memory for a slot if an output would then overlap another tensor."""
        for _, _, other in self._overlapping(region, inputs_too=written):
            if other != index:
                (role, name), (other_role, other_name) = self._slots[index], self._slots[other]
                raise SharingError(
                    f"{role} {name!r}: the memory overlaps that of {other_role.lower()} {other_name!r}, "
                    "and the model would overwrite values that it still needs. Give each its own buffer."
                )

    def watch(self, buffer: AbandonedInput) -> None:
        self.has_steps = True
        self.abandoned.setdefault(buffer.region.storage, buffer)
        count = len(self.abandoned)
        if count >= 4 and not count & (count - 1):  # Seldom, for a program that reshapes and never runs.
            for storage, each in list(self.abandoned.items()):
                if not each.is_held() and each.is_unchanged():
                    del self.abandoned[storage]

    def check_abandoned(self) -> None:
        """Raise, once, for a write through a view that no longer feeds the model."""
        for storage, buffer in list(self.abandoned.items()):
            is_held = buffer.is_held()
            buffer.check(self._overlapping(buffer.region, inputs_too=True))
            if not is_held:
                del self.abandoned[storage]
        if not self.abandoned:
            self.forget_abandoned()

    def forget_abandoned(self) -> None:
        self.abandoned, self.has_steps = {}, self._always_has_steps

    def _overlapping(self, region: Region, *, inputs_too: bool) -> Iterator[tuple[int, int, int]]:
        for index, extent in self.moved.items():
            (self._written if self._slots[index][0] == "Output" else self._read).put(index, *extent)
        self.moved = {}
        for spans in (self._read, self._written) if inputs_too else (self._written,):
            for found in spans.overlapping(region.address, region.address + region.nbytes):
                role, name = self._slots[found[2]]
                if role != "State input" or self.state.shared.get(name):  # A run ends its sharing.
                    yield found
