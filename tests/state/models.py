"""Small models with each kind of state."""

import numpy as np

from tests.models.sessions import DecodingLoop
from tests.support.graphs import model, session

# As Optimum merges a decoder: `logits` is the sum of all tokens so far and twice the encoder's output.
MERGED = model("""(float[batch, 1, new, 1] token, float[batch, 1, frames, 1] encoded,
    float[batch, 1, past, 1] past_own, float[batch, 1, frames_out, 1] past_cross, bool[1] use_cache_branch)
  => (float[batch, 1, 1, 1] logits, float[batch, 1, total, 1] present_own,
      float[batch, 1, frames_out, 1] present_cross) {
  axis = Constant<value_ints = [2]>()
  logits, present_own, present_cross = If(use_cache_branch) <
    then_branch = later () => (l1, own1, cross1) {
        own1 = Concat<axis = 2>(past_own, token)
        a = ReduceSum(own1, axis)
        b = ReduceSum(past_cross, axis)
        l1 = Add(a, b)
        cross1 = Constant<value = float[0, 1, 1, 1] {}>()
    },
    else_branch = first () => (l2, own2, cross2) {
        own2 = Identity(token)
        cross2 = Add(encoded, encoded)
        c = ReduceSum(own2, axis)
        d = ReduceSum(cross2, axis)
        l2 = Add(c, d)
    }>
}""")
# The batch is the state's second axis, and no name says what anything is.
RECURRENT = model(
    """(float[a, b, 3] x, float[1, c, 4] p) => (float[d, 1, e, 4] y, float[1, f, 4] q) {
    y, q = GRU<hidden_size = 4>(x, w, r, "", "", p)
}""",
    w=np.random.default_rng(0).standard_normal((1, 12, 3), np.float32),
    r=np.random.default_rng(1).standard_normal((1, 12, 4), np.float32),
)


def alone(source, tokens):
    """The logits at each of these tokens, from one plain run of a model or a session."""
    return DecodingLoop(source if hasattr(source, "run") else session(source)).step([tokens])[0]


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
