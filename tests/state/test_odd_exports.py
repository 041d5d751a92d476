"""state="auto" on models that are not laid out as Optimum's: each is stepped rightly, or refused."""

import json

import numpy as np
import onnx
import pytest

import tensorbind as tb
from tensorbind.generation import Generator
from tests.models.sessions import DecodingLoop
from tests.state.models import MERGED, alone, assert_close
from tests.support.graphs import model, predictor, session

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(0, 100, (3, 20))
WORDS, PLACES = (RANDOM.standard_normal((rows, 8), np.float32) for rows in (100, 10))
CONSTANTS = {"words": WORDS, "places": PLACES, "low": np.float32(-1e9), "zero": 0, "one": 1, "two": 2}
CONSTANTS |= {"first": [0], "second": [1], "end": [99], "nothing": np.float32(0), "unit": np.float32(1)}


def with_sizes(path, **sizes):
    """The bytes of an export in which these axes have fixed sizes."""
    proto = onnx.load(path)
    for value in *proto.graph.input, *proto.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    return proto.SerializeToString()


def test_streams_of_an_export_with_a_batch_of_one_each_have_a_cache(exported, device):
    p = predictor(with_sizes(exported("llama"), batch=1), device, state="auto")
    assert "append_cache_in_place" in p.applied_passes().applied
    streams = tb.Streams(p)
    rows = [streams.open() for _ in TOKENS]
    streams.step({stream: {"input_ids": TOKENS[at : at + 1, :4]} for at, stream in enumerate(rows)})
    rows[0] = rows[0].fork()
    rows[1].set_state(rows[1].get_state())
    results = streams.step(
        {stream: {"input_ids": TOKENS[at : at + 1, 4:5]} for at, stream in enumerate(rows)}
    )
    for text, outputs in zip(TOKENS, results.values(), strict=True):
        assert_close(outputs["logits"][0, 0], alone(exported("llama"), text[:5])[-1])


def test_a_batch_of_a_fixed_size_gets_masks_and_positions_of_that_size(exported):
    source = with_sizes(exported("llama"), batch=2)
    p, loop = predictor(source, state="auto"), DecodingLoop(session(source), 2)
    assert_close(p.predict({"input_ids": TOKENS[:2, :4]})["logits"], loop.step(TOKENS[:2, :4]))
    padded = p.predict({"input_ids": TOKENS[:2, 4:6], "attention_mask": [[0, 1]] * 2})["logits"]
    assert_close(padded[:, 1:], loop.step(TOKENS[:2, 5:6]))
    with pytest.raises(tb.ShapeError, match="free batch size"):
        p.predict({"input_ids": TOKENS[:2, :2], "attention_mask": [[0, 1], [1, 1]]})


def test_a_flag_is_set_after_the_first_step_of_state_that_does_not_grow():
    text = """(float[n, 2] x, float[n, 3] kept, bool[1] warm) => (float[n, 3] y, float[n, 3] later) {
        later = If(warm) <
            then_branch = again () => (a) { c = Concat<axis = 1>(kept, x) a = Slice(c, at, end, second) },
            else_branch = once () => (b) { b = Pad(x, pads) }>
        y = Abs(later)
    }"""
    p = predictor(model(text, at=[2], pads=[0, 1, 0, 0], **CONSTANTS), state="auto")
    p.set_state(p.get_state())
    assert [p.predict({"x": [[n, n]]})["y"].tolist() for n in (1, 2)] == [[[0, 1, 1]], [[1, 2, 2]]]


@pytest.mark.parametrize("kind", ["float", "int64"])
def test_positions_that_are_data_are_not_made(kind):
    text = """(T[n, 2] x, T[n, 2] positions, T[n, 2] state_in) => (T[n, 2] state_out) {
        moved = Add(x, positions)
        state_out = Add(moved, state_in)
    }"""
    assert predictor(text.replace("T", kind), state="auto").get_input_names() == ["x", "positions"]


def test_a_window_may_have_its_newest_values_first():
    text = """(float[n, t, 2] u, float[n, 1, 2] v) => (float[n, 1, 2] w, float[n, 1, 2] y) {
        all = Concat<axis = 1>(u, v)
        w = Slice(all, first, second, second)
        y = ReduceSum(all, second)
    }"""
    assert predictor(model(text, **CONSTANTS), state="auto").state_pairs() == {"w": "v"}


