// libcudart: the CUDA runtime API.
#include <cstring>
#include <utility>

#include "device.h"

using namespace mock;

#define CALL(...) return remember(call(__func__, [&] { __VA_ARGS__; }))

namespace {

// A process may hold several copies of the runtime. They share the driver's state, but not this.
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t remember(cudaError_t status) {
    if (status && status != cudaErrorNotReady) last_error = status;
    return status;
}

constexpr int kPollsBeforeProgress = 3;  // Otherwise a loop that only polls would never end.

using Graph = std::shared_ptr<std::vector<Operation>>;

struct Launch {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};
thread_local std::vector<Launch> configured;

std::map<const void*, Kernel>& kernels() {
    static auto* never_destroyed = new std::map<const void*, Kernel>;
    return *never_destroyed;
}

Event& event_for_host(cudaEvent_t handle) {
    Event& event = event_of(handle);
    if (event.capture) spoil(*event.capture, cudaErrorCapturedEvent);
    forbid_during_capture();
    return event;
}

void check_device(int device) { require(0 <= device && device < device_count(), cudaErrorInvalidDevice); }

const char* kind_of(const void* address) {
    Allocation* found = allocation_at(address);
    return !found ? "pageable" : found->pinned ? "pinned" : "device";
}

void check_range(const void* address, size_t span, bool must_be_on_device) {
    Allocation* found = allocation_at(address);
    bool fits = found ? span <= found->address + found->size - uintptr_t(address)
                      : address && is_pageable(address) && !must_be_on_device;
    if (!fits) report("fault", "a copy or fill was given an invalid range");
    require(fits, cudaErrorInvalidValue);
}

// Follows "API synchronization behavior" in the runtime's reference, and waits as little as that allows.
void copy(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows,
          cudaMemcpyKind kind, cudaStream_t handle, bool asynchronous) {
    Stream* stream = stream_of(handle);
    if (!width || !rows) return;
    require(width <= to_pitch && width <= from_pitch, cudaErrorInvalidPitchValue);
    size_t to_span = (rows - 1) * to_pitch + width, from_span = (rows - 1) * from_pitch + width;
    check_range(to, to_span, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice);
    check_range(from, from_span, kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice);
    std::string source = kind_of(from), target = kind_of(to), name = "copy " + source + ">" + target;
    count(name);
    count("bytes " + source + ">" + target, width * rows);
    describe("%s>%s bytes=%zu", source.c_str(), target.c_str(), width * rows);

    bool from_pageable = source == "pageable", to_pageable = target == "pageable";
    if (stream->capture && (from_pageable || to_pageable))
        report("hazard", "a graph holds a pageable address");
    std::shared_ptr<std::string> staged;
    if (from_pageable && !stream->capture) {
        if (!asynchronous) synchronize(stream);
        staged = std::make_shared<std::string>(static_cast<const char*>(from), from_span);
    }
    enqueue(stream, name, [=] {
        bool packed = to_pitch == width && from_pitch == width;
        size_t run = packed ? width * rows : width;
        for (size_t row = 0; row < (packed ? 1 : rows); row++) {
            auto* in = (staged ? staged->data() : static_cast<const char*>(from)) + row * from_pitch;
            auto* out = static_cast<char*>(to) + row * to_pitch;
            in = from_pageable ? in : reading(in, run);
            memmove(to_pageable ? out : writing(out, run), in, run);
        }
    });
    bool within_host = source != "device" && target != "device";
    bool blocks = to_pageable || within_host || (!asynchronous && (source == "pinned" || target == "pinned"));
    if (blocks && !stream->capture) synchronize(stream);
}

void fill(void* to, size_t pitch, int value, size_t width, size_t rows, cudaStream_t handle) {
    Stream* stream = stream_of(handle);
    if (!width || !rows) return;
    require(width <= pitch, cudaErrorInvalidValue);
    check_range(to, (rows - 1) * pitch + width, true);
    enqueue(stream, "fill", [=] {
        for (size_t row = 0; row < rows; row++)
            memset(writing(static_cast<char*>(to) + row * pitch, width), value, width);
    });
}

void launch_registered(const void* function, dim3 grid, dim3 block, void** arguments, cudaStream_t stream) {
    require(kernels().count(function), cudaErrorInvalidDeviceFunction);
    launch_kernel(kernels()[function], grid, block, arguments, stream);
}

cudaDeviceProp properties() {
    cudaDeviceProp p{};
    strcpy(p.name, "Mock CUDA device (not a GPU)");
    p.major = 8;
    p.totalGlobalMem = capacity();
    p.multiProcessorCount = 108;
    p.warpSize = 32;
    p.regsPerBlock = p.regsPerMultiprocessor = 65536;
    p.sharedMemPerBlock = 48 << 10;
    p.sharedMemPerBlockOptin = 163 << 10;
    p.sharedMemPerMultiprocessor = 164 << 10;
    p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
    p.maxThreadsDim[2] = 64;
    p.maxThreadsPerMultiProcessor = 2048;
    p.maxGridSize[0] = 0x7fffffff;
    p.maxGridSize[1] = p.maxGridSize[2] = 65535;
    p.unifiedAddressing = p.canMapHostMemory = p.concurrentKernels = 1;
    return p;
}

int attribute(cudaDeviceAttr which) {
    cudaDeviceProp p = properties();
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return p.major;
        case cudaDevAttrComputeCapabilityMinor: return p.minor;
        case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
        case cudaDevAttrWarpSize: return p.warpSize;
        case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
        case cudaDevAttrMaxGridDimX: return p.maxGridSize[0];
        case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
        default: report("unimplemented", "device attribute " + std::to_string(which)); return 0;
    }
}

