// Kernels are recognised by name, and done on the CPU from their arguments. The others do nothing.
//
// The names and parameter lists are those of onnxruntime 1.32, as its symbols spell them.
#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "arguments.h"

namespace mock {
namespace {

// ---- Arithmetic -------------------------------------------------------------------------------------

#define OF_ONE(name, value) {name, [](Number x) -> Number { return value; }}
#define OF_TWO(name, value) {name, [](Number x, Number y) -> Number { return value; }}

// clang-format off
const std::map<std::string, Number (*)(Number)> kUnary = {
    OF_ONE("Cast", x),          OF_ONE("Neg", -x),         OF_ONE("Abs", fabsl(x)),
    OF_ONE("Not", !x),          OF_ONE("Relu", x < 0 ? 0 : x), OF_ONE("Sqrt", sqrtl(x)),
    OF_ONE("Exp", exp(x)),      OF_ONE("Log", log(x)),     OF_ONE("Erf", erf(x)),
    OF_ONE("Tanh", tanh(x)),    OF_ONE("Floor", floorl(x)), OF_ONE("Ceil", ceill(x)),
    OF_ONE("Reciprocal", 1 / x), OF_ONE("Sigmoid", 1 / (1 + exp(-x))),
    OF_ONE("CastSat", x),       OF_ONE("CastNoSat", x),    OF_ONE("IsNan", x != x),
    OF_ONE("Sin", sin(x)),      OF_ONE("Cos", cos(x)),     OF_ONE("Gelu", x * (1 + erf(x / M_SQRT2)) / 2),
    OF_ONE("SaturatingCastFromDouble", x)};  // For values that the integer type holds.

const std::map<std::string, Number (*)(Number, Number)> kBinary = {
    OF_TWO("Add", x + y),       OF_TWO("Sub", x - y),         OF_TWO("Mul", x * y),
    OF_TWO("Div", x / y),       OF_TWO("Pow", pow(x, y)),     OF_TWO("Max", std::max(x, y)),
    OF_TWO("Min", std::min(x, y)), OF_TWO("And", int64_t(x) & int64_t(y)), OF_TWO("Or", int64_t(x) | int64_t(y)),
    OF_TWO("Equal", x == y),    OF_TWO("Less", x < y),        OF_TWO("Greater", x > y),
    OF_TWO("LessOrEqual", x <= y), OF_TWO("GreaterOrEqual", x >= y)};
// clang-format on

Work divide_by_constant(const Arguments& a) {
    Pointer in = a.pointer(0), out = a.pointer(1);
    return [=, divisor = in.type.load(static_cast<char*>(a.values[2])), count = a.integer(3)] {
        Array x = in.read(count), y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, x[i] / divisor);
    };
}

Work hard_sigmoid(const Arguments& a) {
    return [in = a.pointer(0), out = a.pointer(1), line = a.get<std::array<float, 2>>(2), count = a.integer(3)] {
        Array x = in.read(count), y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, std::clamp<Number>(line[0] * x[i] + line[1], 0, 1));
    };
}

Work clip(const Arguments& a) {
    return [in = a.pointer(0), out = a.pointer(1), low = a.pointer(2), high = a.pointer(3), lowest = a.scalar(4),
            highest = a.scalar(5), count = a.integer(6)] {
        Number least = low.address ? low.read(1)[0] : lowest, most = high.address ? high.read(1)[0] : highest;
        Array x = in.read(count), y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, std::min(std::max(x[i], least), most));
    };
}

Work quick_gelu(const Arguments& a) {
    return [in = a.pointer(0), out = a.pointer(1), slope = a.get<float>(2), count = a.integer(3)] {
        Array x = in.read(count), y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, x[i] / (1 + exp(-slope * x[i])));
    };
}

Work unary(const Arguments& a) {
    if (a.kernel.parameters[2].find("OP_QuickGelu") != std::string::npos) return quick_gelu(a);
    if (a.kernel.parameters[2].find("OP_HardSigmoid<float>") != std::string::npos) return hard_sigmoid(a);
    if (a.kernel.parameters[2].find("OP_Div") != std::string::npos) return divide_by_constant(a);
    bool is_nan = a.kernel.parameters[2].find("_IsNan") != std::string::npos;
    return [f = is_nan ? kUnary.at("IsNan") : a.functor(kUnary), in = a.pointer(0), out = a.pointer(1),
            count = a.integer(3)] {
        Array x = in.read(count), y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, f(x[i]));
    };
}

// The output is followed by the functor and the count in each variant.
Work binary(const Arguments& a, int left, Index left_index, int right, Index right_index, int result) {
    return [=, f = a.functor(kBinary), l = a.pointer(left), r = a.pointer(right), out = a.pointer(result),
            count = a.integer(result + 2)] {
        Array x = l.read(span(left_index, count)), y = r.read(span(right_index, count)), z = out.write(count);
        for (int64_t i = 0; i < count; i++) z.set(i, f(x[left_index(i)], y[right_index(i)]));
    };
}

Work broadcast(const Arguments& a) {
    auto side = [&](int flag, int strides) {
        return a.flag(flag) ? strided(a.integer(0), a.get<Divisors>(5), a.get<Strides>(strides)) : same;
    };
    return binary(a, 2, side(4, 1), 4, side(5, 3), 6);
}

Work fill(const Arguments& a) {
    return [out = a.pointer(0), value = a.scalar(1), count = a.integer(2)] {
        Array y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, value);
    };
}

