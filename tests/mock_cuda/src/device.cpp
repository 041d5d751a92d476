#include "device.h"

#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <random>
#include <set>
#include <utility>

namespace mock {
namespace {

constexpr size_t kAddressSpace = size_t{1} << 43;
constexpr size_t kGuard = 4096;
constexpr size_t kRememberedAccesses = 128;
constexpr int kPoison = 0xff;  // NaN as a float, and -1 as an integer.

std::string setting(const char* name, const char* otherwise) {
    const char* value = getenv(name);
    return value ? value : otherwise;
}

struct State {
    std::recursive_mutex lock;
    int devices = std::stoi(setting("MOCK_CUDA_DEVICES", "2"));
    size_t capacity = std::stoull(setting("MOCK_CUDA_MEBIBYTES", "8192")) << 20;
    std::string schedule = setting("MOCK_CUDA_SCHEDULE", "lazy");
    std::mt19937 random{unsigned(std::stoul(setting("MOCK_CUDA_SEED", "0")))};
    std::chrono::milliseconds capture_pause{0};
    FILE* print_calls = getenv("MOCK_CUDA_TRACE") ? fopen(getenv("MOCK_CUDA_TRACE"), "a") : nullptr;
    bool quiet = getenv("MOCK_CUDA_QUIET"), tracing = false;

    std::map<std::string, uint64_t> counts;
    std::map<std::string, cudaError_t> failures;  // Calls that a test has told to fail.
    std::string trace, reports, call, details;
    std::set<int> contexts;
    cudaError_t fault = cudaSuccess;

    std::set<Stream*> streams;
    std::set<Event*> events;
    std::map<int, Stream*> legacy;
    std::vector<Stream*> in_order;
    std::set<std::shared_ptr<Capture>> captures;
    Clock host;  // What any host thread has waited for.
    Stream* running_on = nullptr;
    const Operation* running = nullptr;
    std::vector<Work> after_call;