std::pair<const char*, const char*> name_and_text(cudaError_t status) {
#define KNOWN(code, text)           \
    case code: return { #code, text \
        }
    switch (status) {
        KNOWN(cudaSuccess, "no error");
        KNOWN(cudaErrorInvalidValue, "invalid argument");
        KNOWN(cudaErrorMemoryAllocation, "out of memory");
        KNOWN(cudaErrorInvalidConfiguration, "invalid configuration argument");
        KNOWN(cudaErrorNoDevice, "no CUDA-capable device is detected");
        KNOWN(cudaErrorNoKernelImageForDevice, "no kernel image is available for execution on the device");
        KNOWN(cudaErrorInvalidDevice, "invalid device ordinal");
        KNOWN(cudaErrorInvalidResourceHandle, "invalid resource handle");
        KNOWN(cudaErrorIllegalState, "the operation cannot be performed in the present state");
        KNOWN(cudaErrorNotReady, "device not ready");
        KNOWN(cudaErrorIllegalAddress, "an illegal memory access was encountered");
        KNOWN(cudaErrorMisalignedAddress, "misaligned address");
        KNOWN(cudaErrorNotSupported, "operation not supported");
        KNOWN(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing");
        KNOWN(cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture");
        KNOWN(cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream");
        KNOWN(cudaErrorCapturedEvent,
              "operation not permitted on an event last recorded in a capturing stream");
        default: return {"cudaErrorUnknown", "unknown error"};
    }
}

}  // namespace

// ---- Devices and errors -----------------------------------------------------------------------------

API cudaError_t cudaGetDeviceCount(int* count) {
    CALL(*count = device_count(); require(*count, cudaErrorNoDevice));
}
API cudaError_t cudaGetDevice(int* device) { CALL(*device = this_thread().device); }
API cudaError_t cudaSetDevice(int device) {
    CALL(describe("%d", device); check_device(device); this_thread().device = device; use_context());
}
API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
    CALL(check_device(device); *out = properties());
}
API cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr which, int device) {
    CALL(check_device(device); *out = attribute(which));
}
API cudaError_t cudaDeviceSynchronize() { CALL(synchronize_device(use_context())); }
API cudaError_t cudaDriverGetVersion(int* version) { CALL(*version = CUDART_VERSION); }
API cudaError_t cudaRuntimeGetVersion(int* version) { CALL(*version = CUDART_VERSION); }
API cudaError_t cudaPeekAtLastError() { return last_error; }
API cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
API const char* cudaGetErrorName(cudaError_t status) { return name_and_text(status).first; }
API const char* cudaGetErrorString(cudaError_t status) { return name_and_text(status).second; }