Work range(const Arguments& a) {
    return [start = a.scalar(0), step = a.scalar(1), count = a.integer(2), out = a.pointer(3)] {
        Array y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, start + i * step);
    };
}

Work sum_each_row(const Arguments& a) {
    auto& options = a.kernel.template_arguments;
    if (options[3].find("Identity") == std::string::npos || options[4] != options[3]) throw NotModelled{};
    return [rows = a.integer(0), columns = a.integer(1), in = a.pointer(2), out = a.pointer(3),
            mean = a.flag(5)] {
        Array x = in.read(rows * columns), y = out.write(rows);
        for (int64_t row = 0; row < rows; row++) {
            Number sum = 0;
            for (int64_t column = 0; column < columns; column++) sum += x[row * columns + column];
            y.set(row, mean ? sum / columns : sum);
        }
    };
}

Work add_rows_up(const Arguments& a) {
    return [in = a.pointer(0), out = a.pointer(1), rows = a.integer(2), columns = a.integer(3)] {
        Array x = in.read(rows * columns), y = out.write(columns);
        for (int64_t i = 0; i < rows * columns; i++) y.set(i % columns, y[i % columns] + x[i]);
    };
}

Work cumulative_sum(Pointer in, int64_t length, int64_t stride, Pointer out, int64_t count, bool exclusive,
                    bool reverse) {
    return [=] {
        Array x = in.read(count), y = out.write(count);
        for (int64_t i = 0; i < count; i++) {
            Number sum = 0;
            for (int64_t own = i / stride % length, j = 0; j < length; j++)
                if (j == own ? !exclusive : (j > own) == reverse) sum += x[i + (j - own) * stride];
            y.set(i, sum);
        }
    };
}

Work where(const Arguments& a, bool general) {
    std::vector<std::pair<Pointer, Index>> sides;
    for (int side = 0; side < 3; side++) {
        char kind = a.kernel.template_arguments[1 + side].back();
        Index index = kind == '0' ? Index(same)
                      : kind == '1' || !general
                          ? first
                          : strided(a.integer(0), a.get<Divisors>(7), a.get<Strides>(1 + 2 * side));
        sides.push_back({a.pointer(general ? 2 + 2 * side : side), index});
    }
    return [=, out = a.pointer(general ? 8 : 3), count = a.integer(general ? 9 : 4)] {
        std::vector<Array> x;
        for (auto& [pointer, index] : sides) x.push_back(pointer.read(span(index, count)));
        Array y = out.write(count);
        for (int64_t i = 0; i < count; i++) {
            int side = x[0][sides[0].second(i)] ? 1 : 2;
            y.set(i, x[side][sides[side].second(i)]);
        }
    };
}

// The numbers are not a card's. Like a card's, they follow from the seeds among the arguments.
std::mt19937_64 seeded(const Arguments& a, int at) {
    auto [seed, offset] = a.get<std::pair<uint64_t, uint64_t>>(at);
    return std::mt19937_64(seed * 1000003 + offset);
}

Work uniform(const Arguments& a) {
    if (a.kernel.template_arguments[1].find("Uniform") == std::string::npos) throw NotModelled{};
    return [count = a.integer(0), start = seeded(a, 1), width = a.scalar(4), low = a.scalar(5),
            out = a.pointer(6)] {
        auto random = start;
        Array y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, low + width * std::generate_canonical<float, 24>(random));
    };
}

Work dropout(const Arguments& a) {
    if (a.flag(1)) throw NotModelled{};
    return [count = a.integer(0), ratio = a.scalar(5), start = seeded(a, 6), in = a.pointer(7),
            out = a.pointer(8), mask = a.get<bool*>(9)] {
        auto random = start;
        Array x = in.read(count), y = out.write(count);
        bool* kept = writing(mask, count);
        for (int64_t i = 0; i < count; i++) {
            kept[i] = std::generate_canonical<float, 24>(random) >= ratio;
            y.set(i, kept[i] * x[i] / (1 - ratio));
        }
    };
}

// Two signed values in each byte, the first in the low bits. Only a zero point of 0 is modelled.
Work quantize_int4(const Arguments& a) {
    if (a.kernel.parameters[1] != "signed char*") throw NotModelled{};
    return [in = a.pointer(0), out = a.get<char*>(1), scale = a.pointer(2), count = a.integer(4)] {
        Array x = in.read(count), step = scale.read(1);
        char* y = writing(out, (count + 1) / 2);
        for (int64_t i = 0; i < count; i++) {
            int bits = int(std::clamp<Number>(nearbyintl(x[i] / step[0]), -8, 7)) & 15;
            y[i / 2] = i % 2 ? y[i / 2] | bits << 4 : bits;
        }
    };
}

Work dequantize_int4(const Arguments& a) {
    if (a.kernel.template_arguments[0] != "signed char") throw NotModelled{};
    return [in = a.get<const char*>(0), out = a.pointer(1), scale = a.pointer(2), count = a.integer(4)] {
        const char* x = reading(in, (count + 1) / 2);
        Array y = out.write(count), step = scale.read(1);
        for (int64_t i = 0; i < count; i++) y.set(i, (((x[i / 2] >> i % 2 * 4 & 15) ^ 8) - 8) * step[0]);
    };
}

// ---- Layers -----------------------------------------------------------------------------------------

