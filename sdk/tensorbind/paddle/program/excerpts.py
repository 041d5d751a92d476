"""One operation of a program, as a model of its own."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from tensorbind.dtypes import Array
from tensorbind.paddle.program.model import Operation, Program, walk
from tensorbind.paddle.program.parameters import parameter_file
from tensorbind.paddle.program.parsing import format_of
from tensorbind.paddle.program.source import Source

_CONSTANTS = ("assign_value", "fill_constant", "full", "full_int_array")


class Excerpts:
    def __init__(self, program: Program, parameters: Mapping[str, Array], source: Source) -> None:
        self._program, self._parameters, self._source = program, parameters, source
        everywhere = list(walk(program.operations))
        self._read = {name for each in everywhere for name in each.reads} | set(program.outputs.values())
        self.writes = Counter(name for each in everywhere for name in each.writes)
        self._constants = {
            name: each
            for each in everywhere
            if each.kind in _CONSTANTS and not each.reads
            for name in each.writes
            if self.writes[name] == 1
        }

    def results(self, operation: Operation) -> list[str]:
        """Those of its outputs that the program uses."""
        stored = self._program.parameters.values()
        return [name for name in operation.writes if name in self._read and name not in stored]

    def of(self, operation: Operation, *, sized: bool = True) -> Source:
        """It keeps its constants and parameters, and what else it reads becomes an input."""
        program, reads = self._program, dict.fromkeys(operation.reads)
        operations = [*(self._constants[name] for name in reads if name in self._constants), operation]
        text = format_of(program).alone(program, operations, self.results(operation), sized=sized)
        used = [variable for _, variable in sorted(program.parameters.items()) if variable in reads]
        return replace(
            self._source, program=text, parameters=parameter_file(self._parameters[v] for v in used)
        )