// ---- Memory -----------------------------------------------------------------------------------------

API cudaError_t cudaMalloc(void** out, size_t size) { CALL(*out = allocate(size, false)); }
API cudaError_t cudaMallocHost(void** out, size_t size) { CALL(*out = allocate(size, true)); }
API cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) { CALL(*out = allocate(size, true)); }
API cudaError_t cudaFree(void* address) { CALL(release(address, false)); }
API cudaError_t cudaFreeHost(void* address) { CALL(release(address, true)); }
API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    CALL(*total = capacity(); *free = capacity() - used_bytes(use_context()));
}
API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
    CALL({
        use_context();
        Allocation* found = allocation_at(address);
        *out = {};
        out->type = !found          ? cudaMemoryTypeUnregistered
                    : found->pinned ? cudaMemoryTypeHost
                                    : cudaMemoryTypeDevice;
        out->device = found ? found->device : cudaInvalidDeviceId;
        out->devicePointer = found ? const_cast<void*>(address) : nullptr;
        out->hostPointer = found && !found->pinned ? nullptr : const_cast<void*>(address);
    });
}
API cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    CALL(copy(to, size, from, size, size, 1, kind, nullptr, false));
}
API cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                                cudaStream_t stream) {
    CALL(copy(to, size, from, size, size, 1, kind, stream, true));
}
API cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                                  size_t width, size_t rows, cudaMemcpyKind kind, cudaStream_t stream) {
    CALL(copy(to, to_pitch, from, from_pitch, width, rows, kind, stream, true));
}
// Device variables are all zero. onnxruntime reads one to learn how much shared memory a kernel needs.
API cudaError_t cudaMemcpyFromSymbol(void* to, const void*, size_t size, size_t, cudaMemcpyKind) {
    CALL(forbid_during_capture(); synchronize(stream_of(nullptr)); memset(to, 0, size));
}
API cudaError_t cudaMemset(void* to, int value, size_t size) {
    CALL(fill(to, size, value, size, 1, nullptr));
}
API cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
    CALL(fill(to, size, value, size, 1, stream));
}
API cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t rows,
                                  cudaStream_t stream) {
    CALL(fill(to, pitch, value, width, rows, stream));
}

// Within one process, which a card refuses: a handle holds the address itself.
API cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* out, void* address) {
    CALL(check_range(address, 1, true); *out = {}; memcpy(out, &allocation_at(address)->address, 8));
}
API cudaError_t cudaIpcOpenMemHandle(void** out, cudaIpcMemHandle_t handle, unsigned) {
    CALL({
        memcpy(out, &handle, 8);
        Allocation* found = allocation_at(*out);
        require(found && !found->pinned && found->device == use_context(), cudaErrorInvalidValue);
    });
}
API cudaError_t cudaIpcCloseMemHandle(void* address) { CALL(check_range(address, 1, true)); }

// ---- Streams and events -----------------------------------------------------------------------------