    // Device addresses come from a range that the host cannot touch, and none is used twice.
    uintptr_t first_address = uintptr_t(
        mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    uintptr_t next_address = first_address;
    std::map<uintptr_t, Allocation> allocations;
    std::map<int, size_t> used;
};

State& state() {
    static State* never_destroyed = new State;
    return *never_destroyed;
}

void merge(Clock& into, const Clock& other) {
    for (auto [stream, position] : other) into[stream] = std::max(into[stream], position);
}

void run_until(Stream* stream, uint64_t position) {
    State& s = state();
    while (stream->done < position) {
        Operation operation = std::move(stream->queue.front());
        stream->queue.pop_front();
        for (auto [other, its_position] : operation.after)
            if (other != stream) run_until(other, its_position);
        s.running = &operation, s.running_on = stream;
        try {
            if (!s.fault) operation.work();
        } catch (Error error) {
            s.fault = error.code;
        }
        stream->done++;
    }
}

void run_ahead() {
    State& s = state();
    if (s.schedule == "lazy") return;
    for (Stream* stream : s.in_order) {
        size_t pending = stream->queue.size();
        if (!pending || (s.schedule == "random" && s.random() % 8)) continue;
        run_until(stream, stream->done + (s.schedule == "random" ? 1 + s.random() % pending : pending));
    }
}

// The legacy default stream and the blocking streams of its device wait for one another.
void order_with_legacy_stream(Stream* stream) {
    State& s = state();
    if (!stream->blocking || !s.legacy.count(stream->device)) return;
    Stream* legacy = s.legacy[stream->device];
    if (stream != legacy) return merge(stream->clock, legacy->clock);
    for (Stream* other : s.streams) {
        if (other == legacy || !other->blocking || other->device != legacy->device) continue;
        if (other->capture) spoil(*other->capture, cudaErrorStreamCaptureImplicit);
        merge(legacy->clock, other->clock);
    }
}

void check_for_race(Allocation& allocation, const Access& access) {
    const Clock& before = state().running->after;
    for (auto earlier = allocation.accesses.begin(); earlier != allocation.accesses.end();) {
        bool overlaps = earlier->begin < access.end && access.begin < earlier->end;
        auto known = before.find(earlier->stream);
        bool ordered = known != before.end() && known->second >= earlier->position;
        if (overlaps && !ordered && (earlier->write || access.write))
            report("race", earlier->name + (earlier->write ? " writes" : " reads") + " on stream " +
                               std::to_string(earlier->stream->id) + " what " + access.name +
                               (access.write ? " writes" : " reads") + " on stream " +
                               std::to_string(access.stream->id));
        bool covered = access.begin <= earlier->begin && earlier->end <= access.end;
        bool superseded = covered && ordered && (access.write || !earlier->write);
        earlier = superseded ? allocation.accesses.erase(earlier) : earlier + 1;
    }
    allocation.accesses.push_back(access);
    if (allocation.accesses.size() > kRememberedAccesses) allocation.accesses.pop_front();
}

const char* hand_over(std::string text) {
    static thread_local std::string kept;
    return (kept = std::move(text)).c_str();
}

}  // namespace

// ---- Calls ------------------------------------------------------------------------------------------

void require(bool condition, cudaError_t otherwise) {
    if (!condition) throw Error{otherwise};
}

cudaError_t call(const char* name, const std::function<void()>& body) {
    State& s = state();
    std::unique_lock held(s.lock);
    s.counts[s.call = name]++;
    s.details.clear();
    cudaError_t status = cudaSuccess;
    try {
        if (auto failure = s.failures.find(s.call); failure != s.failures.end()) throw Error{failure->second};
        body();
    } catch (Error error) {
        status = error.code;
    }
    if (s.tracing || s.print_calls) {
        std::string line = name + s.details + (status ? " -> " + std::to_string(status) : "") + "\n";
        if (s.tracing) s.trace += line;
        if (s.print_calls) fputs(line.c_str(), s.print_calls), fflush(s.print_calls);
    }
    run_ahead();
    auto functions = std::exchange(s.after_call, {});
    held.unlock();
    for (auto& function : functions) function();
    return status;
}

void count(const std::string& name, uint64_t amount) { state().counts[name] += amount; }

void describe(const char* format, ...) {
    if (!state().tracing && !state().print_calls) return;
    char text[256];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    (state().details += ' ') += text;
}

void report(const char* kind, const std::string& text) {
    State& s = state();
    std::string line = kind + (": " + text) + "\n";
    if (s.reports.find(line) != std::string::npos) return;
    s.reports += line;
    if (!s.quiet) fprintf(stderr, "[mock CUDA] %s", line.c_str());
}

ThisThread& this_thread() {
    static thread_local ThisThread mine;
    return mine;
}

int device_count() { return state().devices; }
bool context_exists(int device) { return state().contexts.count(device); }

int use_context() {
    require(device_count() > 0, cudaErrorNoDevice);
    require(!state().fault, state().fault);
    this_thread().has_context = true;
    state().contexts.insert(this_thread().device);
    return this_thread().device;
}

// ---- Streams ----------------------------------------------------------------------------------------

Event* create_event() { return *state().events.insert(new Event{use_context()}).first; }

void destroy_event(Event* event) {
    state().events.erase(event);
    delete event;
}

Event& event_of(cudaEvent_t handle) {
    require(state().events.count(reinterpret_cast<Event*>(handle)), cudaErrorInvalidResourceHandle);
    return *reinterpret_cast<Event*>(handle);
}

Stream* create_stream(bool blocking) {
    State& s = state();
    auto* stream = new Stream{int(s.in_order.size()), use_context(), blocking};
    s.streams.insert(stream);
    s.in_order.push_back(stream);
    return stream;
}

// Its queued work still runs, and clocks still name it, so the object stays.
void destroy_stream(Stream* stream) { state().streams.erase(stream); }

Stream* stream_of(cudaStream_t handle) {
    static thread_local std::map<int, Stream*> per_thread;
    auto* stream = reinterpret_cast<Stream*>(handle);
    int device = use_context();
    if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
        Stream*& kept = (handle == cudaStreamPerThread ? per_thread : state().legacy)[device];
        stream = kept = kept ? kept : create_stream(true);
    }
    if (!state().streams.count(stream)) {
        report("fault", state().call + " was given a destroyed or unknown stream");
        throw Error{cudaErrorInvalidResourceHandle};
    }
    describe("stream=%d%s", stream->id, stream->capture ? "(capturing)" : "");
    return stream;
}

void enqueue(Stream* stream, const std::string& name, Work work) {
    if (stream->capture) {
        require(!stream->capture->spoilt, cudaErrorStreamCaptureInvalidated);
        stream->capture->operations.push_back({name, std::move(work)});
        return;
    }
    order_with_legacy_stream(stream);
    merge(stream->clock, state().host);
    stream->clock[stream] = stream->done + stream->queue.size() + 1;
    stream->queue.push_back({name, std::move(work), stream->clock});
}

void launch(cudaStream_t handle, const std::string& name, Work work) {
    Stream* stream = stream_of(handle);
    require(stream->device == this_thread().device, cudaErrorInvalidResourceHandle);
    enqueue(stream, name, std::move(work));
}

void after_call(Work function) { state().after_call.push_back(std::move(function)); }

void record(Event& event, Stream* stream) {
    require(event.device == stream->device, cudaErrorInvalidResourceHandle);
    require(!stream->capture || !stream->capture->spoilt, cudaErrorStreamCaptureInvalidated);
    if (!stream->capture) order_with_legacy_stream(stream);
    event = {event.device, stream->capture ? Clock{} : stream->clock, 0, stream->capture};
}

void wait_on_stream(Stream* stream, const Event& event) {
    if (event.capture) {
        require(!event.capture->ended, cudaErrorInvalidValue);
        if (stream->capture && stream->capture != event.capture)
            spoil(*stream->capture, cudaErrorStreamCaptureMerge);
        stream->capture = event.capture;
    } else if (stream->capture) {
        spoil(*stream->capture, cudaErrorStreamCaptureIsolation);
    } else {
        merge(stream->clock, event.clock);
    }
}

bool is_reached(const Clock& clock) {
    for (auto [stream, position] : clock)
        if (stream->done < position) return false;
    return true;
}

void wait_on_host(const Clock& clock) {
    if (!is_reached(clock)) count("waits that found work");
    for (auto [stream, position] : clock) run_until(stream, position);
    merge(state().host, clock);
    require(!state().fault, state().fault);
}

void synchronize(Stream* stream) {
    if (stream->capture) spoil(*stream->capture, cudaErrorStreamCaptureUnsupported);
    order_with_legacy_stream(stream);
    wait_on_host(stream->clock);
}

void synchronize_device(int device) {
    Clock all;
    for (Stream* stream : state().in_order) {
        if (stream->device != device) continue;
        if (stream->capture) spoil(*stream->capture, cudaErrorStreamCaptureUnsupported);
        merge(all, stream->clock);
    }
    wait_on_host(all);
}

void begin_capture(Stream* stream, cudaStreamCaptureMode mode) {
    auto legacy = state().legacy.find(stream->device);
    require(legacy == state().legacy.end() || legacy->second != stream, cudaErrorStreamCaptureUnsupported);
    require(!stream->capture, cudaErrorIllegalState);
    stream->capture = std::make_shared<Capture>(Capture{std::this_thread::get_id(), mode, stream});
    state().captures.insert(stream->capture);
    after_call([] { std::this_thread::sleep_for(state().capture_pause); });
}

std::vector<Operation> end_capture(Stream* stream) {
    auto capture = stream->capture;
    require(bool(capture), cudaErrorIllegalState);
    require(capture->origin == stream, cudaErrorStreamCaptureUnmatched);
    require(capture->mode == cudaStreamCaptureModeRelaxed || capture->thread == std::this_thread::get_id(),
            cudaErrorStreamCaptureWrongThread);
    for (Stream* joined : state().in_order)
        if (joined->capture == capture) joined->capture.reset();
    state().captures.erase(capture);
    capture->ended = true;
    require(!capture->spoilt, cudaErrorStreamCaptureInvalidated);
    return std::move(capture->operations);
}

void forbid_during_capture() {
    for (auto& capture : state().captures) {
        bool mine = capture->thread == std::this_thread::get_id();
        if (mine ? capture->mode != cudaStreamCaptureModeRelaxed
                 : capture->mode == cudaStreamCaptureModeGlobal)
            spoil(*capture, cudaErrorStreamCaptureUnsupported);
    }
}

void spoil(Capture& capture, cudaError_t code) {
    bool mine = capture.thread == std::this_thread::get_id();
    report("capture",
           state().call + (mine ? " on the capturing thread" : " on another thread") + " spoilt a capture");
    capture.spoilt = true;
    throw Error{code};
}

// ---- Memory -----------------------------------------------------------------------------------------

size_t capacity() { return state().capacity; }
size_t used_bytes(int device) { return state().used[device]; }

void* allocate(size_t size, bool pinned) {
    State& s = state();
    int device = use_context();
    describe("bytes=%zu", size);
    forbid_during_capture();
    if (!size) return nullptr;
    size_t& used = s.used[pinned ? -1 : device];
    require(size <= s.capacity - std::min(used, s.capacity), cudaErrorMemoryAllocation);
    size_t span = (size + 2 * kGuard - 1) / kGuard * kGuard;
    auto* bytes = static_cast<char*>(aligned_alloc(kGuard, span - kGuard));
    require(bytes, cudaErrorMemoryAllocation);
    memset(bytes, kPoison, size);
    uintptr_t address = pinned ? uintptr_t(bytes) : std::exchange(s.next_address, s.next_address + span);
    s.allocations[address] = {address, size, device, pinned, bytes};
    used += size;
    return reinterpret_cast<void*>(address);
}

void release(void* address, bool pinned) {
    State& s = state();
    use_context();
    if (!address) return;
    forbid_during_capture();
    Allocation* found = allocation_at(address);
    require(found && found->address == uintptr_t(address) && found->pinned == pinned, cudaErrorInvalidValue);
    describe("bytes=%zu", found->size);
    synchronize_device(found->device);
    s.used[pinned ? -1 : found->device] -= found->size;
    if (pinned) memset(found->bytes, kPoison, found->size);
    free(found->bytes);
    s.allocations.erase(uintptr_t(address));
}

Allocation* allocation_at(const void* address) {
    auto next = state().allocations.upper_bound(uintptr_t(address));
    if (next == state().allocations.begin()) return nullptr;
    Allocation& found = std::prev(next)->second;
    return uintptr_t(address) - found.address < found.size ? &found : nullptr;
}

bool is_pageable(const void* address) {
    return uintptr_t(address) - state().first_address >= kAddressSpace && !allocation_at(address);
}

char* touch(const void* address, size_t size, bool write) {
    State& s = state();
    if (!size) return nullptr;
    Allocation* found = allocation_at(address);
    auto begin = uintptr_t(address);
    if (!found || size > found->address + found->size - begin) {
        const char* what = found                  ? "past an allocation"
                           : is_pageable(address) ? "pageable memory"
                                                  : "freed memory";
        report("fault", s.running->name + (write ? " writes " : " reads ") + what);
        throw Error{cudaErrorIllegalAddress};
    }
    check_for_race(*found,
                   {begin, begin + size, write, s.running_on, s.running_on->done + 1, s.running->name});
    return found->bytes + (begin - found->address);
}

}  // namespace mock

