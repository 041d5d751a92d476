// Arrays whose element type is known only at run time.
#pragma once

#include <cmath>
#include <cstring>

#include "device.h"

namespace mock {

using Number = long double;  // It holds every int64 and every double exactly.

struct Type {
    size_t size = 0;  // 0 for a type that is not modelled.
    Number (*load)(const char*) = nullptr;
    void (*store)(char*, Number) = nullptr;
};

template <class T>
Type type_of() {
    return {sizeof(T), [](const char* at) { return Number(*reinterpret_cast<const T*>(at)); },
            [](char* at, Number value) { *reinterpret_cast<T*>(at) = T(value); }};
}

inline Type bfloat16() {
    auto load = [](const char* at) {
        float value = 0;
        memcpy(reinterpret_cast<char*>(&value) + 2, at, 2);
        return Number(value);
    };
    auto store = [](char* at, Number value) {
        float narrow = value;
        uint32_t bits;
        memcpy(&bits, &narrow, 4);
        *reinterpret_cast<uint16_t*>(at) = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return {2, load, store};
}

// Finite values only. A store picks the nearest, which also saturates.
template <int kFractionBits>
Type float8() {
    static constexpr auto value_of = [](int bits) {
        int exponent = (bits & 127) >> kFractionBits, bias = 63 >> kFractionBits, one = 1 << kFractionBits;
        Number size = ldexpl(bits % one + (exponent ? one : 0), std::max(exponent, 1) - bias - kFractionBits);
        return bits & 128 ? -size : size;
    };
    auto store = [](char* at, Number value) {
        int best = 0, largest = kFractionBits == 3 ? 126 : 123;
        for (int bits = 1; bits <= largest; bits++)
            if (fabsl(value_of(bits) - fabsl(value)) < fabsl(value_of(best) - fabsl(value))) best = bits;
        *at = best | (std::signbit(value) ? 128 : 0);
    };
    return {1, [](const char* at) { return value_of(uint8_t(*at)); }, store};
}

// Make one inside queued work.
struct Array {
    Type type;
    char* bytes;

    Array(Type type, const void* address, size_t count, bool write) : type(type) {
        if (count && uintptr_t(address) % type.size) {
            report("fault", "a kernel was given a misaligned address");
            throw Error{cudaErrorMisalignedAddress};
        }
        bytes = touch(address, count * type.size, write);
    }
    Number operator[](size_t index) const { return type.load(bytes + index * type.size); }
    void set(size_t index, Number value) const { type.store(bytes + index * type.size, value); }
};

}  // namespace mock
