// The kernels of MultiHeadAttention and GroupQueryAttention: unfused, memory-efficient, flash and XQA.
#include <cstddef>
#include <numeric>
#include <regex>

#include "arguments.h"

namespace mock {
namespace {

using Row = std::vector<double>;

// Vectors of one width, by batch row, head and position. Only the vectors that are used count as touched.
struct Heads {
    Pointer start;
    int64_t width, batch_stride, head_stride, position_stride;

    Pointer at(int64_t row, int64_t head, int64_t position) const {
        int64_t offset = row * batch_stride + head * head_stride + position * position_stride;
        return {start.type, start.address + offset * start.type.size};
    }
    std::vector<Row> read(int64_t row, int64_t head, int64_t begin, int64_t count) const {
        if (count <= 0) return {};
        Array x = at(row, head, begin).read((count - 1) * position_stride + width);
        std::vector<Row> vectors(count, Row(width));
        for (int64_t i = 0; i < count * width; i++)
            vectors[i / width][i % width] = x[i / width * position_stride + i % width];
        return vectors;
    }
    void write(int64_t row, int64_t head, int64_t begin, const std::vector<Row>& vectors) const {
        int64_t count = vectors.size();
        if (!count) return;
        Array y = at(row, head, begin).write((count - 1) * position_stride + width);
        for (int64_t i = 0; i < count * width; i++)
            y.set(i / width * position_stride + i % width, vectors[i / width][i % width]);
    }
};

Heads by_token(Pointer start, int64_t length, int64_t heads, int64_t width) {
    return {start, width, length * heads * width, width, heads * width};
}
Heads by_head(Pointer start, int64_t length, int64_t heads, int64_t width) {
    return {start, width, heads * length * width, length * width, width};
}

// The kernel's own element type, which its template arguments spell somewhere inside.
Type element_in(const std::string& text) {
    if (text.find("bfloat16") != text.npos) return bfloat16();
    return text.find("half") != text.npos ? type_of<_Float16>() : type_of<float>();
}

int length_of(const int* lengths, int64_t row) { return *reading(lengths + row, 1); }

void refuse_any(const Arguments& a, std::initializer_list<int> pointers) {
    for (int i : pointers)
        if (a.get<void*>(i)) throw NotModelled{};
}

// ---- Scores to weights ------------------------------------------------------------------------------

// Which keys a query at a position sees, and what becomes of its products with them.
struct Scoring {
    double scale = 1, softcap = 0;
    bool causal = false;
    int64_t before = -1;  // How many earlier keys a window holds. Negative for all.

    double score(double product) const {
        return softcap > 0 ? softcap * tanh(product * scale / softcap) : product * scale;
    }
    bool sees(int64_t query, int64_t key) const {
        return (!causal || key <= query) && (before < 0 || key >= query - before);
    }
};

// A row with no finite score becomes `if_empty`.
void softmax(Row& scores, double if_empty) {
    double most = -INFINITY, sum = 0;
    for (double score : scores) most = fmax(most, score);
    for (double& score : scores) sum += score = exp(score - most);
    for (double& score : scores) score = most == -INFINITY ? if_empty : score / sum;
}

// ---- The unfused path: cuBLAS does both products ----------------------------------------------------

// From [batch, length, heads, width] to [batch, heads, length, width], or back. Width counts words.
Work swap_axes(const Arguments& a, int64_t width, int in, int out, bool to_heads) {
    static const std::map<std::string, size_t> sizes = {
        {"float", 4}, {"float2", 8}, {"float4", 16}, {"__half", 2}, {"__half2", 4}, {"onnxruntime::cuda::Half4", 8}};
    auto size = sizes.find(a.kernel.template_arguments[0]);
    if (size == sizes.end() || a.grid.z != 1) throw NotModelled{};
    size_t outer = to_heads ? a.grid.x : a.block.y, inner = to_heads ? a.block.y : a.grid.x;
    Type word{size->second};
    return rearrange({word, a.get<const char*>(in)}, {word, a.get<const char*>(out)},
                     a.grid.y * outer * inner * width, [=](size_t i) {
                         size_t vector = i / width, within = vector % (outer * inner);
                         return (vector - within + within % outer * inner + within / outer) * width + i % width;
                     });
}

Work split_heads(const Arguments& a, int64_t width, int in) {
    refuse_any(a, {in + 1});  // The projection's bias.
    return swap_axes(a, width, in, in + 2, true);
}

Work transpose_heads(const Arguments& a, bool to_heads) {
    if (a.get<bool>(1)) throw NotModelled{};  // Length before batch.
    return swap_axes(a, a.integer(0), 2, 3, to_heads);
}

// Both softmax kernels have a block for each batch row, head and query.
struct UnfusedSoftmax {
    Pointer in, out, bias;
    bool one_bias_row, one_bias_head;
    int64_t rows, heads, queries, keys;
    Scoring scoring;
    double if_empty;
    const int *past_lengths = nullptr, *total_lengths = nullptr;

