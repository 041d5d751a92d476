"""onnxruntime's fused attention on CUDA, on each path that its provider picks, against the CPU."""

import numpy as np
import onnx.parser
import pytest

from tensorbind.runtime.environment import ort
from tensorbind.tools import inspect_model
from tests.support.graphs import model, predictor, session

# ---- MultiHeadAttention, as the pass writes it ---------------------------------------------------------


def attention(kind, keys, *, masked=True, heads=2, width=8):
    """With `keys` of "n", there are as many keys as queries."""
    kind = "float" if kind == np.float32 else "float16"
    mask = f", {kind}[b, 1, n, {keys}] mask" * masked
    return model(
        f"""({kind}[b, {heads}, n, {width}] q, {kind}[b, {heads}, {keys}, {width}] k,
             {kind}[b, {heads}, {keys}, {width}] v {mask}) => ({kind}[b, {heads}, n, {width}] y) {{
            t = Transpose<perm = [0, 1, 3, 2]>(k)
            s = MatMul(q, t)
            {"m = Add(s, mask)" * masked}
            w = Softmax({"m" if masked else "s"})
            y = MatMul(w, v)
        }}"""
    )


def assert_like_the_cpu(p, source, kind, queries, keys):
    random, (_, heads, _, width) = np.random.default_rng(0), p.input_specs()[0].shape
    lengths = {"q": queries, "k": keys, "v": keys}
    feed = {name: random.uniform(-1, 1, (2, heads, n, width)).astype(kind) for name, n in lengths.items()}
    if "mask" in p.get_input_names():
        hidden = random.random((2, 1, queries, keys)) < 0.3
        # Left padding hides every key from a query. In float16 such a row is all rounding.
        hidden[1, 0, 0] = kind == np.float32
        feed["mask"] = np.where(hidden, np.finfo(kind).min, 0).astype(kind)
    expected, tolerance = session(source).run(None, feed)[0], 1e-5 if kind == np.float32 else 4e-3
    np.testing.assert_allclose(p.predict(feed)["y"], expected, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    ("kind", "sizes", "lengths", "form"),
    [
        (np.float32, "n", [(7, 7), (256, 256)], {}),  # Unfused, then memory-efficient.
        (np.float32, "m", [(5, 7), (5, 301)], {"masked": False}),
        (np.float32, 1104, [(3, 1104), (16, 1104)], {}),
        (np.float32, "n", [(3, 3)], {"heads": 40, "width": 130}),  # More than a block has threads.
        (np.float32, "n", [(3, 3)], {"width": 5}),
        (np.float16, "n", [(7, 7), (8, 8)], {}),
        (np.float16, "m", [(5, 7), (1, 600)], {"masked": False}),  # Flash, whole and in parts.
    ],
)
def test_fused_attention_gives_the_cpus_results(cuda_device, kind, sizes, lengths, form):
    source = attention(kind, sizes, **form)
    p = predictor(source, cuda_device)
    assert p.applied_passes().applied == {"fuse_attention": 1}
    for queries, keys in lengths:
        assert_like_the_cpu(p, source, kind, queries, keys)


def test_fused_attention_takes_an_empty_batch(cuda_device):
    p = predictor(attention(np.float32, "n"), cuda_device)
    assert p.applied_passes().applied == {"fuse_attention": 1}
    feed = dict.fromkeys("qkv", np.zeros((0, 2, 3, 8), np.float32))
    assert p.predict(feed | {"mask": np.zeros((0, 1, 3, 3), np.float32)})["y"].shape == (0, 2, 3, 8)


@pytest.mark.parametrize(("kind", "queries", "keys"), [(np.float32, 16, 301), (np.float16, 8, 11)])
def test_a_mask_over_new_tokens_and_a_past_runs_at_any_length(cuda_device, kind, queries, keys):
    source = attention(kind, "m")
    assert_like_the_cpu(predictor(source, cuda_device), source, kind, queries, keys)


# ---- GroupQueryAttention -------------------------------------------------------------------------------

HEADS, GROUPS = 4, 2
TOTALS = {
    "an input": (", int32 total", ""),
    "the capacity": ("", "size = Shape<start = 2, end = 3>(keys) total = Cast<to = 6>(size)"),
    "the longest row": (
        "",
        "most = ReduceMax(last) one = Constant<value = int32 {1}>() total = Add(most, one)",
    ),
}


