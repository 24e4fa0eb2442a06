#pragma once

#include <deque>
#include <map>

#include "burnish/core/profiler.h"
#include "burnish/parallel/group.h"
#include "burnish/program/program.h"

namespace burnish {

/// Sends and receives micro-batches' tensors between pipeline stages, overlapping with compute.
class P2pCommunicator {
 public:
  P2pCommunicator(const Group& pipeline, c10::Device device, Profiler* profiler)
      : pipeline_(pipeline), device_(device), profiler_(profiler) {}

  void send(const Action& action, const Tensor& payload);
  void receive(const Action& action, const Tensor& buffer);
  void offload(int64_t micro_batch);

  /// Waits for the micro-batch's pending receive and returns its tensor on the device. Absent if there is
  /// none.
  Tensor take(int64_t micro_batch);

  /// Waits for all sends.
  void finish();

 private:
  struct Message {
    Action action;
    Tensor payload;
    Transfer transfer;
    double start = 0;
  };

  void wait_for(Message& message) const;
  double now() const { return profiler_ ? profiler_->seconds() : 0; }

  const Group& pipeline_;
  c10::Device device_;
  Profiler* profiler_;
  std::deque<Message> sends_;
  std::map<int64_t, Message> receives_;
};

}  // namespace burnish