Work broadcast_bias(const Arguments& a) {
    Index index = [n = a.divisor(3), row = a.integer(4), column = a.integer(5)](size_t i) {
        return i / n * row + i % n * column;
    };
    return [=, in = a.pointer(0), out = a.pointer(1), count = a.integer(2), scale = a.scalar(6)] {
        Array x = in.read(span(index, count)), y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, scale * x[index(i)]);
    };
}

Work bias_gelu(const Arguments& a) {
    return
        [width = a.integer(0), in = a.pointer(1), bias = a.pointer(2), out = a.pointer(3), rows = a.grid.x] {
            Array x = in.read(rows * width), b = bias.read(width), y = out.write(rows * width);
            auto gelu = kUnary.at("Gelu");
            for (int64_t i = 0; i < rows * width; i++) y.set(i, gelu(x[i] + b[i % width]));
        };
}

// Only the plain form, with the gate and the values apart.
Work swiglu(const Arguments& a) {
    if (a.flag(1) || a.integer(1) || a.scalar(2) || a.scalar(4)) throw NotModelled{};
    return [count = a.integer(0), slope = a.get<float>(3), gate = a.pointer(6), in = a.pointer(7),
            out = a.pointer(8)] {
        Array g = gate.read(count), x = in.read(count), y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, g[i] / (1 + exp(-slope * g[i])) * x[i]);
    };
}

Work fast_gelu(const Arguments& a) {
    return [count = a.integer(3), width = a.integer(4), in = a.pointer(5), bias = a.pointer(6),
            out = a.pointer(7)] {
        Array x = in.read(count), b = bias.read(bias.address ? width : 0), y = out.write(count);
        for (int64_t i = 0; i < count; i++) {
            double v = x[i] + (bias.address ? b[i % width] : 0);
            y.set(i, v * (1 + tanh(sqrt(M_2_PI) * (v + 0.044715 * v * v * v))) / 2);
        }
    };
}

// `bias`, which may be null, has a row for each of `bias_row`'s values.
Work softmax(Pointer out, Pointer in, int64_t rows, int64_t width, Pointer bias, Index bias_row) {
    return [=] {
        Array x = in.read(rows * width), y = out.write(rows * width),
              added = bias.read(bias.address ? span(bias_row, rows) * width : 0);
        std::vector<double> values(width);
        for (int64_t row = 0; row < rows; row++) {
            double most = -INFINITY, sum = 0;
            for (int64_t i = 0; i < width; i++) {
                values[i] = x[row * width + i] + (bias.address ? added[bias_row(row) * width + i] : 0);
                most = fmax(most, values[i]);
            }
            for (double& value : values) sum += value = exp(value - most);
            for (int64_t i = 0; i < width; i++) y.set(row * width + i, values[i] / sum);
        }
    };
}

Work plain_softmax(const Arguments& a) {
    if (a.flag(4) || a.integer(3) != a.integer(4)) throw NotModelled{};
    return softmax(a.pointer(0), a.pointer(1), a.integer(2), a.integer(4), {type_of<float>()}, first);
}

Work bias_softmax(const Arguments& a) {
    Index row = [n = a.divisor(5), repeats = a.flag(4)](size_t i) { return repeats ? i / n : i % n; };
    return softmax(a.pointer(0), a.pointer(1), a.integer(4), a.integer(3), a.pointer(2), row);
}

struct LayerNorm {
    Pointer out, sum, in, skip, bias, gamma, beta;  // Those other than out, in and gamma may be null.
    int64_t rows, width, skip_count;
    Number epsilon;
    bool centred = true;

    void operator()() const {
        auto values = [](Pointer pointer, size_t count) {
            std::vector<double> all(count);
            Array x = pointer.read(pointer.address ? count : 0);
            for (size_t i = 0; pointer.address && i < count; i++) all[i] = x[i];
            return all;
        };
        int64_t count = rows * width;
        auto x = values(in, count), skipped = values(skip, skip_count), added = values(bias, width),
             scale = values(gamma, width), shift = values(beta, width);
        Array y = out.write(count), sums = sum.write(sum.address ? count : 0);
        for (int64_t start = 0; start < count; start += width) {
            double mean = 0, variance = 0, *row = &x[start];
            for (int64_t i = 0; i < width; i++)
                mean += (row[i] += skipped[(start + i) % skip_count] + added[i]) / width;
            if (!centred) mean = 0;
            for (int64_t i = 0; i < width; i++) variance += (row[i] - mean) * (row[i] - mean) / width;
            for (int64_t i = 0; i < width; i++) {
                y.set(start + i, (row[i] - mean) / sqrt(variance + epsilon) * scale[i] + shift[i]);
                if (sum.address) sums.set(start + i, row[i]);
            }
        }
    }
};

Work layer_norm(const Arguments& a) {
    if (a.pointer(1).address || a.integer(9)) throw NotModelled{};
    return LayerNorm{a.pointer(0), a.pointer(12), a.pointer(3), a.pointer(10), a.pointer(11),
                     a.pointer(7), a.pointer(8),  a.integer(4), a.integer(5),  a.integer(4) * a.integer(5),
                     a.scalar(6),  !a.flag(3)};
}

Work skip_layer_norm(const Arguments& a) {
    if (a.kernel.template_arguments.back() == "true") throw NotModelled{};
    return LayerNorm{a.pointer(0), a.pointer(1), a.pointer(2), a.pointer(3), a.pointer(4), a.pointer(5),
                     a.pointer(6), a.grid.x,     a.integer(8), a.integer(9), a.scalar(7)};
}

