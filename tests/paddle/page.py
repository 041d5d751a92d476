"""Writes the table of verified forms into the compatibility page: `python -m tests.paddle.page`."""

from tensorbind.paddle.forms.signatures import JSON, PDMODEL, signatures
from tensorbind.paddle.forms.table import ANY_NUMBER, Tensor, describe, verified
from tests.paddle.peers import ROOT

PATH = ROOT / "docs" / "paddle-compatibility.md"
START, END = "<!-- generated: forms -->\n", "<!-- end of generated: forms -->\n"


def _word(trait):
    if trait == ANY_NUMBER:
        return "numbers"
    if isinstance(trait, Tensor):
        return f"*{trait.element}*"
    return (
        {True: "true", False: "false"}[trait] if isinstance(trait, bool) else describe(trait).replace("'", "")
    )


def _forms(signature):
    formats = {suffix: found for suffix in (JSON, PDMODEL) if (found := verified(signature.key, suffix))}
    listed = {}
    for name, argument in signature.arguments.items():
        words = {s: set(map(_word, found[name])) for s, found in formats.items() if argument.exists_in(s)}
        if argument.is_inert or not words:
            continue
        shared = set.intersection(*words.values())
        parts = [", ".join(sorted(shared))] * bool(shared)
        parts += [f"{', '.join(sorted(own - shared))} in {s}" for s, own in words.items() if own - shared]
        spelled = dict.fromkeys(name if suffix == JSON else argument.former for suffix in words)
        listed.setdefault("; ".join(parts), []).append(f"`{'/'.join(spelled)}`")
    kinds = [signature.kinds[suffix] if suffix in formats else "-" for suffix in (JSON, PDMODEL)]
    cell = "<br>".join(f"{', '.join(names)}: {values}" for values, names in listed.items())
    return f"`{'/'.join(dict.fromkeys(kinds))}`", cell


def text():
    rows = {}
    for name, cell in map(_forms, signatures().values()):
        rows.setdefault(cell, []).append(name)
    lines = ["", "| Operators | Inputs and attributes |", "|---|---|"]
    lines += [f"| {', '.join(names)} | {cell} |" for cell, names in rows.items()]
    before, _, rest = PATH.read_text("utf-8").partition(START)
    return before + START + "\n".join(lines) + "\n\n" + END + rest.partition(END)[2]


if __name__ == "__main__":
    PATH.write_text(text(), "utf-8")