// ---- For tests: see control.py ----------------------------------------------------------------------

using mock::state;

API const char* mock_take_counts() {
    std::lock_guard held(state().lock);
    std::string text;
    for (auto& [name, count] : std::exchange(state().counts, {}))
        text += name + "\t" + std::to_string(count) + "\n";
    return mock::hand_over(text);
}

API const char* mock_take_trace(int go_on) {
    std::lock_guard held(state().lock);
    state().tracing = go_on;
    return mock::hand_over(std::exchange(state().trace, {}));
}

API const char* mock_take_reports() {
    std::lock_guard held(state().lock);
    state().fault = cudaSuccess;
    return mock::hand_over(std::exchange(state().reports, {}));
}

API size_t mock_pending() {
    std::lock_guard held(state().lock);
    size_t pending = 0;
    for (auto* stream : state().in_order) pending += stream->queue.size();
    return pending;
}

API size_t mock_used_bytes(int device) {
    std::lock_guard held(state().lock);
    return mock::used_bytes(device);
}

API int mock_has_context(int device) { return mock::context_exists(device); }

API void mock_set_capacity(size_t bytes) { state().capacity = bytes; }

API void mock_set_capture_pause(int ms) { state().capture_pause = std::chrono::milliseconds(ms); }

API void mock_set_schedule(const char* schedule, unsigned seed) {
    std::lock_guard held(state().lock);
    state().schedule = schedule;
    state().random.seed(seed);
}

API void mock_set_failure(const char* name, int status) {
    std::lock_guard held(state().lock);
    if (status)
        state().failures[name] = cudaError_t(status);
    else
        state().failures.erase(name);
}

// Where the host finds the bytes of a live range, or null.
API char* mock_backing(const void* address, size_t size) {
    std::lock_guard held(state().lock);
    auto* found = mock::allocation_at(address);
    if (!found || size > found->address + found->size - uintptr_t(address)) return nullptr;
    return found->bytes + (uintptr_t(address) - found->address);
}

// Runs one stream's work, or with null all work, without ordering anything after it as a wait would.
API void mock_advance(mock::Stream* only) {
    mock::call(__func__, [&] {
        if (only) only = mock::stream_of(reinterpret_cast<cudaStream_t>(only));
        for (auto* stream : state().in_order)
            if (!only || stream == only) mock::run_until(stream, stream->done + stream->queue.size());
    });
}

API int mock_unimplemented(const char* name, int status) {
    mock::call(name, [&] { mock::report("unimplemented", name); });
    return status;
}