// ---- Moving elements --------------------------------------------------------------------------------

Work slice(const Arguments& a) {
    auto starts = a.get<Strides>(0), steps = a.get<Strides>(1), strides = a.get<Strides>(2);
    int rank = std::stoi(a.kernel.template_arguments[1]);
    int64_t start = 0;
    strides.at[rank - 1] = 1;
    for (int axis = 0; axis < rank; axis++)
        start += starts.at[axis] * strides.at[axis], strides.at[axis] *= steps.at[axis];
    Index offset = strided(rank, a.get<Divisors>(3), strides);
    return rearrange(a.pointer(4), a.pointer(5), a.integer(6), [=](size_t i) { return start + offset(i); });
}

Work transpose_matrices(Pointer in, Pointer out, size_t batches, size_t rows, size_t columns) {
    return rearrange(in, out, batches * rows * columns, [=](size_t i) {
        size_t within = i % (rows * columns);
        return i - within + within % rows * columns + within / rows;
    });
}

// Both sides' strides are given for the input's axes, whose sizes follow from the input's strides.
Work transpose_4d(const Arguments& a, size_t size, int64_t count) {
    return [=, from = a.get<Strides>(0), in = a.get<const char*>(1), to = a.get<Strides>(2),
            out = a.get<char*>(3)] {
        const char* x = reading(in, count * size);
        char* y = writing(out, count * size);
        for (int64_t i = 0; i < count; i++) {
            int64_t at = 0;
            for (int64_t axis = 0, rest = i; axis < 4; rest %= from.at[axis++])
                at += rest / from.at[axis] * to.at[axis];
            memcpy(y + at * size, x + i * size, size);
        }
    };
}

Work transpose_4d_in_words(const Arguments& a) {
    size_t size = std::stoi(a.kernel.template_arguments[0]);
    if ((a.get<uintptr_t>(1) | a.get<uintptr_t>(3)) % 16)
        report("fault", "a kernel of 16-byte words is misaligned");
    return transpose_4d(a, size, a.integer(5) * 16 / size);
}

Work pad_images(const Arguments& a) {
    enum { kConstant, kReflect, kEdge };
    int mode = std::stoi(a.kernel.template_arguments[1]);
    if (mode > kEdge) throw NotModelled{};
    auto source = [mode](int64_t at, int64_t size) {
        if (mode == kReflect) return at < 0 ? -at : at >= size ? 2 * size - 2 - at : at;
        return mode == kEdge ? std::clamp<int64_t>(at, 0, size - 1) : at < size ? at : -1;
    };
    return [=, height = a.integer(2), rows = a.integer(3), width = a.integer(4), columns = a.integer(5),
            top = a.integer(6), left = a.integer(7), value = a.scalar(8), in = a.pointer(9),
            out = a.pointer(10), count = a.integer(11)] {
        Array x = in.read(count / rows / columns * height * width), y = out.write(count);
        for (int64_t i = 0; i < count; i++) {
            int64_t row = source(i / columns % rows - top, height),
                    column = source(i % columns - left, width);
            y.set(i, row < 0 || column < 0 ? value : x[(i / columns / rows * height + row) * width + column]);
        }
    };
}

struct NearestSource {
    int32_t at, outside;
};

// Where each row, and then each column, of a resized image comes from.
Work nearest_sources(const Arguments& a) {
    auto& rules = a.kernel.template_arguments;
    if (rules[1].find("_ASYMMETRIC") == std::string::npos || rules[2].find("Pixel_FLOOR") == std::string::npos)
        throw NotModelled{};
    return [height = a.integer(0), width = a.integer(1), rows = a.integer(2), columns = a.integer(3),
            down = a.get<float>(4), across = a.get<float>(5), out = a.get<NearestSource*>(13)] {
        NearestSource* y = writing(out, rows + columns);
        for (int i = 0; i < rows; i++) y[i] = {int32_t(std::min<int64_t>(i / down, height - 1)), 0};
        for (int i = 0; i < columns; i++) y[rows + i] = {int32_t(std::min<int64_t>(i / across, width - 1)), 0};
    };
}

Work resize_nearest(const Arguments& a) {
    if (a.flag(1)) throw NotModelled{};
    return [rows = a.integer(0), columns = a.integer(1), image = a.integer(2), row = a.integer(3),
            in = a.pointer(6), out = a.pointer(7), count = a.integer(8), table = a.get<NearestSource*>(10)] {
        const NearestSource* from = reading(table, rows + columns);
        rearrange(in, out, count, [&](size_t i) {
            return i / columns / rows * image + from[i / columns % rows].at * row + from[rows + i % columns].at;
        })();
    };
}

struct LinearSource {
    int at;
    float weight;
    int outside;
};

// Like nearest_sources, with the share that the next row or column has.
Work linear_sources(const Arguments& a) {
    if (a.kernel.template_arguments[1] != "onnxruntime::cuda::TransformCoordinate_HALF_PIXEL") throw NotModelled{};
    return [in = std::array{a.integer(0), a.integer(1)}, rows = a.integer(2), columns = a.integer(3),
            scales = std::array{a.get<float>(4), a.get<float>(5)}, table = a.get<LinearSource*>(13)] {
        LinearSource* to = writing(table, rows + columns);
        for (int64_t i = 0; i < rows + columns; i++) {
            int axis = i >= rows;
            float at = std::clamp((i - axis * rows + 0.5f) / scales[axis] - 0.5f, 0.f, in[axis] - 1.f);
            to[i] = {int(at), at - int(at), 0};
        }
    };
}

