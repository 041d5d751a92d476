// What the files of kernels share: reading a launch's arguments, and moving elements.
#pragma once

#include <algorithm>

#include "numbers.h"

namespace mock {

// ---- Arguments --------------------------------------------------------------------------------------

template <class T, int kCapacity = 8>
struct List {
    int32_t size;
    T at[kCapacity];
};

struct Divisor {
    int32_t value;
    uint32_t unused[2];
};

using Strides = List<int64_t>;
using Divisors = List<Divisor>;
using Index = std::function<size_t(size_t)>;

struct NotModelled {};

inline Type type_named(std::string name) {
    static const std::map<std::string, Type> types = {{"bool", type_of<bool>()},
                                                      {"float", type_of<float>()},
                                                      {"double", type_of<double>()},
                                                      {"__half", type_of<_Float16>()},
                                                      {"signed char", type_of<int8_t>()},
                                                      {"unsigned char", type_of<uint8_t>()},
                                                      {"short", type_of<int16_t>()},
                                                      {"unsigned short", type_of<uint16_t>()},
                                                      {"int", type_of<int32_t>()},
                                                      {"unsigned int", type_of<uint32_t>()},
                                                      {"long", type_of<int64_t>()},
                                                      {"unsigned long", type_of<uint64_t>()},
                                                      {"onnxruntime::BFloat16", bfloat16()},
                                                      {"onnxruntime::Float8E4M3FN", float8<3>()},
                                                      {"onnxruntime::Float8E5M2", float8<2>()}};
    while (name.back() == '*') name.pop_back();
    auto found = types.find(name.substr(0, name.rfind(" const")));
    if (found == types.end()) throw NotModelled{};
    return found->second;
}

// A pointer to elements of the type that the kernel declares.
struct Pointer {
    Type type;
    const char* address;

    Array read(size_t count) const { return {type, address, count, false}; }
    Array write(size_t count) const { return {type, address, count, true}; }
};

// The values are only valid during the launch, so a kernel's work must hold copies.
struct Arguments {
    const Kernel& kernel;
    void** values;
    dim3 grid, block;

    template <class T>
    T get(int i) const {
        return *static_cast<T*>(values[i]);
    }
    Pointer pointer(int i) const { return {type_named(kernel.parameters[i]), get<const char*>(i)}; }
    Number scalar(int i) const {
        return type_named(kernel.parameters[i]).load(static_cast<char*>(values[i]));
    }
    int64_t integer(int i) const { return scalar(i); }
    int64_t divisor(int i) const { return get<Divisor>(i).value; }
    bool flag(int i) const { return kernel.template_arguments[i] == "true"; }

    template <class F>
    F functor(const std::map<std::string, F>& known) const {
        for (auto& argument : kernel.template_arguments)
            if (size_t at = argument.find("OP_"); at != argument.npos)
                if (auto found = known.find(argument.substr(at + 3, argument.find('<') - at - 3));
                    found != known.end())
                    return found->second;
        throw NotModelled{};
    }
};

// ---- Index maps -------------------------------------------------------------------------------------

inline size_t same(size_t i) { return i; }
inline size_t first(size_t) { return 0; }

inline Index strided(int rank, Divisors output, Strides input) {
    return [=](size_t i) {
        int64_t at = 0;
        for (int axis = 0; axis < rank; i %= output.at[axis++].value)
            at += i / output.at[axis].value * input.at[axis];
        return at;
    };
}

inline size_t span(const Index& index, size_t count) {
    size_t most = 0;
    for (size_t i = 0; i < count; i++) most = std::max(most, index(i) + 1);
    return most;
}

// out[i] = in[index(i)], bit for bit.
inline Work rearrange(Pointer in, Pointer out, size_t count, Index index) {
    return [=] {
        Array from = in.read(span(index, count)), to = out.write(count);
        size_t size = out.type.size;
        for (size_t i = 0; i < count; i++) memcpy(to.bytes + i * size, from.bytes + index(i) * size, size);
    };
}

// ---- Tables of kernels, by name ---------------------------------------------------------------------

using Kernels = std::map<std::string, Work (*)(const Arguments&)>;
#define KERNEL(name, work) {name, [](const Arguments& a) -> Work { return work; }}

const Kernels& attention_kernels();

}  // namespace mock
