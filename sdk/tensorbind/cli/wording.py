"""Numbers and shapes as people read them."""

from collections.abc import Mapping, Sequence

BUSY_MACHINE = (
    "Other programs were using the CPU, which favours fewer threads. Measure again when it is idle."
)


def duration(milliseconds: float) -> str:
    if milliseconds < 0.9995:
        return f"{milliseconds * 1000:.3g} us"
    return f"{milliseconds:.3g} ms" if milliseconds < 999.5 else f"{milliseconds / 1000:,.2f} s"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def workload(shapes: Mapping[str, Sequence[int]], generated: Sequence[str]) -> str:
    listed = (f"{name} {list(shape)}{' (generated)' * (name in generated)}" for name, shape in shapes.items())
    return f"Inputs: {', '.join(listed) or 'none'}"


def passes_lines(applied: dict[str, int], left_out: dict[str, str]) -> list[str]:
    done = ", ".join(f"{name} ({count})" for name, count in applied.items())
    return [f"Passes: {done or 'none'}", *(f"  Left out {name}: {why}" for name, why in left_out.items())]