@pytest.mark.parametrize(
    "result", ["y = Sub(later, kept)", "all = Concat<axis = 1>(kept, x) y = Slice(all, first, end, second)"]
)
def test_the_next_state_need_not_read_the_last(result):
    text = f"""(float[n, 4] x, float[n, 2] kept) => (float[n, 2] y, float[n, 2] later) {{
        later = MatMul(x, w)
        {result}
    }}"""
    constants = CONSTANTS | {"w": WORDS[:4, :2], "end": [2]}
    named = text.replace("kept", "state_in").replace("later", "state_out")
    assert predictor(model(named, **constants), state="auto").state_pairs() == {"state_out": "state_in"}
    if "Sub" in result:
        with pytest.raises(tb.ConfigError, match="whether 'y' or 'later' feeds 'kept'"):
            predictor(model(text, **constants), state="auto")


def test_the_length_of_a_window_is_not_taken_for_its_rows():
    text = """(float[1, t] x, float[1, old] past) => (float[1, 1] y, float[1, new] present) {
        all = Concat<axis = 1>(past, x)
        y = ReduceMean(all, second)
        present = Slice(all, back, end, second)
    }"""
    with pytest.raises(tb.ConfigError, match="first shape of input 'past'"):
        predictor(model(text, back=[-4], **CONSTANTS), state="auto")


@pytest.mark.parametrize(
    ("state", "others", "outputs"),
    [("auto", "", None), ("auto", ", float[n, 1] y", ["h_out"]), ({"h_out": "h"}, "", None)],
)
def test_state_is_a_result_if_it_is_named_or_is_all_there_is(device, state, others, outputs):
    text = f"(float[n, 1] x, float[n, 1] h) => (float[n, 1] h_out{others}) {{ h_out = Add(x, h) y = Neg(h) }}"
    p = predictor(text, device, state=state, outputs=outputs)
    assert [p.predict({"x": [[2]]})["h_out"].item() for _ in range(2)] == [2, 4]
    streams = tb.Streams(p)
    feeds = {streams.open(): {"x": [[n]]} for n in (1, 2)}
    streams.step(feeds)
    assert [each["h_out"].item() for each in streams.step(feeds).values()] == [2, 4]
    assert [spec.name for spec in streams.output_specs()] == ["h_out"]


def attending(mask, masking, past="past", kept="Identity(keys)", more=""):
    """One layer of attention, in which `masking` makes `masked` from `scores` and the mask `wide`."""
    text = f"""(int64[n, 1] ids, {mask}, float[n, {past}, 8] old{more})
      => (float[n, 1, 8] y, float[n, length, 8] new) {{
        x = Gather(words, ids)
        keys = Concat<axis = 1>(old, x)
        new = {kept}
        turned = Transpose<perm = [0, 2, 1]>(keys)
        scores = MatMul(x, turned)
        wide = Unsqueeze({mask.split()[-1]}, second)
        {masking}
        weights = Softmax(masked)
        y = MatMul(weights, keys)
    }}"""
    return model(text, **CONSTANTS)


@pytest.mark.parametrize(
    ("mask", "masking"),
    [
        ("bool[n, total] mask", "masked = Where(wide, low, scores)"),
        ("bool[n, total] attention_mask", "seen = Not(wide) masked = Where(seen, scores, low)"),
        ("float[n, total] attention_mask", "bias = Mul(wide, low) masked = Add(scores, bias)"),
    ],
)
def test_a_mask_that_hides_where_it_is_one_is_refused(mask, masking):
    with pytest.raises(tb.ConfigError, match=r"hides the tokens.*long form"):
        predictor(attending(mask, masking), state="auto")


def test_a_mask_that_is_added_is_not_read_as_ones_and_zeros():
    p = predictor(attending("float[n, total] attention_mask", "masked = Add(scores, wide)"), state="auto")
    assert_close(p.predict({"ids": [[3]]})["y"][0, 0], WORDS[3])
    with pytest.raises(tb.ArgumentError, match="0 at padding"):
        p.predict({"ids": [[3]], "attention_mask": [[-1e9]]})


def test_the_mask_of_a_window_that_slides_is_the_callers():
    source = attending(
        "bool[n, 4] attention_mask",
        "masked = Where(wide, scores, low)",
        past=3,
        kept="Slice(keys, second, end, second)",
        more=", int64[n, 1] position_ids",
    )
    assert predictor(source, state="auto").get_input_names() == ["ids", "attention_mask"]