Work resize_bilinear(const Arguments& a) {
    return [height = a.integer(0), width = a.integer(1), rows = a.integer(2), columns = a.integer(3),
            in = a.pointer(6), out = a.pointer(7), count = a.integer(8), table = a.get<LinearSource*>(10)] {
        const LinearSource* from = reading(table, rows + columns);
        Array x = in.read(count / rows / columns * height * width), y = out.write(count);
        for (int64_t i = 0; i < count; i++) {
            LinearSource row = from[i / columns % rows], column = from[rows + i % columns];
            Number sum = 0;
            for (int down : {0, 1})
                for (int right : {0, 1}) {
                    int64_t line = i / columns / rows * height + std::min<int64_t>(row.at + down, height - 1);
                    sum += x[line * width + std::min<int64_t>(column.at + right, width - 1)] *
                           (down ? row.weight : 1 - row.weight) * (right ? column.weight : 1 - column.weight);
                }
            y.set(i, sum);
        }
    };
}

Work tile(const Arguments& a) {
    return rearrange(a.pointer(3), a.pointer(5), a.integer(6),
                     [rank = a.integer(0), sizes = a.get<Divisors>(1), strides = a.get<Strides>(2),
                      output = a.get<Divisors>(4)](size_t i) {
                         size_t at = 0;
                         for (int axis = 0; axis < rank; i %= output.at[axis++].value)
                             at += i / output.at[axis].value % sizes.at[axis].value * strides.at[axis];
                         return at;
                     });
}

// An index that is out of range gives zero, where the CPU provider raises.
Work gather(const Arguments& a) {
    Pointer indices{a.integer(5) == 8 ? type_of<int64_t>() : type_of<int32_t>(), a.get<const char*>(4)};
    return [=, in_block = a.integer(0), limit = a.integer(1), out_block = a.divisor(2), inner = a.divisor(3),
            in = a.pointer(6), out = a.pointer(7), count = a.integer(8)] {
        Array chosen = indices.read(out_block / inner), x = in.read(count / out_block * in_block),
              y = out.write(count);
        size_t size = in.type.size;
        for (int64_t i = 0; i < count; i++) {
            int64_t index = chosen[i % out_block / inner];
            index += index < 0 ? limit : 0;
            if (index < 0 || index >= limit)
                memset(y.bytes + i * size, 0, size);
            else
                memcpy(y.bytes + i * size,
                       x.bytes + (i / out_block * in_block + index * inner + i % inner) * size, size);
        }
    };
}

// GatherElements and ScatterElements. The offset of each element is that of its place on the other axes,
// plus its index along this one.
Work gather_elements(const Arguments& a) {
    auto& offsets = a.kernel.template_arguments[3];
    bool assigns = a.kernel.template_arguments[4].find("FuncAssignment") != std::string::npos;
    if (!assigns || offsets.find("true>") != offsets.npos) throw NotModelled{};
    struct OfMatrix {
        Divisor columns;
        int32_t input_columns;
    };
    struct OfAnyRank {
        int32_t rank;
        Divisors output;
        List<int32_t> input;
    };
    Index elsewhere;
    if (offsets.find("For2D") != offsets.npos) {
        elsewhere = [of = a.get<OfMatrix>(5), by_row = offsets.find("<true") != offsets.npos](size_t i) {
            return by_row ? i % of.columns.value : i / of.columns.value * of.input_columns;
        };
    } else {
        auto of = a.get<OfAnyRank>(5);
        Strides input{};
        std::copy_n(of.input.at, of.rank, input.at);
        elsewhere = strided(of.rank, of.output, input);
    }
    return [=, in = a.pointer(0), indices = a.pointer(1), out = a.pointer(2), length = a.integer(3),
            stride = a.integer(4), count = a.integer(7), gathers = a.flag(2)] {
        Array chosen = indices.read(count);
        Index place = [&](size_t i) {
            return elsewhere(i) + (int64_t(chosen[i]) + (chosen[i] < 0 ? length : 0)) * stride;
        };
        if (gathers) return rearrange(in, out, count, place)();
        Array from = in.read(count), to = out.write(span(place, count));
        size_t size = out.type.size;
        for (int64_t i = 0; i < count; i++) memcpy(to.bytes + place(i) * size, from.bytes + i * size, size);
    };
}

// GatherND first works out where each slice starts, then copies the slices.
Work slice_offsets(const Arguments& a) {
    return [batch_axes = a.integer(0), sizes = a.get<Strides>(1), slices = a.integer(2),
            per_batch = a.integer(3), batch_stride = a.integer(4), depth = a.integer(5),
            strides = a.get<Strides>(6), indices = a.pointer(7), out = a.pointer(8)] {
        Array chosen = indices.read(slices * depth), y = out.write(slices);
        for (int64_t slice = 0; slice < slices; slice++) {
            int64_t at = slice / per_batch * batch_stride;
            for (int64_t axis = 0; axis < depth; axis++) {
                int64_t index = chosen[slice * depth + axis];
                at += (index < 0 ? index + sizes.at[batch_axes + axis] : index) * strides.at[axis];
            }
            y.set(slice, at);
        }
    };
}

