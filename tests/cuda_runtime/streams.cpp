// Streams, events and graphs.

#include "streams.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace stand_in {
namespace {

/// Either work, or a wait for another stream.
struct Entry {
  int64_t serial;  ///< Its place in the order in which the host queued all streams' entries.
  Work work;
  Position awaited;
};

struct Stream {
  std::deque<Entry> queue;
  int64_t finished = 0;
};

struct Graph {
  std::map<const char*, int64_t> kernels;
  std::vector<Work> work;
  size_t nodes = 0;
};

struct Capture {
  cudaStream_t stream;
  uint64_t id;
  std::unique_ptr<Graph> graph = std::make_unique<Graph>();
};

using Streams = std::map<cudaStream_t, Stream>;

thread_local std::optional<Capture> capture;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local int64_t thread_syncs = 0;

bool has_reached(Position position) {
  const auto lock = lock_state();
  return process_wide<Streams>()[position.stream].finished >= position.length;
}

void push(cudaStream_t stream, Work work, Position awaited = {}) {
  static int64_t serial = 0;
  const auto lock = lock_state();
  process_wide<Streams>()[stream].queue.push_back({++serial, std::move(work), awaited});
}

/// How far each stream has to run for all the positions to be reached.
std::map<cudaStream_t, int64_t> needed_lengths(std::vector<Position> positions) {
  std::map<cudaStream_t, int64_t> lengths;
  while (!positions.empty()) {
    const Position position = positions.back();
    positions.pop_back();
    const Stream& stream = process_wide<Streams>()[position.stream];
    int64_t& length = lengths.try_emplace(position.stream, stream.finished).first->second;
    for (; length < position.length; ++length)
      positions.push_back(stream.queue[length - stream.finished].awaited);
  }
  return lengths;
}

/// Runs only what the positions need. Of the entries that can run, it takes the one that was queued last, so
/// any two that no event orders run in the opposite of the host's order.
bool try_to_reach_all(const std::vector<Position>& positions) {
  static std::mutex one_thread_at_a_time;
  const std::lock_guard running(one_thread_at_a_time);
  auto lock = lock_state();
  std::map<cudaStream_t, int64_t> lengths = needed_lengths(positions);
  while (true) {
    Stream* next = nullptr;
    int64_t* its_length = nullptr;
    for (auto& [handle, length] : lengths) {
      Stream& stream = process_wide<Streams>()[handle];
      if (stream.finished >= length || !has_reached(stream.queue.front().awaited)) continue;
      if (next && next->queue.front().serial > stream.queue.front().serial) continue;
      next = &stream;
      its_length = &length;
    }
    if (!next) return std::all_of(positions.begin(), positions.end(), has_reached);
    const Work& work = next->queue.front().work;
    lock.unlock();
    const bool has_run = !work || work();
    lock.lock();
    if (has_run) {
      next->queue.pop_front();
      ++next->finished;
    } else {
      *its_length = 0;  // It needs another rank, so only the other streams go on.
    }
  }
}

cudaError_t block_host(const std::vector<Position>& positions) {
  if (capture) return reject(cudaErrorStreamCaptureUnsupported, "a host sync during graph capture");
  count("host_syncs");
  ++thread_syncs;
  wait_until([&] { return try_to_reach_all(positions); });
  return cudaSuccess;
}

}  // namespace

cudaError_t enqueue(cudaStream_t stream, const char* kernel, Work work) {
  if (capture) {
    if (stream != capture->stream)
      return reject(cudaErrorStreamCaptureImplicit, "work on another stream during graph capture");
    ++capture->graph->nodes;
    if (kernel) ++capture->graph->kernels[kernel];
    if (work) capture->graph->work.push_back(std::move(work));
    return cudaSuccess;
  }
  if (kernel) count_kernel(kernel, 1, /*in_graph=*/false);
  if (work) push(stream, std::move(work));
  return cudaSuccess;
}

