#pragma once

#include <deque>
#include <map>

#include "burnish/core/meter.h"
#include "burnish/parallel/group.h"
#include "burnish/program/program.h"

namespace burnish {

/// Carries micro-batches' cargo between the ranks of a pipeline, beside their compute.
class Courier {
 public:
  Courier(const Group& pipeline, c10::Device device, Meter* meter)
      : pipeline_(pipeline), device_(device), meter_(meter) {}

  void send(const Action& action, const Tensor& cargo);
  void receive(const Action& action, const Tensor& buffer);
  void offload(int64_t micro_batch);

  /// Waits for the micro-batch's cargo, if it has any coming, and gives it on the device.
  Tensor take(int64_t micro_batch);

  /// Waits until all that was sent has left.
  void finish();

 private:
  struct Parcel {
    Action action;
    Tensor cargo;
    Transfer transfer;
    double start = 0;
  };

  void wait_for(Parcel& parcel) const;
  double now() const { return meter_ ? meter_->seconds() : 0; }

  const Group& pipeline_;
  c10::Device device_;
  Meter* meter_;
  std::deque<Parcel> leaving_;
  std::map<int64_t, Parcel> coming_;
};

}  // namespace burnish
