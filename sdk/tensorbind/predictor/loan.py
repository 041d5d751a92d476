"""A predictor that is lent to one caller after another.

Each caller gets a Predictor and handles of its own, over the lender's slots. When the loan ends they are cut
off from those, so nothing that a caller keeps can see or disturb the next one's work.
"""

from typing import Any

from tensorbind.predictor.guard import Guard, lease_ended
from tensorbind.predictor.predictor import Predictor
from tensorbind.runtime.control import RunControl
from tensorbind.tensor.slot import Slot


class _EndedSlot(Slot):
    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return super().__getattribute__(name)
        raise lease_ended()


_ENDED_SLOT: Any = _EndedSlot("", None, None, None)  # type: ignore[abstract]
_ENDED_GUARD = Guard(RunControl())
_ENDED_GUARD.block(lease_ended)


def reset_for_reuse(predictor: Predictor) -> None:
    """Leave nothing of one user's for the next to see. Buffers and CUDA graphs stay."""
    predictor._guarded(predictor._slots.reset)


def lend(lender: Predictor) -> Predictor:
    """A predictor for one caller, until `end_loan`. No memory is copied."""
    lent = object.__new__(type(lender))
    vars(lent).update(vars(lender))
    lent._make_handles(leased=True)
    lent._give_back = end_loan
    return lent


def end_loan(lent: Predictor) -> None:
    """Make the predictor and its handles raise from now on. It may be repeated. Results stay valid."""
    lent._guard = _ENDED_GUARD
    for given in lent._inputs.values():
        given._slot = given._input = _ENDED_SLOT
    for result in (*lent._outputs.values(), *lent._views.values()):
        result._slot = result._output = _ENDED_SLOT