Position end_of(cudaStream_t stream) {
  const auto lock = lock_state();
  const Stream& state = process_wide<Streams>()[stream];
  return {stream, state.finished + std::ssize(state.queue)};
}

bool try_to_reach(Position position) {
  return try_to_reach_all({position});
}

cudaError_t synchronize(Position position) {
  return block_host({position});
}

cudaError_t synchronize_device() {
  std::vector<Position> ends;
  auto lock = lock_state();
  for (const auto& stream : process_wide<Streams>()) ends.push_back(end_of(stream.first));
  lock.unlock();
  return block_host(ends);
}

bool forbids_unsafe_calls() {
  return capture && capture_mode != cudaStreamCaptureModeRelaxed;
}

bool is_capturing() {
  return capture.has_value();
}

void wait_until(const std::function<bool()>& is_done) {
  for (int attempt = 0; !is_done(); ++attempt) {
    if (attempt == 100'000) {
      reject(cudaErrorTimeout, "a wait of over 100 seconds for another rank");
      std::_Exit(EXIT_FAILURE);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  *stream = static_cast<cudaStream_t>(new_handle());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return synchronize(end_of(stream));
}

cudaError_t cudaDeviceSynchronize() {
  return synchronize_device();
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return has_reached(end_of(stream)) ? cudaSuccess : cudaErrorNotReady;
}

// An event is the position at which it was last recorded.

cudaError_t cudaEventCreateWithFlags(Position** event, unsigned /*flags*/) {
  *event = new Position();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(Position* event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(Position* event, cudaStream_t stream) {
  if (capture) return reject(cudaErrorNotSupported, "an event during graph capture, which it cannot model");
  const auto lock = lock_state();
  *event = end_of(stream);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(Position* event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(const Position* event) {
  const auto lock = lock_state();
  return has_reached(*event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(const Position* event) {
  return synchronize(*event);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, const Position* event, unsigned /*flags*/) {
  const bool is_ignored =
      stream ? settings().ignores_other_stream_waits : settings().ignores_default_stream_waits;
  if (capture) return reject(cudaErrorNotSupported, "a wait during graph capture, which it cannot model");
  if (!is_ignored && !has_reached(*event)) push(stream, nullptr, *event);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (!stream || capture)
    return reject(cudaErrorStreamCaptureUnsupported, "a nested capture, or one of the default stream");
  static uint64_t captures = 0;
  const auto lock = lock_state();
  capture = Capture{stream, ++captures};
  count("graph_captures");
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, Graph** graph) {
  if (!capture || capture->stream != stream) return reject(cudaErrorIllegalState, "the end of no capture");
  *graph = capture->graph.release();
  capture.reset();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status =
      capture && capture->stream == stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, uint64_t* id) {
  if (id && capture) *id = capture->id;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(const Graph* graph, void* /*nodes*/, size_t* size) {
  *size = graph->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(Graph** executable, const Graph* graph, uint64_t /*flags*/) {
  *executable = new Graph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(Graph** executable, const Graph* graph, uint64_t flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphDestroy(Graph* graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(Graph* executable) {
  return cudaGraphDestroy(executable);
}

cudaError_t cudaGraphLaunch(const Graph* executable, cudaStream_t stream) {
  count("graph_launches");
  for (const auto& [kernel, launches] : executable->kernels)
    count_kernel(kernel, launches, /*in_graph=*/true);
  for (const Work& work : executable->work) enqueue(stream, nullptr, work);
  return cudaSuccess;
}

/// Queues `function(argument, is_in_graph)`. In a graph it may be called many times.
cudaError_t stand_in_enqueue(cudaStream_t stream, void (*function)(int64_t, bool), int64_t argument) {
  return enqueue(stream, nullptr, [function, argument, is_in_graph = is_capturing()] {
    function(argument, is_in_graph);
    return true;
  });
}

/// How often this thread has waited for the device.
int64_t stand_in_thread_syncs() {
  return thread_syncs;
}

}  // extern "C"
}  // namespace stand_in