STATIC = """(int64[1, {tokens}] ids, int64[1] input_pos, float[4, 8] cache_in)
  => (float[1, 8] y, float[4, 8] cache_out) {{
    row = Squeeze(ids, first)
    x = Gather(words, row)
    at = Unsqueeze(input_pos, second)
    cache_out = ScatterND(cache_in, at, x)
    y = ReduceSum(cache_out, first)
}}"""


def test_a_cache_of_a_fixed_size_is_the_longest_context():
    p = predictor(model(STATIC.format(tokens=1), **CONSTANTS), state="auto")
    assert_close([p.predict({"ids": [[n]]})["y"][0] for n in range(4)], WORDS[:4].cumsum(0))
    with pytest.raises(tb.ShapeError, match="longest context is 4"):
        p.predict({"ids": [[4]]})


def test_one_position_for_any_number_of_tokens_is_refused():
    with pytest.raises(tb.ConfigError, match="any number of tokens"):
        predictor(model(STATIC.format(tokens="new"), **CONSTANTS), state="auto")


@pytest.mark.parametrize(
    "counting",
    [
        # As BART and OPT count.
        "steps = Range(zero, count, one) at = Add(steps, length)",
        """sums = CumSum(attention_mask, one) real = Mul(sums, attention_mask) all = Sub(real, one)
        start = Unsqueeze(length, first) at = Slice(all, start, end, second)""",
    ],
    ids=["from the cache", "from the mask"],
)
def test_the_longest_context_is_found_where_the_graph_counts_positions(counting):
    text = f"""(int64[n, t] ids, int64[n, total] attention_mask, float[n, past, 8] old)
      => (float[n, t, 8] y, float[n, total, 8] new) {{
        a = Shape(ids) count = Gather(a, one) b = Shape(old) length = Gather(b, one)
        {counting}
        shifted = Add(at, two)
        x = Gather(words, ids) place = Gather(places, shifted) y = Add(x, place)
        new = Concat<axis = 1>(old, y)
    }}"""
    p = predictor(model(text, **CONSTANTS), state="auto")
    assert_close(p.predict({"ids": TOKENS[:1, :8]})["y"][0], WORDS[TOKENS[0, :8]] + PLACES[2:])
    with pytest.raises(tb.ShapeError, match="longest context is 8"):
        p.predict({"ids": [[1]]})


def test_scaled_rotary_positions_pass_the_stated_limit(exported, tmp_path):
    (tmp_path / "model.onnx").write_bytes(exported("llama").read_bytes())
    stated = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    p = predictor(tmp_path / "model.onnx", state="auto")
    p.predict({"input_ids": TOKENS[:1, :9]})
    assert p.state_lengths() == [9]


def grouped(lengths, window=-1):
    """An export that has GroupQueryAttention. `lengths` makes each row's `count` of tokens."""
    text = f"""(int64[n, t] input_ids, int64[n, total] attention_mask,
        float[n, 1, past, width] "past_key_values.k", float[n, 1, past, width] "past_key_values.v")
      => (float[n, t, 8] logits, float[n, 1, total, width] "present.k",
        float[n, 1, total, width] "present.v") {{
        x = Gather(words, input_ids)
        sizes = Shape(attention_mask) all = Gather(sizes, one) longest = Cast<to = 6>(all)
        {lengths}
        last = Sub(count, one) ends = Cast<to = 6>(last)
        logits, "present.k", "present.v" = com.microsoft.GroupQueryAttention
            <num_heads = 1, kv_num_heads = 1, local_window_size = {window}>
            (x, x, x, "past_key_values.k", "past_key_values.v", ends, longest)
    }}"""
    proto = onnx.load_from_string(model(text, **CONSTANTS | {"words": WORDS / 2}))
    proto.opset_import.add(domain="com.microsoft", version=1)
    return proto.SerializeToString()


BY_MASK = "count = ReduceSum<keepdims = 0>(attention_mask, second)"


