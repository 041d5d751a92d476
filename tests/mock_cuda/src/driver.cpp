// libcuda: the little of the driver API that onnxruntime and tensorbind use.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#include "device.h"

using namespace mock;

// The two APIs number their errors alike.
#define DRIVER_CALL(...) return CUresult(call(__func__, [&] { __VA_ARGS__; }))

API CUresult cuInit(unsigned) { DRIVER_CALL(require(device_count(), cudaErrorNoDevice)); }
API CUresult cuDriverGetVersion(int* version) { DRIVER_CALL(*version = CUDA_VERSION); }
API CUresult cuDeviceGetCount(int* count) { DRIVER_CALL(*count = device_count()); }
API CUresult cuDeviceGet(CUdevice* out, int device) {
    DRIVER_CALL(require(0 <= device && device < device_count(), cudaErrorInvalidDevice); *out = device);
}
API CUresult cuDeviceGetName(char* out, int size, CUdevice) {
    DRIVER_CALL(strncpy(out, "Mock CUDA device (not a GPU)", size));
}
API CUresult cuDeviceTotalMem(size_t* out, CUdevice) { DRIVER_CALL(*out = capacity()); }
API CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
    DRIVER_CALL(*flags = 0; *active = context_exists(device));
}
API CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
    DRIVER_CALL({
        Allocation* found = allocation_at(reinterpret_cast<void*>(address));
        require(found, cudaErrorInvalidValue);
        *base = found->address, *size = found->size;
    });
}
API CUresult cuGetErrorString(CUresult, const char** out) { return *out = "mock driver error", CUDA_SUCCESS; }
API CUresult cuGetErrorName(CUresult, const char** out) { return *out = "CUDA_ERROR_MOCK", CUDA_SUCCESS; }

API CUresult cuLibraryLoadData(CUlibrary* out, const void* code, CUjit_option*, void**, unsigned,
                               CUlibraryOption*, void**, unsigned) {
    DRIVER_CALL(*out = reinterpret_cast<CUlibrary>(new std::string(static_cast<const char*>(code))));
}
API CUresult cuLibraryGetKernel(CUkernel* out, CUlibrary library, const char* name) {
    DRIVER_CALL({
        auto& code = *reinterpret_cast<std::string*>(library);
        require(code.find(std::string(".entry ") + name) != code.npos, cudaErrorSymbolNotFound);
        *out = reinterpret_cast<CUkernel>(new Kernel{name});
    });
}
API CUresult cuLaunchKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                            unsigned by, unsigned bz, unsigned, CUstream stream, void** arguments, void**) {
    DRIVER_CALL({
        require(this_thread().has_context, cudaErrorDeviceUninitialized);
        launch_kernel(*reinterpret_cast<Kernel*>(kernel), {gx, gy, gz}, {bx, by, bz}, arguments, stream);
    });
}

API CUresult cuGetProcAddress(const char* name, void** out, int, cuuint64_t,
                              CUdriverProcAddressQueryResult* found) {
    static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *out = dlsym(self, (std::string(name) + "_v2").c_str());
    if (!*out) *out = dlsym(self, name);
    if (found) *found = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
