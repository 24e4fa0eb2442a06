#include "burnish/sparse/tiers.h"

#include <ATen/Parallel.h>

#include <thread>

#include "burnish/core/memory.h"

namespace burnish::sparse {
namespace {

int64_t host_budget(const TableOptions& options, int64_t ranks_on_machine) {
  if (options.host_memory) return *options.host_memory;
  return options.disk_path ? memory_capacity(at::kCPU) / 2 / ranks_on_machine : INT64_MAX;
}

int64_t pass_budget(const TableOptions& options, at::Device device, int64_t ranks_on_machine) {
  if (options.device_memory) return *options.device_memory;
  return memory_capacity(device) / 4 / (device.is_cpu() ? ranks_on_machine : 1);
}

}  // namespace

Tiers::Tiers(const TableOptions& options, std::vector<SlotGroup> groups, at::Device device,
             int64_t ranks_on_machine)
    : options_(options),
      groups_(std::move(groups)),
      device_(device),
      host_bytes_(host_budget(options, ranks_on_machine)),
      pass_bytes_(pass_budget(options, device, ranks_on_machine)),
      store_(std::make_unique<Store>(options.layouts(), host_bytes_, options.disk_path)),
      spare_memory_(groups_.size()) {}

void Tiers::announce(const Requests& requests) {
  for (const auto& request : requests) require_room(*request);
  announced_.insert(announced_.end(), requests.begin(), requests.end());
  look_ahead();
}

void Tiers::forget() {
  announced_.clear();
}

const Pass& Tiers::open(const std::shared_ptr<Request>& request) {
  const auto found = std::find(announced_.begin(), announced_.end(), request);
  const bool is_announced = found != announced_.end();
  if (is_announced) announced_.erase(announced_.begin(), found);
  if (present_.number_of(*request) < 0) {
    require_room(*request);
    wait();
    if (next_.number_of(*request) < 0) {
      next_ = {};
      next_ = stage(is_announced ? next_requests() : Requests{request});
    }
    turn();
  }
  if (is_announced) announced_.pop_front();
  look_ahead();
  return present_;
}

const Pass& Tiers::open_to_change(const std::shared_ptr<Request>& request) {
  open(request);
  has_changes_ = true;
  return present_;
}

Pass Tiers::peek(const std::shared_ptr<Request>& request) {
  require_room(*request);
  Store& store = settle();
  Pass pass = plan_pass({request}, {}, groups_, pass_bytes_);
  fetch_rows(pass, groups_, store, /*rule=*/nullptr);
  move_to_device(pass, {}, device_);
  return pass;
}

Store& Tiers::flush() {
  wait();
  for (size_t group = 0; group < present_.parts.size() && has_changes_; ++group) {
    const Pass::Part& part = present_.parts[group];
    const Tensor on_host = part.rows.cpu();
    store_rows(part, on_host, /*skipped=*/{}, groups_[group], *store_);
    // The rows are now marked as stored.
    if (!device_.is_cpu()) part.rows.copy_(on_host);
  }
  has_changes_ = false;
  return *store_;
}

Store& Tiers::settle() {
  flush().trim();
  census_.store = store_->tally();
  return *store_;
}

Store& Tiers::vacate() {
  settle();
  present_ = next_ = {};
  is_staging_ = false;
  census_.on_device = 0;
  return *store_;
}

Store& Tiers::clear() {
  if (vacate().tally().rows > 0) {
    store_ = std::make_unique<Store>(options_.layouts(), host_bytes_, options_.disk_path);
  }
  return *store_;
}

void Tiers::require_room(const Request& request) const {
  int64_t bytes = 0;
  for (size_t group = 0; group < groups_.size(); ++group) {
    bytes += request.parts[group].wanted.numel() * groups_[group].layout.bytes();
  }
  require(bytes <= pass_bytes_,
          "One batch's rows take {} bytes, and device_memory is {}. Raise it, or use a smaller batch.", bytes,
          pass_bytes_);
}

Requests Tiers::next_requests() const {
  Requests requests;
  for (const auto& request : announced_) {
    if (std::ssize(requests) == options_.pass_steps) break;
    if (!requests.empty() || present_.number_of(*request) < 0) requests.push_back(request);
  }
  return requests;
}

Pass Tiers::stage(Requests requests) {
  Pass pass = plan_pass(std::move(requests), present_, groups_, pass_bytes_);
  for (size_t group = 0; group < groups_.size() && device_.is_cpu(); ++group) {
    std::shared_ptr<Pages>& spare = spare_memory_[group];
    pass.parts[group].memory = spare ? std::move(spare) : std::make_shared<Pages>();
  }
  const Rule rule = options_.rule();
  fetch_rows(pass, groups_, *store_, &rule);
  return pass;
}

void Tiers::turn() {
  // What may run out of memory comes first, while the present pass is still whole.
  Pass next = std::exchange(next_, {});
  is_staging_ = false;
  move_to_device(next, present_, device_);
  auto leaving = std::make_shared<Pass>(present_);
  for (size_t group = 0; group < leaving->parts.size(); ++group) {
    Pass::Part& part = leaving->parts[group];
    part = {.starts = part.starts,
            .rows = part.rows.cpu(),
            .hints = part.hints,
            .memory = part.memory,
            .carried_from = next.parts[group].carried_from};
  }
  present_ = std::move(next);
  census_ = {present_.rows(), census_.needed + present_.rows(), census_.carried + present_.carried_rows(),
             store_->tally()};
  int64_t pass_bytes = 0;
  for (const Pass::Part& part : present_.parts) pass_bytes += static_cast<int64_t>(part.rows.nbytes());
  run_behind([this, leaving, pass_bytes] {
    const int64_t before = store_->tally().bytes_in_ram;
    for (size_t group = 0; group < leaving->parts.size(); ++group) {
      const Pass::Part& part = leaving->parts[group];
      store_rows(part, part.rows, part.carried_from, groups_[group], *store_);
      spare_memory_[group] = part.memory;
    }
    *leaving = {};
    // Until the next trim, RAM must also hold the pass that is fetched, as much again for the keys and plans
    // of those in flight, and about as many new rows as it has just taken.
    store_->trim(2 * pass_bytes + store_->tally().bytes_in_ram - before);
  });
}

/// Where training takes every core and nothing waits for a disk, another thread would only hold it up.
bool Tiers::uses_thread() const {
  static const int64_t cores = std::thread::hardware_concurrency();
  return options_.prefetch && (!device_.is_cpu() || options_.disk_path || at::get_num_threads() < cores);
}

void Tiers::look_ahead() {
  if (!uses_thread() || is_staging_) return;
  Requests requests = next_requests();
  // With no pass on the device, there is nothing for the thread to hide behind.
  if (requests.empty() || present_.parts.empty()) return;
  is_staging_ = true;
  run_behind([this, requests = std::move(requests)] { next_ = stage(requests); });
}

void Tiers::run_behind(std::function<void()> job) {
  if (!uses_thread()) {
    wait();
    return job();
  }
  behind_ = worker_.start([earlier = std::move(behind_), job = std::move(job)]() mutable {
    if (earlier.valid()) earlier.get();
    std::exchange(job, {})();
  });
}

void Tiers::wait() {
  if (behind_.valid()) behind_.get();
}

}  // namespace burnish::sparse
