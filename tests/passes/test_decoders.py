import numpy as np
import onnx
import pytest

from tests.passes.models import assert_same_results, operators, rewritten, unchecked
from tests.support import graphs

ROTARY = """(float[b, 2, s, 8] x, float[b, s, 4] angles, float[b, s, 4] others) => (float[b, 2, s, 8] y) {{
    both = Concat<axis = -1>(angles, {second})
    wide = Unsqueeze(both, one)
    c = Cos(wide)
    cos = Mul(c, {factor})
    sin = Sin(wide)
    low = Slice(x, zero, {middle}, three)
    high = Slice(x, {middle}, far, three)
    negated = Neg(high)
    turned = Concat<axis = -1>({order})
    plain = Mul(x, cos)
    other = Mul(turned, sin)
    y = Add(plain, other)
}}"""
_NUMBERS = {"zero": [0], "one": [1], "three": [3], "four": [4], "far": [2**62], "half": np.float32(0.5)}


def rotary(**changes):
    parts = {"second": "angles", "factor": "half", "middle": "four", "order": "negated, low"} | changes
    text = ROTARY.format(**parts)
    constants = _NUMBERS | {"each": np.arange(8, dtype=np.float32)}
    return onnx.load_from_string(graphs.model(text, **{n: v for n, v in constants.items() if n in text}))


def test_rotary_positions_become_one_node_for_any_batch_and_length():
    random, changed = np.random.default_rng(0), rewritten(rotary(), "fuse_rotary")
    assert (changed.applied, changed.rejected) == ({"fuse_rotary": 1}, {})
    feeds = [
        {"x": random.random((b, 2, s, 8), np.float32)}
        | {name: 9 * random.random((b, s, 4), np.float32) for name in ("angles", "others")}
        for b, s in [(1, 1), (3, 1), (1, 5), (2, 7), (0, 3), (2, 0)]
    ]
    assert_same_results(rotary(), changed.model, feeds)


@pytest.mark.parametrize(
    "change",
    [{"second": "others"}, {"factor": "each"}, {"middle": "three"}, {"order": "low, negated"}],
    ids=str,
)
def test_other_rotations_are_left(change):
    assert "RotaryEmbedding" not in operators(unchecked(rotary(**change), "fuse_rotary"))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("0, 2, 3, 1", "0, 3, 1, 2", "Identity"),
        ("0, 1, 2, 3", "0, 1, 2, 3", "Identity"),
        ("0, 1, 3, 2", "0, 1, 2, 3", "Reshape Transpose Transpose Reshape"),
        ("0, 2, 3, 1", "0, 2, 3, 1", "Reshape Transpose Transpose Reshape"),
    ],
)
def test_only_reshapes_that_undo_each_other_go(first, second, expected):
    text = f"""(float[b, 2, 4] x) => (float[b, 2, 4] y) {{
        split = Reshape(x, heads)
        one = Transpose<perm = [{first}]>(split)
        two = Transpose<perm = [{second}]>(one)
        y = Reshape(two, whole)
    }}"""
    model = onnx.load_from_string(graphs.model(text, heads=[0, 0, 2, 2], whole=[0, 0, 4]))
    changed = unchecked(model, "cancel_reshapes")
    assert operators(changed) == expected
    assert_same_results(model, changed, [{"x": graphs.floats(3, 2, 4)}])