    void operator()() const {
        int64_t count = rows * heads * queries * keys, bias_heads = one_bias_head ? 1 : heads;
        Array x = in.read(count), y = out.write(count),
              added = bias.read(bias.address ? (one_bias_row ? 1 : rows) * bias_heads * queries * keys : 0);
        for (int64_t at = 0; at < rows * heads * queries; at++) {
            int64_t row = at / queries / heads, head = at / queries % heads, query = at % queries;
            int64_t end = total_lengths ? std::min<int64_t>(length_of(total_lengths, row), keys) : keys,
                    past = past_lengths ? length_of(past_lengths, row) : end - queries,
                    bias_at = ((one_bias_row ? 0 : row) * bias_heads + head % bias_heads) * queries + query;
            Row scores(keys, -INFINITY);
            for (int64_t key = 0; key < end; key++)
                if (scoring.sees(past + query, key))
                    scores[key] = float(scoring.score(x[at * keys + key]) +
                                        (bias.address ? added[bias_at * keys + key] : 0));
            softmax(scores, if_empty);
            for (int64_t key = 0; key < keys; key++) y.set(at * keys + key, scores[key]);
        }
    }
};

Work multi_head_softmax(const Arguments& a, bool causal) {
    return UnfusedSoftmax{a.pointer(5), a.pointer(6), a.pointer(2), a.get<bool>(3), a.get<bool>(4),
                          a.grid.y, a.grid.x / a.integer(1), a.integer(1), a.integer(0), {1, 0, causal}, NAN};
}

Work grouped_softmax(const Arguments& a) {
    refuse_any(a, {10});  // A count of queries for each row.
    if (a.scalar(16) || !a.get<void*>(9)) throw NotModelled{};
    Scoring scoring{a.get<float>(14), a.get<float>(15), a.get<bool>(11), a.integer(12)};
    return UnfusedSoftmax{a.pointer(3), a.pointer(17), a.pointer(4), a.get<bool>(6), a.get<bool>(7),
                          a.grid.y, a.integer(2), a.integer(0), a.integer(1), scoring, 0,
                          a.get<int*>(8), a.get<int*>(9)};
}

// ---- The cache --------------------------------------------------------------------------------------

// No row is longer than the total that the host read, which a graph therefore freezes.
Work sequence_lengths(const Arguments& a) {
    refuse_any(a, {4, 14});  // A cache that slides, and a count of queries for each row.
    return [last = a.get<int*>(0), pasts = a.get<int*>(1), totals = a.get<int*>(2), padded = a.get<int*>(3),
            rows = a.get<int>(7), tokens = a.get<int>(8), is_first = a.get<bool>(9), longest = a.get<int>(10),
            capacity = a.get<int>(13)] {
        for (int row = 0; row < rows; row++) {
            int total = std::clamp(length_of(last, row), 0, longest - 1) + 1;
            *writing(totals + row, 1) = total;
            *writing(pasts + row, 1) = is_first ? 0 : std::max(total - tokens, 0);
            *writing(padded + row, 1) = std::min(is_first ? tokens : total, capacity);
        }
    };
}

struct Rotary {
    Pointer cosines, sines;
    int64_t width;  // Of the part that turns. 0 for none.
    bool interleaved;

