"""Writes small .pdmodel programs, with no Paddle."""

from tensorbind.paddle.program import schema

_NUMBERS = {name: number for number, (name, _) in schema.ELEMENTS.items()}
_FIELDS = {bool: "flag", int: "integer", float: "real", str: "text"}


def op(kind, inputs, outputs, **attributes):
    """Slots map to the names of their variables, with spaces between them."""
    return kind, inputs, outputs, attributes


def write(folder, variables, inputs, outputs, *operators, with_lod=()):
    """The program's path. `variables` has a shape for each name, or a pair of a type and a shape."""
    program = schema.ProgramMessage()
    block = program.blocks.add()
    block.MergeFromString(b"\x08\x00\x10" + b"\xff" * 9 + b"\x01")  # Its number is 0, and its parent's -1.
    for name, kind in (("feed", schema.FEEDS), ("fetch", schema.FETCHES)):
        block.variables.add(name=name, persistable=True).type.kind = kind
    for name, declared in variables.items():
        element, shape = declared if isinstance(declared, tuple) else ("float32", declared)
        made = block.variables.add(name=name).type
        made.kind, made.dense.tensor.element, made.dense.tensor.sizes[:] = (
            schema.DENSE_TENSOR,
            _NUMBERS[element],
            shape,
        )
        made.dense.lod_levels = int(name in with_lod)
    feeds = [op("feed", {"X": "feed"}, {"Out": name}, col=at) for at, name in enumerate(inputs.split())]
    fetches = [op("fetch", {"X": name}, {"Out": "fetch"}, col=at) for at, name in enumerate(outputs.split())]
    for kind, reads, writes, attributes in (*feeds, *operators, *fetches):
        stored = block.operators.add(type=kind)
        for slots, given in ((stored.inputs, reads), (stored.outputs, writes)):
            for slot, names in given.items():
                slots.add(name=slot, values=names.split())
        for name, value in attributes.items():
            field = _FIELDS[type(value[0])] + "s" if isinstance(value, list) else _FIELDS[type(value)]
            value = value.encode() if isinstance(value, str) else value
            stored.attributes.add(name=name, kind=schema.ATTRIBUTE_FIELDS.index(field), **{field: value})
    (folder / "model.pdmodel").write_bytes(program.SerializeToString())
    return folder / "model.pdmodel"


def chain(folder, *steps, shape=(-1, 4)):
    """From x through each pair of an operator and its attributes."""
    names = ["x", *(f"after_{kind}" for kind, _ in steps)]
    operators = [
        op(kind, {"X": names[at]}, {"Out": names[at + 1]}, **given) for at, (kind, given) in enumerate(steps)
    ]
    return write(folder, {name: list(shape) for name in names}, "x", names[-1], *operators)
