"""What one predictor's slots share. It refers to none of them, so dropping the predictor frees it at once."""

from array import array
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import TypeAlias

import numpy as np

from tensorbind.errors import SharingError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.predictor.guard import Guard
from tensorbind.runtime.table import Outputs
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

_Regions: TypeAlias = Mapping[str, Region | None]


class StateValues:
    """All of the state, by input name. It never changes, so one assignment replaces or restores it."""

    __slots__ = ("key", "pending", "regions", "shared")

    def __init__(
        self, regions: _Regions, pending: Mapping[str, Shape | None], shared: frozenset[str] = frozenset()
    ) -> None:
        self.regions = regions
        self.pending = pending
        self.shared = shared
        keys = [region.key for region in regions.values() if region]
        # None while a piece has yet to be made.
        self.key = tuple(keys) if len(keys) == len(regions) else None

    def replaced(
        self, name: str, region: Region | None, pending: Shape | None, shared: bool
    ) -> "StateValues":
        sharing = self.shared | {name} if shared else self.shared - {name}
        return StateValues({**self.regions, name: region}, {**self.pending, name: pending}, sharing)


class Workspace:
    __slots__ = (
        "counts",
        "device",
        "ends",
        "guard",
        "input_lods",
        "keys",
        "output_places",
        "outputs",
        "starts",
        "state",
        "stream",
        "subjects",
        "targets",
    )

    def __init__(self, guard: Guard, device: Place, stream: Stream | None, counts: Counter[str]) -> None:
        self.guard = guard
        self.device = device
        self.stream = stream
        self.counts = counts
        # The commit of a run sets these two. With no `outputs`, the output handles refuse to be read.
        self.outputs: Outputs | None = None
        self.state = StateValues({}, {})
        # These three have an entry only where a caller has asked for it.
        self.input_lods: dict[str, LoD] = {}
        self.targets: dict[str, Region] = {}
        self.output_places: dict[str, Place] = {}
        # The rest have an entry for each slot. They describe the memory that the next run reads or writes.
        self.keys: list[Hashable] = []
        self.starts, self.ends = array("Q"), array("Q")
        self.subjects: list[str] = []

    def add_slot(self, subject: str) -> int:
        """The index of a new slot."""
        self.keys.append(None)
        self.starts.append(0)
        self.ends.append(0)
        self.subjects.append(subject)
        return len(self.keys) - 1

    def check_overlap(self, index: int, region: Region, *, written: bool) -> None:
        """Refuse contiguous memory for a slot if an output would then overlap another tensor."""
        start, end = region.address, region.address + region.nbytes
        overlaps = np.maximum(np.frombuffer(self.starts, np.uint64), start) < np.minimum(
            np.frombuffer(self.ends, np.uint64), end
        )
        others = [self.subjects[other] for other in overlaps.nonzero()[0] if other != index]
        if written:
            pieces = ((name, self.state.regions[name]) for name in self.state.shared)
            others += [f"State input {name!r}" for name, piece in pieces if piece and piece.overlaps(region)]
        for other in others:
            if written or other.startswith("Output"):
                raise SharingError(
                    f"{self.subjects[index]}: the memory overlaps that of {other[0].lower()}{other[1:]}, "
                    "and the model would overwrite values that it still needs. Give each its own buffer."
                )