Work gather_slices(const Arguments& a) {
    return [slices = a.integer(0), in = a.pointer(1), out = a.pointer(2), width = a.integer(3),
            offsets = a.pointer(4)] {
        Array starts = offsets.read(slices);
        rearrange(in, out, slices * width, [&](size_t i) { return size_t(starts[i / width]) + i % width; })();
    };
}

// Each of the `rows` rows of the output is a row of each input in turn.
void join(Pointer out, size_t rows, const std::vector<const char*>& inputs,
          const std::vector<size_t>& widths) {
    size_t size = out.type.size, whole = 0, column = 0;
    for (size_t width : widths) whole += width;
    Array y = out.write(rows * whole);
    for (size_t input = 0; input < inputs.size(); column += widths[input++]) {
        size_t width = widths[input];
        Array x(out.type, inputs[input], rows * width, false);
        for (size_t row = 0; row < rows && width; row++)
            memcpy(y.bytes + (row * whole + column) * size, x.bytes + row * width * size, width * size);
    }
}

Work concat_equal(const Arguments& a) {
    size_t whole = a.divisor(0), width = a.divisor(1) * a.divisor(2), count = whole / width;
    bool by_value = a.kernel.parameters[4].back() != '*';
    auto list = by_value ? a.get<List<const char*, 32>>(4) : List<const char*, 32>{};
    return [=, table = a.get<const char**>(4), out = a.pointer(3), rows = a.integer(5) / whole] {
        auto* inputs = by_value ? list.at : reading(table, count);
        join(out, rows, {inputs, inputs + count}, std::vector<size_t>(count, width));
    };
}

Work concat_by_table(const Arguments& a) {
    return [whole = a.divisor(0), inner = a.divisor(1), sizes = a.get<const int64_t*>(2), out = a.pointer(5),
            table = a.get<const char**>(6), count = a.integer(7)] {
        std::vector<const char*> inputs;
        std::vector<size_t> widths;
        for (int64_t i = 0, seen = 0; seen < whole; seen += widths[i++]) {
            inputs.push_back(*reading(table + i, 1));
            widths.push_back(*reading(sizes + i, 1) * inner);
        }
        join(out, count / whole, inputs, widths);
    };
}

Work concat_output_major(const Arguments& a) {
    auto ends = a.get<List<int64_t, 32>>(2);
    auto inputs = a.get<List<const char*, 32>>(4);
    std::vector<size_t> widths;
    for (int i = 0; i < inputs.size; i++)
        widths.push_back((ends.at[i] - (i ? ends.at[i - 1] : 0)) * a.divisor(1));
    return [=, out = a.pointer(3), rows = a.integer(5) / a.divisor(0)] {
        join(out, rows, {inputs.at, inputs.at + inputs.size}, widths);
    };
}

Work concat_input_major(const Arguments& a) {
    auto inputs = a.get<List<const char*, 32>>(0);
    auto pitches = a.get<List<Divisor, 32>>(3);
    std::vector<size_t> widths;
    for (int i = 0; i < inputs.size; i++) widths.push_back(pitches.at[i].value);
    return [=, out = a.pointer(6), rows = a.integer(4)] {
        join(out, rows, {inputs.at, inputs.at + inputs.size}, widths);
    };
}

void split(Pointer in, size_t rows, char* const* outputs, const std::vector<size_t>& widths) {
    size_t size = in.type.size, whole = 0, column = 0;
    for (size_t width : widths) whole += width;
    Array x = in.read(rows * whole);
    for (size_t output = 0; output < widths.size(); column += widths[output++]) {
        size_t width = widths[output];
        Array y(in.type, outputs[output], rows * width, true);
        for (size_t row = 0; row < rows && width; row++)
            memcpy(y.bytes + row * width * size, x.bytes + (row * whole + column) * size, width * size);
    }
}

Work split_equal(const Arguments& a) {
    if (a.kernel.parameters[5].back() == '*') throw NotModelled{};
    return [in = a.pointer(4), rows = a.integer(6) / a.divisor(0), outputs = a.get<List<char*, 32>>(5),
            widths = std::vector<size_t>(a.integer(3), a.divisor(1) * a.divisor(2))] {
        split(in, rows, outputs.at, widths);
    };
}

// Its sizes count bytes, and its last argument counts words.
Work split_narrow(const Arguments& a) {
    auto& word = a.kernel.template_arguments[0];
    size_t rows = a.integer(4) * (word == "int4" ? 16 : type_named(word).size) / a.integer(3);
    Pointer in{type_of<char>(), a.get<const char*>(1)};
    return [=, sizes = a.get<List<int64_t, 4>>(0), outputs = a.get<List<char*, 4>>(2)] {
        split(in, rows, outputs.at, {sizes.at, sizes.at + sizes.size});
    };
}

Work split_by_table(const Arguments& a) {
    return [inner = a.divisor(1), sizes = a.get<const int64_t*>(2), parts = a.integer(5), in = a.pointer(6),
            table = a.get<char**>(7), rows = a.integer(8) / a.divisor(0)] {
        std::vector<size_t> widths;
        for (int64_t i = 0; i < parts; i++) widths.push_back(*reading(sizes + i, 1) * inner);
        split(in, rows, reading(table, parts), widths);
    };
}

// ---- NonZero and Compress: count, add the counts up, and write what is chosen -----------------------