    std::vector<Row> turned(std::vector<Row> vectors, int64_t position) const {
        int64_t half = width / 2;
        for (size_t i = 0; half && i < vectors.size(); i++, position++) {
            Row &x = vectors[i], c = Heads{cosines, half, 0, 0, half}.read(0, 0, position, 1)[0],
                s = Heads{sines, half, 0, 0, half}.read(0, 0, position, 1)[0];
            for (int64_t pair = 0; pair < half; pair++) {
                double &u = x[interleaved ? 2 * pair : pair], &v = x[interleaved ? 2 * pair + 1 : pair + half];
                std::tie(u, v) = std::pair(u * c[pair] - v * s[pair], v * c[pair] + u * s[pair]);
            }
        }
        return vectors;
    }
};

Work append_to_cache(const Arguments& a) {
    refuse_any(a, {7, 8, 9, 22, 26, 27, 31});  // Quantization, given positions, norms, counts of queries.
    if (a.kernel.template_arguments[2] != "16" || !a.get<bool>(24) || a.integer(30)) throw NotModelled{};
    Type type = element_in(a.kernel.template_arguments[0]);
    auto pointer = [&](int i) { return Pointer{type, a.get<const char*>(i)}; };
    int64_t tokens = a.grid.x, heads = a.integer(10), groups = a.integer(11), width = a.integer(12),
            capacity = a.integer(15);
    auto part = [&](int i, int64_t count, int64_t first_head) {
        if (!a.get<void*>(0)) return by_token(pointer(i), tokens, count, width);
        Heads packed = by_token(pointer(0), tokens, heads + 2 * groups, width);
        return packed.start = packed.at(0, first_head, 0), packed;
    };
    return [=, rows = a.grid.z, q = part(1, heads, 0), k = part(2, groups, heads), v = part(3, groups, heads + groups),
            turned = by_token(pointer(4), tokens, heads, width), keys = by_head(pointer(5), capacity, groups, width),
            values = by_head(pointer(6), capacity, groups, width), positions = a.get<int*>(16),
            slots = a.get<int*>(17), rotary = Rotary{pointer(19), pointer(20), a.integer(21), a.get<bool>(23)}] {
        for (int64_t row = 0; row < rows; row++) {
            int64_t position = length_of(positions, row), slot = length_of(slots, row),
                    fitting = std::min(tokens, capacity - slot);
            for (int64_t head = 0; turned.start.address && head < heads; head++)
                turned.write(row, head, 0, rotary.turned(q.read(row, head, 0, tokens), position));
            for (int64_t group = 0; group < groups; group++) {
                keys.write(row, group, slot, rotary.turned(k.read(row, group, 0, fitting), position));
                values.write(row, group, slot, v.read(row, group, 0, fitting));
            }
        }
    };
}

// Repeats each head of the whole cache, in 8-byte words.
Work ungroup(const Arguments& a) {
    refuse_any(a, {5, 6});
    if (a.get<bool>(4) || a.integer(2) != a.grid.x) throw NotModelled{};
    return rearrange({{8}, a.get<const char*>(0)}, {{8}, a.get<const char*>(1)},
                     size_t(a.grid.y) * a.block.y * a.grid.x * a.block.x,
                     [head = size_t(a.grid.x) * a.block.x, repeats = a.block.y / a.integer(3)](size_t i) {
                         return i / head / repeats * head + i % head;
                     });
}

// ---- The fused paths --------------------------------------------------------------------------------

// The last query is at the position of a row's last key.
struct Attention {
    Heads q, k, v, out;
    int64_t rows, heads, groups, queries, keys;
    Scoring scoring;
    const int* lengths = nullptr;  // If given, a row has this many keys and `appended` more.
    int64_t appended = 0;
    Heads bias{};
    Rotary rotary{};  // For the queries.

