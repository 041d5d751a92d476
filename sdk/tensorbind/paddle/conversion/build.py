"""The steps from a Paddle model to an ONNX model."""

from collections.abc import Iterable

import onnx

from tensorbind.errors import ModelError
from tensorbind.paddle.conversion.foreign import ForeignOperators
from tensorbind.paddle.conversion.interface import relax
from tensorbind.paddle.errors import ConversionError
from tensorbind.paddle.lowering.program import Lowered
from tensorbind.paddle.program.excerpts import Excerpts
from tensorbind.paddle.program.parameters import read_parameters
from tensorbind.paddle.program.parsing import parse
from tensorbind.paddle.program.source import Source
from tensorbind.runtime.plain import load_on_cpu


class Build:
    """A model that is converted, and not yet trusted. Making it blocks, and raises ConversionError."""

    def __init__(self, source: Source, *, is_excerpt: bool = False) -> None:
        self.source, self.is_excerpt = source, is_excerpt
        self.program = parse(source.program, source.origin)
        parameters = read_parameters(self.program, source)
        self.excerpts = Excerpts(self.program, parameters, source)
        self._foreign = ForeignOperators(self.program, self.excerpts, source.origin)
        self.lowered = Lowered(self.program, parameters, source.origin, self._foreign)

    @property
    def unverified(self) -> list[str]:
        """The forms that are not in the table."""
        return list(dict.fromkeys(map(str, self.lowered.doubts)))

    def model(self, probes: Iterable[str] = ()) -> tuple[onnx.ModelProto, dict[str, list[int]]]:
        """A model that loads, and the shapes of the inputs that it takes in fewer sizes than Paddle."""
        try:
            model, fixed_sizes = relax(self.lowered.model(probes), self._foreign.has_sizes_built_in)
            load_on_cpu(model.SerializeToString())
        except (ModelError, onnx.shape_inference.InferenceError) as error:
            suspects = f" It has the unverified {'; '.join(self.unverified[:5])}." if self.unverified else ""
            raise ConversionError(
                f"{self.source.origin} was converted, but the result does not load.{suspects} "
                f"Export the model again, or run it on Paddle. The cause: {error}"
            ) from None
        return model, fixed_sizes