Work count_nonzero(const Arguments& a) {
    return [in = a.pointer(0), count = a.integer(1), out = a.pointer(2), blocks = a.grid.x,
            threads = a.block.x] {
        Array x = in.read(count), y = out.write(blocks);
        for (unsigned block = 0; block < blocks; block++) y.set(block, 0);
        for (int64_t i = 0; i < count; i++) y.set(i / threads, y[i / threads] + (x[i] != 0));
    };
}

Work running_sum(const Arguments& a) {
    auto& types = a.kernel.parameters;
    if (types[4].find("plus") == std::string::npos || types[5].find("NullType") == std::string::npos)
        throw NotModelled{};
    bool of_flags = types[0].find("CastToInt32") != std::string::npos;
    Pointer in = of_flags ? Pointer{type_of<int8_t>(), a.get<const char*>(0)} : a.pointer(0);
    return [in, out = a.pointer(1), count = a.integer(6)] {
        Array x = in.read(count), y = out.write(count);
        for (int64_t i = 0; i < count; i++) y.set(i, x[i] + (i ? y[i - 1] : 0));
    };
}

Work compress(const Arguments& a) {
    return [length = a.integer(0), inner = a.divisor(1), in_row = a.divisor(2), out_row = a.integer(3),
            sums = a.pointer(4), flags = a.pointer(5), in = a.pointer(6), out = a.pointer(7),
            count = a.integer(8)] {
        Array seen = sums.read(length), chosen = flags.read(length), x = in.read(count),
              y = out.write(count / in_row * out_row);
        for (int64_t i = 0, size = in.type.size; i < count; i++)
            if (int64_t at = i % in_row / inner; at < length && chosen[at])
                memcpy(y.bytes + (i / in_row * out_row + int64_t(seen[at] - 1) * inner + i % inner) * size,
                       x.bytes + i * size, size);
    };
}

Work nonzero_positions(const Arguments& a) {
    return [in = a.pointer(0), count = a.integer(1), rank = a.integer(2), strides = a.get<Divisors>(3),
            found = a.integer(5), out = a.pointer(6)] {
        Array x = in.read(count), y = out.write(rank * found);
        for (int64_t i = 0, next = 0; i < count && next < found; next += x[i++] != 0)
            for (int64_t axis = 0, rest = i; x[i] != 0 && axis < rank; rest %= strides.at[axis++].value)
                y.set(axis * found + next, rest / strides.at[axis].value);
    };
}

// ---- tensorbind's strided copy. Its PTX is not run --------------------------------------------------

Work walk(const Arguments& a) {
    struct Walk {
        char *target, *source;
        int64_t count, word, rank;
        struct {
            int64_t size, target, source;
        } axes[48];
    };
    return [w = a.get<Walk>(0)] {
        for (int64_t i = 0; i < w.count; i++) {
            char *to = w.target, *from = w.source;
            for (int64_t axis = 0, rest = i; axis < w.rank; rest /= w.axes[axis++].size) {
                to += rest % w.axes[axis].size * w.axes[axis].target;
                from += rest % w.axes[axis].size * w.axes[axis].source;
            }
            Type word{size_t(w.word)};
            if (w.source)
                memcpy(Array(word, to, 1, true).bytes, Array(word, from, 1, false).bytes, w.word);
            else
                memset(Array(word, to, 1, true).bytes, 0, w.word);
        }
    };
}

