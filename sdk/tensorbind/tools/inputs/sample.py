"""One set of inputs, ready to run."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorbind.errors import TensorbindError
from tensorbind.predictor import Predictor
from tensorbind.tensor import Tensor


@dataclass(frozen=True)
class Sample:
    """Values and LoD by input name. `generated` names the inputs that hold random values."""

    values: dict[str, Any]
    lods: dict[str, list[list[int]]]
    generated: tuple[str, ...] = ()
    follows: bool = False
    """Whether it takes the state that the sample before it left."""
    origin: str = ""
    """Which of several it is, such as a file's name."""

    def shapes(self) -> dict[str, list[int]]:
        return {
            name: list(value.shape) for name, value in self.values.items() if isinstance(value, np.ndarray)
        }

    def without(self, names: Collection[str]) -> "Sample":
        return replace(self, values={name: value for name, value in self.values.items() if name not in names})

    def feed(self) -> dict[str, Any]:
        """The argument for `predict`. Values with a LoD are copied into Tensors, and the rest are shared."""
        feed = dict(self.values)
        for name, lod in self.lods.items():
            feed[name] = tensor = Tensor(name=name)
            tensor.copy_from_cpu(self.values[name])
            tensor.set_lod(lod)
        return feed

    def run(self, predictor: Predictor) -> dict[str, Any]:
        """The outputs of one run, from a fresh state unless it `follows`. The caller owns them. Blocks."""
        if predictor.state_pairs() and not self.follows:
            predictor.reset_state()
        with self.naming_errors():
            outputs = predictor.predict(self.feed())
        if outputs or not (pairs := predictor.state_pairs()):
            return outputs
        state = predictor.get_state()  # state="auto" leaves it out, and it is all that there is.
        return {name: state[fed] for name, fed in pairs.items()}

    def grows_state(self, predictor: Predictor) -> bool:
        """Whether a run from a fresh state changes the state's size. It makes that run."""
        if not predictor.state_pairs():
            return False
        predictor.reset_state()
        before = predictor.get_state()
        self.run(predictor)
        after = predictor.get_state()
        return any(np.shape(value) != np.shape(before.get(name, ())) for name, value in after.items())

    def naming_errors(self) -> AbstractContextManager[None]:
        return naming_errors(self.origin)


@contextmanager
def naming_errors(origin: str) -> Iterator[None]:
    """Put `origin` before the message of an error that does not name it."""
    try:
        yield
    except TensorbindError as error:
        if origin not in str(error):
            error.args = (f"{origin}: {error}",)
        raise