@pytest.mark.parametrize(
    ("lengths", "window"),
    [
        (BY_MASK, 3),
        ("rows = Gather(sizes, first) count = Expand(all, rows)", -1),
        (
            """a = Shape("past_key_values.k") old = Gather(a, two) b = Shape(x) new = Gather(b, one)
            both = Add(old, new) rows = Gather(b, first) count = Expand(both, rows)""",
            -1,
        ),
    ],
    ids=["a window", "from the mask's shape", "from the cache's shape"],
)
def test_an_exports_own_fused_attention_gets_each_rows_length(lengths, window):
    streams = tb.Streams(predictor(grouped(lengths, window), state="auto"))
    plain, rows = session(grouped(BY_MASK, window)), {streams.open(): 3 * n + 2 for n in range(3)}
    streams.step({stream: {"input_ids": TOKENS[:1, :length]} for stream, length in rows.items()})
    results = streams.step({stream: {"input_ids": TOKENS[:1, n : n + 1]} for stream, n in rows.items()})
    feed = {f"past_key_values.{part}": np.zeros((1, 1, 0, 8), np.float32) for part in "kv"}
    feed |= {"input_ids": TOKENS[:1], "attention_mask": np.ones_like(TOKENS[:1])}
    expected = plain.run(["logits"], feed)[0][0, list(rows.values())]
    assert_close([each["logits"][0, 0] for each in results.values()], expected)


@pytest.mark.parametrize("is_found", [True, False])
def test_fused_attention_that_swaps_buffers_adds_several_tokens_to_each_stream(is_found):
    source = grouped("rows = Gather(sizes, first) count = Expand(all, rows)")
    pairs = {"present.*": {"input": "past_key_values.*", "shape": [1, 1, 0, 8], "grows": 2}}
    streams = tb.Streams(predictor(source, state="auto" if is_found else pairs))
    rows = [streams.open() for _ in TOKENS]
    for end in 3, 6, 7:
        mask, new = {"attention_mask": [[1] * end]}, TOKENS[:, None, (end - 1) // 3 * 3 : end]
        results = streams.step({s: {"input_ids": ids} | mask for s, ids in zip(rows, new, strict=True)})
    expected = predictor(source, state="auto").predict({"input_ids": TOKENS[:, :7]})["logits"][:, -1]
    assert_close([each["logits"][0, 0] for each in results.values()], expected)


def test_another_models_state_is_refused_though_the_export_leaves_its_width_free():
    stream = tb.Streams(predictor(grouped(BY_MASK), state="auto")).open()
    with pytest.raises(tb.ShapeError, match="size 8 on axis 3"):
        stream.set_state({f"past_key_values.{part}": np.zeros((1, 1, 2, 16), np.float32) for part in "kv"})


def test_an_encoders_mask_follows_its_row_and_cannot_change():
    proto, mask = onnx.load_from_string(MERGED), "encoder_attention_mask"
    proto.graph.input.append(onnx.helper.make_tensor_value_info(mask, 7, ["batch", "frames"]))
    p = predictor(proto.SerializeToString(), state="auto")
    feed = {"token": np.ones((2, 1, 1, 1)), "encoded": np.ones((2, 1, 2, 1))}
    p.predict(feed | {mask: [[1, 1], [1, 1]]})
    p.set_state(p.get_state())
    with pytest.raises(tb.UsageError, match="differs from that of the first step"):
        p.predict(feed | {mask: [[1, 1], [1, 0]]})
    p.truncate_state([1, 0])
    p.predict(feed | {mask: [[1, 1], [1, 0]]})
    assert p.get_state()[mask].tolist() == [[1, 1], [1, 0]]


def test_a_generator_takes_a_decoder_of_one_token_a_step_with_no_axis_for_it():
    text = """(int64[n, 1] ids, int64[n, 1] position_ids, float[n, 8] state_in)
      => (float[n, 100] logits, float[n, 8] state_out) {
        token = Squeeze(ids, second)
        x = Gather(words, token)
        state_out = Sub(x, state_in)
        logits = Gemm<transB = 1>(state_out, words)
    }"""

    def greedy(tokens):
        for _ in range(4):
            state = sum(WORDS[token] * (-1) ** back for back, token in enumerate(tokens[::-1]))
            tokens = [*tokens, int((WORDS @ state).argmax())]
        return tokens[-4:]

    generator, prompts = (
        Generator(model(text, **CONSTANTS), generation_config={"max_new_tokens": 4}),
        [[5, 6, 7], [8]],
    )
    assert generator.generate(prompts) == list(map(greedy, prompts))
    chat = generator.conversation()
    chat.generate([1, 2, 3])
    chat.tokens[2:] = [9]  # Its state cannot be rewound.
    assert chat.generate() == greedy([1, 2, 9])