const Kernels kKernels = {
    {"_UnaryElementWise", unary},
    {"_BinaryElementWise", broadcast},
    KERNEL("_BinaryElementWiseSimple",
           binary(a, 0, a.flag(0) ? same : first, 1, a.flag(1) ? same : first, 2)),
    KERNEL("_BinaryElementWiseRhsPerChannelBatch1",
           binary(
               a, 0, same, 1, [h = a.divisor(2)](size_t i) { return i / h; }, 3)),
    KERNEL("_BinaryElementWiseRhsPerChannelBatchN",
           binary(
               a, 0, same, 1, [h = a.divisor(2), c = a.divisor(3)](size_t i) { return i / h % c; }, 4)),
    {"_Fill", fill},
    {"RangeKernel", range},
    {"reduce_matrix_columns_kernel", sum_each_row},
    {"reduce_matrix_rows_kernel", add_rows_up},
    KERNEL("_FillFromDataPtrKernel", rearrange(a.pointer(1), a.pointer(0), a.integer(2), first)),
    KERNEL("ExpandKernel", rearrange(a.pointer(2), a.pointer(3), a.integer(1),
                                     strided(a.integer(0), a.get<Divisors>(4), a.get<Strides>(5)))),
    KERNEL("ExpandKernel2D",
           rearrange(a.pointer(1), a.pointer(2), a.integer(0),
                     strided(2, {2, {a.get<Divisor>(3), {1}}}, {2, {a.integer(4), a.integer(5)}}))),
    KERNEL("TransposeKernel", rearrange(a.pointer(2), a.pointer(4), a.integer(5),
                                        strided(a.integer(0), a.get<Divisors>(3), a.get<Strides>(1)))),
    KERNEL("_TileMemcpyKernelFromOutput", rearrange(a.pointer(0), a.pointer(1), a.integer(3),
                                                    [n = a.divisor(2)](size_t i) { return i % n; })),
    KERNEL("Transpose3DKernel",
           transpose_matrices(a.pointer(3), a.pointer(4), a.grid.z, a.integer(0), a.integer(1))),
    KERNEL("transposeNoOverlap",
           transpose_matrices(a.pointer(1), a.pointer(0), 1, a.integer(3), a.integer(2))),
    KERNEL("Transpose4DKernelParallelizeOneElementPerThread", transpose_4d(a, a.integer(4), a.integer(6))),
    {"Transpose4DKernelParallelizeMultipleElementsPerThreadInInnermostDim", transpose_4d_in_words},
    KERNEL("_TenaryElementWise", where(a, true)),
    KERNEL("_TenaryElementWiseSimple", where(a, false)),
    KERNEL("_CumSumKernel", cumulative_sum(a.pointer(0), a.divisor(1), a.divisor(2), a.pointer(3),
                                           a.integer(4), a.get<bool>(5), a.get<bool>(6))),
    KERNEL("_CumSumInt64BlockKernel", cumulative_sum(a.pointer(0), a.integer(2), a.integer(3), a.pointer(1),
                                                     a.grid.x * a.integer(2), a.get<bool>(4), a.get<bool>(5))),
    {"RandomKernel", uniform},
    {"RandomVectorizedKernel", uniform},
    {"DropoutKernel", dropout},
    {"DropoutVectorizedKernel", dropout},
    {"QuantizeLinearKernelStdInt4", quantize_int4},
    {"DequantizeLinearKernelStdInt4", dequantize_int4},
    {"_GatherScatterElementsKernel", gather_elements},
    {"_ComputeSliceOffsetsKernel", slice_offsets},
    {"_GatherNDKernel", gather_slices},
    {"BroadcastBiasKernel", broadcast_bias},
    {"BiasGeluKernel", bias_gelu},
    {"VectorizedBiasGeluKernel", bias_gelu},
    {"softmax_warp_forward", plain_softmax},
    {"BiasSoftmaxWarpForward", bias_softmax},
    {"_Clip", clip},
    {"_ResizeNearestMappingKernel2D", nearest_sources},
    {"_ResizeNearestKernel2D", resize_nearest},
    {"_ResizeBilinearCoordinateMapping", linear_sources},
    {"_ResizeBilinearKernel", resize_bilinear},
    {"cuApplyLayerNorm", layer_norm},
    {"SkipLayerNormKernel", skip_layer_norm},
    {"SkipLayerNormKernelSmall", skip_layer_norm},
    {"_SplitKernel", split_by_table},
    {"_SplitSmallInnerKernel", split_narrow},
    {"FastGeluKernel", fast_gelu},
    {"SwiGLUKernel", swiglu},
    {"_PadNCHWInputWithPaddingAlongHAndWKernel", pad_images},
    {"_SplitKernelSameSplitDim", split_equal},
    {"_UnRolledTileKernel", tile},
    {"_SliceKernel", slice},
    {"_GatherKernel", gather},
    {"_ConcatKernel", concat_by_table},
    {"_ConcatKernelSameConcatDim", concat_equal},
    {"_ConcatKernelOutputMajor", concat_output_major},
    {"_ConcatKernelInputMajor", concat_input_major},
    {"NonZeroCountEachBlockKernel", count_nonzero},
    {"DeviceScanInitKernel", [](const Arguments&) -> Work { return [] {}; }},
    {"DeviceScanKernel", running_sum},
    {"_CompressKernel", compress},
    {"NonZeroOutputPositionsKernel", nonzero_positions},
    {"UnRolledNonZeroOutputPositionsKernel", nonzero_positions},
    {"tensorbind_walk", walk},
};

// Splits the bracketed list that ends `text` at its commas, and removes it from `text`.
std::vector<std::string> take_list(std::string& text, char closer) {
    std::vector<std::string> items;
    if (text.empty() || text.back() != closer) return items;
    size_t end = text.size() - 1;
    for (int at = end, depth = 0; at >= 0; at--) {
        depth += (text[at] == '>' || text[at] == ')') - (text[at] == '<' || text[at] == '(');
        if (depth && (depth > 1 || text[at] != ',')) continue;
        size_t begin = text.find_first_not_of(' ', at + 1);
        items.insert(items.begin(), text.substr(begin, text.find_last_not_of(' ', end - 1) + 1 - begin));
        end = at;
        if (!depth) break;
    }
    text.resize(end);
    return items;
}

void parse(Kernel& kernel) {
    char* demangled = abi::__cxa_demangle(kernel.mangled.c_str(), nullptr, nullptr, nullptr);
    std::string text = demangled ? demangled : kernel.mangled;
    free(demangled);
    kernel.parameters = take_list(text, ')');
    kernel.template_arguments = take_list(text, '>');
    kernel.name = text.substr(text.find_last_of(": ") + 1);
}

}  // namespace

void launch_kernel(Kernel& kernel, dim3 grid, dim3 block, void** arguments, cudaStream_t stream) {
    if (kernel.name.empty()) parse(kernel);
    describe("%s", kernel.name.c_str());
    unsigned threads = block.x * block.y * block.z;
    require(grid.x && grid.y && grid.z && threads && threads <= 1024, cudaErrorInvalidConfiguration);
    Work work = [] {};
    try {
        auto& table = kKernels.count(kernel.name) ? kKernels : attention_kernels();
        auto found = table.find(kernel.name);
        if (found == table.end()) throw NotModelled{};
        work = found->second({kernel, arguments, grid, block});
    } catch (NotModelled) {
        count("skipped kernels");
        report("unimplemented", "kernel " + kernel.name);
    }
    launch(stream, kernel.name, std::move(work));
}

}  // namespace mock