    void operator()() const {
        for (int64_t at = 0; at < rows * heads; at++) {
            int64_t row = at / heads, head = at % heads, group = head / (heads / groups),
                    length = lengths ? std::max<int64_t>(length_of(lengths, row) + appended, 0) : keys;
            auto asked = rotary.turned(q.read(row, head, 0, queries), length - queries),
                 known = k.read(row, group, 0, length), values = v.read(row, group, 0, length),
                 added = bias.read(row, head, 0, bias.start.address ? queries : 0);
            std::vector<Row> results(queries, Row(v.width));
            for (int64_t query = 0; query < queries; query++) {
                Row scores(length, -INFINITY);
                for (int64_t key = 0; key < length; key++) {
                    if (!scoring.sees(length - queries + query, key)) continue;
                    Row& x = known[key];
                    double product = std::inner_product(x.begin(), x.end(), asked[query].begin(), 0.0),
                           score = float(scoring.score(product) + (added.empty() ? 0 : added[query][key]));
                    // These kernels work in powers of two, so a score near float's lowest overflows.
                    if (float(score * M_LOG2E) != -INFINITY) scores[key] = score;
                }
                softmax(scores, NAN);
                for (int64_t key = 0; key < length; key++)
                    for (int64_t i = 0; i < v.width; i++) results[query][i] += scores[key] * values[key][i];
            }
            out.write(row, head, 0, results);
        }
    }
};

Work memory_efficient(const Arguments& a) {
    struct Parameters {
        const char *q, *k, *v, *bias;
        const int *query_starts, *key_starts, *lengths, *queries_used;
        int64_t unused;
        const char *out, *scratch[2];
        int32_t window;
        float scale, softcap;
        int32_t width, value_width, queries, keys, unused_too;
        uint8_t mask;  // None, causal from the first key, or causal from the last.
        int32_t q_position, k_position, v_position, bias_position, out_position, q_head, k_head, v_head;
        int64_t bias_head, q_row, k_row, v_row, bias_row;
        int32_t rows, heads;
        bool smooth;
    };
    static_assert(offsetof(Parameters, window) == 96 && offsetof(Parameters, rows) == 208);
    auto p = a.get<Parameters>(0);
    if (p.query_starts || p.queries_used || p.mask == 1 || p.smooth) throw NotModelled{};
    Type type = element_in(a.kernel.template_arguments[0]);
    return Attention{{{type, p.q}, p.width, p.q_row, p.q_head, p.q_position},
                     {{type, p.k}, p.width, p.k_row, p.k_head, p.k_position},
                     {{type, p.v}, p.value_width, p.v_row, p.v_head, p.v_position},
                     by_token({type, p.out}, p.queries, p.heads, p.value_width),
                     p.rows, p.heads, p.heads, p.queries, p.keys,
                     {p.scale, p.softcap, p.mask == 2, p.window - 1}, p.lengths, 0,
                     {{type, p.bias}, p.keys, p.bias_row, p.bias_head, p.bias_position}};
}

// It writes the whole result, even where a card would leave parts for the kernel that combines them.
Work flash(const Arguments& a) {
    struct Parameters {
        const char *q, *k, *v;
        int64_t row[3], position[3], head[3];  // The strides of those three.
        int32_t heads, groups, repeats;
        const char *out, *parts;
        int64_t out_row, out_position, out_head;
        const char* scratch[3];
        int32_t rows, queries, keys, appended, width, rounded[3], rotary_width, all_queries;
        float scale, scale_in_bits, softcap;
        const int *query_starts, *lengths, *left_padding, *queries_used, *keys_used;
        const char *new_k, *new_v;
        int64_t new_row[2], new_position[2], new_head[2];
        const char *cosines, *sines;
        const int *row_order, *pages;
        int64_t pages_stride;
        int32_t page_size, before, after;
        bool is_bfloat16, causal, lengths_are_sums, interleaved;
        const char* sinks;
        bool smooth;
    };
    static_assert(offsetof(Parameters, lengths) == 240 && offsetof(Parameters, before) == 380);
    auto p = a.get<Parameters>(0);
    if (p.query_starts || p.left_padding || p.queries_used || p.keys_used || p.row_order || p.pages || p.sinks ||
        p.smooth || p.after > 0 || (p.lengths && p.lengths_are_sums))
        throw NotModelled{};
    Type type = element_in(a.kernel.template_arguments[0]);
    auto old = [&](const char* start, int i) {
        return Heads{{type, start}, p.width, p.row[i], p.head[i], p.position[i]};
    };
    auto fresh = [&](const char* start, int i) {
        return Heads{{type, start}, p.width, p.new_row[i], p.new_head[i], p.new_position[i]};
    };
    // With a cap, `scale` holds the cap, and `softcap` the scale divided by it.
    Scoring scoring{p.softcap ? p.softcap * p.scale : p.scale, p.softcap ? p.scale : 0, p.after == 0, p.before};
    Attention attend{old(p.q, 0), old(p.k, 1), old(p.v, 2),
                     {{type, p.out}, p.width, p.out_row, p.out_head, p.out_position},
                     p.rows, p.heads, p.groups, p.queries, p.keys, scoring, p.lengths, p.new_k ? p.appended : 0, {},
                     {{type, p.cosines}, {type, p.sines}, p.cosines ? p.rotary_width : 0, p.interleaved}};
    return [=, k = fresh(p.new_k, 0), v = fresh(p.new_v, 1)] {
        for (int64_t at = 0; attend.appended && at < p.rows * p.groups; at++) {
            int64_t row = at / p.groups, group = at % p.groups, past = length_of(p.lengths, row);
            attend.k.write(row, group, past, attend.rotary.turned(k.read(row, group, 0, p.appended), past));
            attend.v.write(row, group, past, v.read(row, group, 0, p.appended));
        }
        attend();
    };
}

// One query for each row, whose key is already in the cache. Its namespaces give its sizes, as in H64::grp4_fp16.
Work xqa(const Arguments& a) {
    struct Cache {
        const char *keys, *values;
        const int* past_lengths;
        uint32_t capacity;
        bool by_token;
        uint32_t appended;
    };
    std::smatch found;
    if (!std::regex_search(a.kernel.mangled, found, std::regex("H(64|128|256)[0-9]+grp([0-9]+)_(fp|bf)1610kernel_mha")))
        throw NotModelled{};
    int width = std::stoi(found[1]), repeats = std::stoi(found[2]);
    auto cache = a.get<Cache>(6);
    refuse_any(a, {5});  // Sinks.
    if (cache.by_token) throw NotModelled{};
    Type type = element_in(a.kernel.parameters[3]);
    int64_t groups = a.integer(0), heads = groups * repeats;
    return Attention{by_token({type, a.get<const char*>(4)}, 1, heads, width),
                     by_head({type, cache.keys}, cache.capacity, groups, width),
                     by_head({type, cache.values}, cache.capacity, groups, width),
                     by_token({type, a.get<const char*>(3)}, 1, heads, width),
                     a.integer(7), heads, groups, 1, cache.capacity,
                     {a.get<float>(2), 0, true, a.integer(1) - 1}, cache.past_lengths, cache.appended};
}

}  // namespace

const Kernels& attention_kernels() {
    static const Kernels kernels = {
        KERNEL("AddBiasTranspose", split_heads(a, a.block.x, 0)),
        KERNEL("AddBiasTransposeLarge", split_heads(a, a.integer(0), 1)),
        KERNEL("TransposeQKV", transpose_heads(a, true)),
        KERNEL("TransposeQKVLarge", transpose_heads(a, true)),
        KERNEL("TransposeCtx", transpose_heads(a, false)),
        KERNEL("TransposeCtxLarge", transpose_heads(a, false)),
        KERNEL("SoftmaxKernelSmall", multi_head_softmax(a, a.get<bool>(7))),
        KERNEL("SoftmaxKernel", multi_head_softmax(a, false)),
        {"UnfusedSoftmaxKernel", grouped_softmax},
        {"GetSequenceLengths", sequence_lengths},
        {"UnpackRoPEAppend", append_to_cache},
        {"Ungroup", ungroup},
        {"attention_kernel_batched_impl", memory_efficient},
        {"attention_kernel_batched_impl_right_padding", memory_efficient},
        {"flash_fwd_kernel", flash},
        {"flash_fwd_splitkv_kernel", flash},
        {"flash_fwd_splitkv_combine_kernel", [](const Arguments&) -> Work { return [] {}; }},
        {"kernel_mha", xqa},
    };
    return kernels;
}

}  // namespace mock