API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) {
    CALL(*out = reinterpret_cast<cudaStream_t>(create_stream(!(flags & cudaStreamNonBlocking))));
}
API cudaError_t cudaStreamCreate(cudaStream_t* out) { return cudaStreamCreateWithFlags(out, 0); }
API cudaError_t cudaStreamDestroy(cudaStream_t stream) { CALL(destroy_stream(stream_of(stream))); }
API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    CALL(Stream* found = stream_of(stream); forbid_during_capture(); synchronize(found));
}
API cudaError_t cudaStreamQuery(cudaStream_t stream) {
    CALL({
        Stream* found = stream_of(stream);
        forbid_during_capture();
        bool idle = is_reached(found->clock);
        synchronize(found);
        require(idle, cudaErrorNotReady);
    });
}
API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    CALL(wait_on_stream(stream_of(stream), event_of(event)));
}
API cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
    CALL(enqueue(stream_of(stream), "host function", [=] { after_call([=] { function(data); }); }));
}

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) {
    CALL(*out = reinterpret_cast<cudaEvent_t>(create_event()));
}
API cudaError_t cudaEventCreate(cudaEvent_t* out) { return cudaEventCreateWithFlags(out, 0); }
API cudaError_t cudaEventDestroy(cudaEvent_t event) { CALL(destroy_event(&event_of(event))); }
API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    CALL(record(event_of(event), stream_of(stream)));
}
API cudaError_t cudaEventSynchronize(cudaEvent_t event) { CALL(wait_on_host(event_for_host(event).clock)); }
API cudaError_t cudaEventQuery(cudaEvent_t event) {
    CALL({
        Event& found = event_for_host(event);
        require(is_reached(found.clock) || ++found.polls > kPollsBeforeProgress, cudaErrorNotReady);
        wait_on_host(found.clock);
    });
}
API cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
    CALL(*milliseconds = 0);
}

// ---- Graphs -----------------------------------------------------------------------------------------

API cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    CALL(describe("mode=%d", mode); begin_capture(stream_of(stream), mode));
}
API cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
    CALL({
        *out = nullptr;
        auto operations = std::make_shared<std::vector<Operation>>(end_capture(stream_of(stream)));
        describe("nodes=%zu", operations->size());
        *out = reinterpret_cast<cudaGraph_t>(new Graph(operations));
    });
}
API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
    CALL({
        auto capture = stream_of(stream)->capture;
        *out = !capture          ? cudaStreamCaptureStatusNone
               : capture->spoilt ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
    });
}
API cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
    CALL(*out = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph))));
}
API cudaError_t cudaGraphDestroy(cudaGraph_t graph) { CALL(delete reinterpret_cast<Graph*>(graph)); }
API cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { CALL(delete reinterpret_cast<Graph*>(graph)); }
API cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    CALL({
        Stream* found = stream_of(stream);
        if (found->capture) spoil(*found->capture, cudaErrorStreamCaptureUnsupported);
        require(found->device == this_thread().device, cudaErrorInvalidResourceHandle);
        for (auto& node : **reinterpret_cast<Graph*>(graph))
            enqueue(found, "replayed " + node.name, node.work);
    });
}

// ---- Kernels, and the calls that nvcc generates for them --------------------------------------------

API void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
API void __cudaRegisterFatBinaryEnd(void**) {}
API void __cudaUnregisterFatBinary(void**) {}
API void __cudaRegisterVar() {}
API void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
    call(__func__, [&] { kernels()[function] = {name}; });
}
API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configured.push_back({grid, block, shared, stream});
    return 0;
}
API cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    Launch last = configured.back();
    configured.pop_back();
    *grid = last.grid, *block = last.block, *shared = last.shared, *stream = last.stream;
    return cudaSuccess;
}
API cudaError_t __cudaGetKernel(const void** out, const void* function) {
    return *out = function, cudaSuccess;
}
API cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t,
                                 cudaStream_t stream) {
    CALL(launch_registered(function, grid, block, arguments, stream));
}
API cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                                   size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}
API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* function, void** arguments) {
    return cudaLaunchKernel(function, how->gridDim, how->blockDim, arguments, how->dynamicSmemBytes,
                            how->stream);
}
API cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { CALL(); }
API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
    CALL(*out = {}; out->maxThreadsPerBlock = 1024; out->ptxVersion = out->binaryVersion = 80);
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void*, int, size_t,
                                                                       unsigned) {
    CALL(*out = 2);
}
