// The state that every stand-in library shares: memory, streams, events, captures and the log.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace mock {

// ---- Calls ------------------------------------------------------------------------------------------

struct Error {
    cudaError_t code;
};
void require(bool condition, cudaError_t otherwise);

// Runs one API call under the global lock, counts it, and turns a thrown Error into its status.
cudaError_t call(const char* name, const std::function<void()>& body);
void count(const std::string& name, uint64_t amount = 1);
// Adds to the current call's line in the trace.
void describe(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Records something that a test should look at. Kinds: race, fault, capture, hazard, unimplemented.
void report(const char* kind, const std::string& text);

struct ThisThread {
    int device = 0;
    bool has_context = false;
};
ThisThread& this_thread();

int device_count();
bool context_exists(int device);
// Gives the current device, and creates its context as the runtime's calls do.
int use_context();

// ---- Streams ----------------------------------------------------------------------------------------

struct Stream;
using Work = std::function<void()>;
// For each stream, how many of its operations are known to come before.
using Clock = std::map<Stream*, uint64_t>;

struct Operation {
    std::string name;
    Work work;
    Clock after;
};

struct Capture {
    std::thread::id thread;
    cudaStreamCaptureMode mode;
    Stream* origin;
    bool spoilt = false, ended = false;
    std::vector<Operation> operations;
};

struct Stream {
    int id, device;
    bool blocking;
    uint64_t done = 0;
    Clock clock;
    std::deque<Operation> queue;
    std::shared_ptr<Capture> capture;
};

struct Event {
    int device;
    Clock clock;
    int polls = 0;
    std::shared_ptr<Capture> capture;
};

Event* create_event();
void destroy_event(Event* event);
Event& event_of(cudaEvent_t handle);

Stream* create_stream(bool blocking);
void destroy_stream(Stream* stream);
Stream* stream_of(cudaStream_t handle);
void enqueue(Stream* stream, const std::string& name, Work work);
// Like `enqueue`, for work that must belong to the current device.
void launch(cudaStream_t handle, const std::string& name, Work work);
// Runs `function` once the current call has let go of the global lock.
void after_call(Work function);

void record(Event& event, Stream* stream);
void wait_on_stream(Stream* stream, const Event& event);
bool is_reached(const Clock& clock);
void wait_on_host(const Clock& clock);
void synchronize(Stream* stream);
void synchronize_device(int device);

void begin_capture(Stream* stream, cudaStreamCaptureMode mode);
std::vector<Operation> end_capture(Stream* stream);
// Fails, and spoils the capture, where CUDA prohibits a "potentially unsafe" call.
void forbid_during_capture();
[[noreturn]] void spoil(Capture& capture, cudaError_t code);

// ---- Memory -----------------------------------------------------------------------------------------

struct Access {
    uintptr_t begin, end;
    bool write;
    Stream* stream;
    uint64_t position;
    std::string name;
};

struct Allocation {
    uintptr_t address;
    size_t size;
    int device;
    bool pinned;
    char* bytes;
    std::deque<Access> accesses;
};

size_t capacity();
size_t used_bytes(int device);
void* allocate(size_t size, bool pinned);
void release(void* address, bool pinned);
Allocation* allocation_at(const void* address);
bool is_pageable(const void* address);

// For queued work only: the bytes behind a device or pinned address, checked for bounds and for races.
char* touch(const void* address, size_t size, bool write);
template <class T>
const T* reading(const T* address, size_t count) {
    return reinterpret_cast<const T*>(touch(address, count * sizeof(T), false));
}
template <class T>
T* writing(T* address, size_t count) {
    return reinterpret_cast<T*>(touch(address, count * sizeof(T), true));
}

// ---- Kernels ----------------------------------------------------------------------------------------

struct Kernel {
    std::string mangled;
    // Parsed at the first launch.
    std::string name;
    std::vector<std::string> template_arguments, parameters;
};
void launch_kernel(Kernel& kernel, dim3 grid, dim3 block, void** arguments, cudaStream_t stream);

}  // namespace mock

#define API extern "C" __attribute__((visibility("default")))

// Counts and reports a call that is not modelled, and gives `status` back.
API int mock_unimplemented(const char* name, int status);
