#include "burnish/rollout/environment.h"

#include <chrono>

namespace burnish {

void ObservationQueue::push(Observation observation) {
  const std::lock_guard lock(mutex_);
  observations_.push_back(std::move(observation));
  changed_.notify_one();
}

void ObservationQueue::cancel() {
  const std::lock_guard lock(mutex_);
  is_cancelled_ = true;
  changed_.notify_one();
}

std::vector<Observation> ObservationQueue::take(int64_t count) {
  // A pipeline's other stages wait in a collective meanwhile, which must not time out.
  constexpr std::chrono::milliseconds longest_wait{500};
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, longest_wait, [&] { return is_cancelled_ || std::ssize(observations_) >= count; });
  require(!is_cancelled_, "The environment has cancelled the rollout.");
  std::ranges::sort(observations_, {}, &Observation::episode);
  return std::exchange(observations_, {});
}

}  // namespace burnish
