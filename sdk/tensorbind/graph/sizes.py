"""Sizes that are not known until a run, as polynomials in numbered symbols."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeAlias

_Product: TypeAlias = tuple[int, ...]


class Size:
    """Arithmetic gives a plain int where the symbols cancel, so equal sizes always compare equal."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: Mapping[_Product, int]) -> None:
        self.terms = terms
        self.symbols = frozenset(symbol for product in terms for symbol in product)
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __repr__(self) -> str:
        return " + ".join(
            "*".join([str(n), *(f"s{s}" for s in product)]) for product, n in self.terms.items()
        )

    def __add__(self, other: "Dim") -> "Dim":
        total = Counter(self.terms)
        total.update(_terms(other))
        return _simplified(total)

    def __mul__(self, other: "Dim") -> "Dim":
        total = Counter[_Product]()
        for first, m in self.terms.items():
            for second, n in _terms(other).items():
                total[tuple(sorted(first + second))] += m * n
        return _simplified(total)

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Dim: TypeAlias = int | Size


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """`whole / part`, if that is exact for every value of the symbols."""
    if isinstance(whole, int) and isinstance(part, int):
        return whole // part if part and not whole % part else None
    if not part:
        return None
    result: Dim = 0
    divisor, by = _leading(part)
    while whole:
        symbols, count = _leading(whole)
        rest = Counter(symbols)
        rest.subtract(divisor)
        if count % by or min(rest.values(), default=0) < 0:
            return None
        term = _simplified({tuple(sorted(rest.elements())): count // by})
        result, whole = result + term, whole - term * part
    return result


def symbols_of(value: object) -> frozenset[int]:
    return value.symbols if isinstance(value, Size) else frozenset()


def _terms(dim: Dim) -> Mapping[_Product, int]:
    return dim.terms if isinstance(dim, Size) else {(): dim}


def _leading(dim: Dim) -> tuple[_Product, int]:
    return max(_terms(dim).items(), key=lambda term: (len(term[0]), term[0][::-1]))


def _simplified(terms: Mapping[_Product, int]) -> Dim:
    kept = {symbols: count for symbols, count in terms.items() if count}
    return Size(kept) if any(kept) else kept.get((), 0)