def grouped(width=16, kind="float16", total="an input", settings=""):
    given, computed = TOTALS[total]
    cache, rotary = f"{kind}[b, {GROUPS}, c, {width}]", "do_rotary" in settings
    tables = f", {kind}[c, {width // 2}] cos, {kind}[c, {width // 2}] sin" * rotary
    text = f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        step ({kind}[b, s, {HEADS * width}] q, {kind}[b, s, {GROUPS * width}] k,
              {kind}[b, s, {GROUPS * width}] v, {cache} keys, {cache} values, int32[b] last {given} {tables})
        => ({kind}[b, s, {HEADS * width}] y, {cache} new_keys, {cache} new_values) {{
            {computed}
            y, new_keys, new_values = com.microsoft.GroupQueryAttention
                <num_heads = {HEADS}, kv_num_heads = {GROUPS} {settings}>
                (q, k, v, keys, values, last, total {", cos, sin" * rotary})
        }}"""
    return onnx.parser.parse_model(text).SerializeToString()


def new_tokens(random, rows, count, width, kind=np.float16):
    sizes = {"q": HEADS, "k": GROUPS, "v": GROUPS}
    return {name: random.standard_normal((rows, count, n * width)).astype(kind) for name, n in sizes.items()}


class Decoder:
    """A session with one buffer as both past and present. A step's other buffers stay put, for a replay."""

    def __init__(self, source, device, rows, capacity, width, **options):
        provider = "CPUExecutionProvider" if device == "cpu" else ("CUDAExecutionProvider", options)
        self._session = ort().InferenceSession(source, providers=[provider])
        self._device, self._binding, self._buffers = device, self._session.io_binding(), {}
        self.cache = {}
        for name in "keys", "values":
            self.cache[name] = self._holding(name, np.zeros((rows, GROUPS, capacity, width), np.float16))
            self._binding.bind_ortvalue_input(name, self.cache[name])
            self._binding.bind_ortvalue_output(f"new_{name}", self.cache[name])

    def _holding(self, name, array):
        if (name, array.shape) not in self._buffers:
            self._buffers[name, array.shape] = ort().OrtValue.ortvalue_from_shape_and_type(
                array.shape, array.dtype, "cpu" if name == "total" else self._device, 0
            )
        self._buffers[name, array.shape].update_inplace(array)
        return self._buffers[name, array.shape]

    def run(self, feed, lengths, total):
        feed = feed | {"last": np.array(lengths, np.int32) - 1, "total": np.array([total], np.int32)}
        for each in self._session.get_inputs():
            if each.name in feed:
                self._binding.bind_ortvalue_input(each.name, self._holding(each.name, feed[each.name]))
        result = self._holding("y", np.zeros_like(feed["q"]))
        self._binding.bind_ortvalue_output("y", result)
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        return result.numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-2, equal_nan=False)


# By the kernel that does a step: the width of a head, the cache's capacity, and the provider's options.
PATHS = {
    "kernel_mha": (64, 24, {}),
    "flash_fwd_splitkv_kernel": (16, 24, {}),
    "flash_fwd_splitkv_combine_kernel": (16, 600, {}),
    "attention_kernel_batched_impl_right_padding": (16, 24, {"sdpa_kernel": 2}),
    "UnfusedSoftmaxKernel": (16, 24, {"sdpa_kernel": 16}),
}
SETTINGS = "", ", do_rotary = 1, local_window_size = 4, scale = 0.2"


@pytest.mark.parametrize("settings", SETTINGS, ids=["plain", "rotary and a window"])
@pytest.mark.parametrize("prompts", [[5, 2, 4], [3]], ids=["uneven rows", "one row"])
@pytest.mark.parametrize("kernel", PATHS)
def test_a_shared_cache_gives_the_cpus_results(mock, kernel, prompts, settings):
    (width, capacity, options), random = PATHS[kernel], np.random.default_rng(0)
    source, rows, lengths = grouped(width, settings=settings), len(prompts), np.zeros(len(prompts), int)
    pair = [Decoder(source, device, rows, capacity, width, **options) for device in ("cuda", "cpu")]
    angles = random.uniform(0, 6, (capacity, width // 2))
    tables = {"cos": np.cos(angles).astype(np.float16), "sin": np.sin(angles).astype(np.float16)}
    # onnxruntime takes a second prompt only for a batch of one.
    for counts in [prompts, *[[4]] * (rows == 1), *[[1] * rows] * 3]:
        total = capacity if lengths.any() else max(counts)
        lengths += counts
        feed = new_tokens(random, rows, max(counts), width) | tables
        with mock.trace() as calls:
            actual, expected = (each.run(feed, lengths, total) for each in pair)
        for row, count in enumerate(counts):
            assert_close(actual[row, :count], expected[row, :count])
    for name in "keys", "values":
        actual, expected = (each.cache[name].numpy() for each in pair)
        for row, length in enumerate(lengths):
            assert_close(actual[row, :, :length], expected[row, :, :length])
    is_short = "combine" in kernel and settings  # A window is not worth splitting.
    assert is_short or any(kernel in call for call in calls)


@pytest.mark.parametrize("kernel", PATHS)
def test_one_graph_serves_every_step_if_the_total_is_the_capacity(mock, kernel):
    (width, capacity, options), random = PATHS[kernel], np.random.default_rng(0)
    replayed = Decoder(grouped(width), "cuda", 2, capacity, width, enable_cuda_graph=1, **options)
    plain = Decoder(grouped(width), "cpu", 2, capacity, width)
    for step in range(1, 9):
        mock.reset_counts()
        given = new_tokens(random, 2, 1, width), [step, step + 3], capacity
        assert_close(replayed.run(*given), plain.run(*given))
    assert (mock.calls()["cudaGraphLaunch"], mock.calls()["cudaLaunchKernel"]) == (1, 0)


@pytest.mark.parametrize(
    ("kind", "total", "reason"),
    [
        ("float16", "an input", None),
        ("float16", "the capacity", None),
        ("float16", "the longest row", "GroupQueryAttention reads 'total' on the host"),
        ("float", "the capacity", "compute on the CPU"),
    ],
)
def test_grouped_attention_is_captured_only_where_a_replay_is_right(device, kind, total, reason):
    source, random = grouped(64, kind, total), np.random.default_rng(0)
    outlook = inspect_model(source).cuda
    assert outlook.graphs_apply if reason is None else reason in outlook.graphs_reason
    if device == "cpu":
        return
    p, plain = predictor(source, device, cuda_graphs="auto"), session(source)
    numbers = np.float16 if kind == "float16" else np.float32
    for longest in [4] * 4 + [9] * 4:
        feed = new_tokens(random, 2, 1, 64, numbers) | {"last": np.array([longest - 1, 2], np.int32)}
        feed |= {name: random.random((2, GROUPS, 12, 64)).astype(numbers) for name in ("keys", "values")}
        feed |= {"total": np.array(longest, np.int32)} if total == "an input" else {}
        assert_close(p.predict(feed)["y"], plain.run(["y"], feed)[0])
    assert p.graph_status().captured == (0 if reason else 2 if total == "an input" else 1)
