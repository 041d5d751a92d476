// libcublas: matrix products on the CPU. Matrices are column-major.
#include <library_types.h>

#include <algorithm>

#include "numbers.h"

using namespace mock;

namespace {

constexpr int kNotInitialized = 1, kAllocationFailed = 3, kExecutionFailed = 13;
constexpr int kCompute16F = 64, kCompute16FPedantic = 65;

struct Handle {
    cudaStream_t stream = nullptr;
    int math_mode = 0;
};

struct Matrix {
    const void* address;
    cudaDataType type;
    int leading;
    long long stride = 0;
    bool transposed = false;

    Array array(int rows, int columns, int batch, bool write) const {
        Type element = type == CUDA_R_16F    ? type_of<_Float16>()
                       : type == CUDA_R_16BF ? bfloat16()
                                             : type_of<float>();
        size_t span = rows && columns ? index(rows - 1, columns - 1) + 1 : 0;
        return {element, static_cast<const char*>(address) + batch * stride * element.size, span, write};
    }
    size_t index(size_t row, size_t column) const {
        return transposed ? row * leading + column : column * leading + row;
    }
    std::vector<float> packed(int rows, int columns, int batch) const {
        Array from = array(rows, columns, batch, false);
        std::vector<float> values(size_t(rows) * columns);
        auto* floats = reinterpret_cast<const float*>(from.bytes);
        for (size_t column = 0; column < size_t(columns); column++) {
            float* to = values.data() + column * rows;
            if (type == CUDA_R_32F && !transposed)
                std::copy_n(floats + index(0, column), rows, to);
            else
                for (int row = 0; row < rows; row++) to[row] = from[index(row, column)];
        }
        return values;
    }
};

int queue(const char* name, Handle* handle, Work work) {
    return call(name, [&] { launch(handle->stream, name, std::move(work)); }) ? kExecutionFailed : 0;
}

int multiply(const char* name, Handle* handle, int m, int n, int k, float alpha, Matrix a, Matrix b,
             float beta, Matrix c, int batches) {
    return queue(name, handle, [=] {
        for (int batch = 0; batch < batches; batch++) {
            auto left = a.packed(m, k, batch), right = b.packed(k, n, batch);
            Array out = c.array(m, n, batch, true);
            for (size_t column = 0; column < size_t(n); column++) {
                std::vector<double> sums(m);
                for (size_t inner = 0; inner < size_t(k); inner++)
                    for (int row = 0; row < m; row++)
                        sums[row] += double(left[inner * m + row]) * right[column * k + inner];
                for (int row = 0; row < m; row++) {
                    size_t at = c.index(row, column);
                    out.set(at, alpha * sums[row] + (beta ? beta * out[at] : 0));
                }
            }
        }
    });
}

float scalar(const void* value, int compute) {
    bool half = compute == kCompute16F || compute == kCompute16FPedantic;
    return half ? float(*static_cast<const _Float16*>(value)) : *static_cast<const float*>(value);
}

}  // namespace

// The real one allocates device memory, so it is as unsafe during a capture as cudaMalloc is.
API int cublasCreate_v2(Handle** out) {
    cudaError_t status = call(__func__, [&] { use_context(), forbid_during_capture(), *out = new Handle; });
    return status == cudaErrorMemoryAllocation ? kAllocationFailed : status ? kNotInitialized : 0;
}
// "This function implicitly calls cudaDeviceSynchronize()."
API int cublasDestroy_v2(Handle* handle) {
    return call(__func__, [&] { delete handle, forbid_during_capture(), synchronize_device(use_context()); })
               ? 1
               : 0;
}
API int cublasSetStream_v2(Handle* handle, cudaStream_t stream) { return handle->stream = stream, 0; }
API int cublasSetMathMode(Handle* handle, int mode) { return handle->math_mode = mode, 0; }
API int cublasGetMathMode(Handle* handle, int* mode) { return *mode = handle->math_mode, 0; }
API const char* cublasGetStatusName(int) { return "CUBLAS_STATUS_MOCK"; }
API const char* cublasGetStatusString(int) { return "mock cuBLAS error"; }

API int cublasSgemm_v2(Handle* handle, int ta, int tb, int m, int n, int k, const float* alpha,
                       const float* a, int lda, const float* b, int ldb, const float* beta, float* c,
                       int ldc) {
    return multiply(__func__, handle, m, n, k, *alpha, {a, CUDA_R_32F, lda, 0, bool(ta)},
                    {b, CUDA_R_32F, ldb, 0, bool(tb)}, *beta, {c, CUDA_R_32F, ldc}, 1);
}
API int cublasSgemmStridedBatched(Handle* handle, int ta, int tb, int m, int n, int k, const float* alpha,
                                  const float* a, int lda, long long sa, const float* b, int ldb,
                                  long long sb, const float* beta, float* c, int ldc, long long sc,
                                  int batches) {
    return multiply(__func__, handle, m, n, k, *alpha, {a, CUDA_R_32F, lda, sa, bool(ta)},
                    {b, CUDA_R_32F, ldb, sb, bool(tb)}, *beta, {c, CUDA_R_32F, ldc, sc}, batches);
}
API int cublasGemmEx(Handle* handle, int ta, int tb, int m, int n, int k, const void* alpha, const void* a,
                     cudaDataType at, int lda, const void* b, cudaDataType bt, int ldb, const void* beta,
                     void* c, cudaDataType ct, int ldc, int compute, int) {
    return multiply(__func__, handle, m, n, k, scalar(alpha, compute), {a, at, lda, 0, bool(ta)},
                    {b, bt, ldb, 0, bool(tb)}, scalar(beta, compute), {c, ct, ldc}, 1);
}
API int cublasGemmStridedBatchedEx(Handle* handle, int ta, int tb, int m, int n, int k, const void* alpha,
                                   const void* a, cudaDataType at, int lda, long long sa, const void* b,
                                   cudaDataType bt, int ldb, long long sb, const void* beta, void* c,
                                   cudaDataType ct, int ldc, long long sc, int batches, int compute, int) {
    return multiply(__func__, handle, m, n, k, scalar(alpha, compute), {a, at, lda, sa, bool(ta)},
                    {b, bt, ldb, sb, bool(tb)}, scalar(beta, compute), {c, ct, ldc, sc}, batches);
}

API int cublasSgeam(Handle* handle, int ta, int tb, int m, int n, const float* alpha, const float* a, int lda,
                    const float* beta, const float* b, int ldb, float* c, int ldc) {
    Matrix first{a, CUDA_R_32F, lda, 0, bool(ta)}, second{b, CUDA_R_32F, ldb, 0, bool(tb)},
        sum{c, CUDA_R_32F, ldc};
    return queue(__func__, handle, [=, alpha = *alpha, beta = *beta] {
        auto left = first.packed(m, n, 0),
             right = beta ? second.packed(m, n, 0) : std::vector<float>(left.size());
        Array out = sum.array(m, n, 0, true);
        for (size_t i = 0; i < left.size(); i++)
            out.set(sum.index(i % m, i / m), alpha * left[i] + beta * right[i]);
    });
}
API int cublasScopy_v2(Handle* handle, int n, const float* x, int x_step, float* y, int y_step) {
    return queue(__func__, handle, [=] {
        const float* from = reading(x, size_t(n - 1) * x_step + 1);
        float* to = writing(y, size_t(n - 1) * y_step + 1);
        for (size_t i = 0; i < size_t(n); i++) to[i * y_step] = from[i * x_step];
    });
}
