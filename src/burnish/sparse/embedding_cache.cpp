#include "burnish/sparse/embedding_cache.h"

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

EmbeddingCache::EmbeddingCache(const TableOptions& options, std::vector<SlotGroup> groups, at::Device device,
                               int64_t ranks_on_machine)
    : options_(options),
      groups_(std::move(groups)),
      device_(device),
      host_bytes_(host_budget(options, ranks_on_machine)),
      pass_bytes_(pass_budget(options, device, ranks_on_machine)),
      store_(std::make_unique<Store>(options.layouts(), host_bytes_, options.disk_path)),
      spare_memory_(groups_.size()) {}

void EmbeddingCache::enqueue(const LookupRequests& requests) {
  for (const auto& request : requests) require_fits_device(*request);
  queue_.insert(queue_.end(), requests.begin(), requests.end());
  start_prefetch();
}

void EmbeddingCache::clear_queue() {
  queue_.clear();
}

const WorkingSet& EmbeddingCache::acquire(const std::shared_ptr<LookupRequest>& request) {
  const auto found = std::find(queue_.begin(), queue_.end(), request);
  const bool is_queued = found != queue_.end();
  if (is_queued) queue_.erase(queue_.begin(), found);
  if (current_.index_of(*request) < 0) {
    require_fits_device(*request);
    wait();
    if (next_.index_of(*request) < 0) {
      next_ = {};
      next_ = fetch_working_set(is_queued ? next_requests() : LookupRequests{request});
    }
    advance();
  }
  if (is_queued) queue_.pop_front();
  start_prefetch();
  return current_;
}

const WorkingSet& EmbeddingCache::acquire_for_update(const std::shared_ptr<LookupRequest>& request) {
  acquire(request);
  is_dirty_ = true;
  return current_;
}

WorkingSet EmbeddingCache::peek(const std::shared_ptr<LookupRequest>& request) {
  require_fits_device(*request);
  Store& store = flush_and_trim();
  WorkingSet working_set = plan_working_set({request}, {}, groups_, pass_bytes_);
  fetch_rows(working_set, groups_, store, /*args=*/nullptr);
  move_to_device(working_set, {}, device_);
  return working_set;
}

Store& EmbeddingCache::flush() {
  wait();
  for (size_t group = 0; group < current_.parts.size() && is_dirty_; ++group) {
    const WorkingSet::Part& part = current_.parts[group];
    const Tensor on_host = part.rows.cpu();
    write_back_rows(part, on_host, /*skipped=*/{}, groups_[group], *store_);
    // `write_back_rows` set the rows' flags, so copy them back to the device.
    if (!device_.is_cpu()) part.rows.copy_(on_host);
  }
  is_dirty_ = false;
  return *store_;
}

Store& EmbeddingCache::flush_and_trim() {
  flush().trim();
  stats_.store = store_->stats();
  return *store_;
}

Store& EmbeddingCache::flush_and_invalidate() {
  flush_and_trim();
  current_ = next_ = {};
  is_prefetching_ = false;
  stats_.on_device = 0;
  return *store_;
}

Store& EmbeddingCache::clear() {
  if (flush_and_invalidate().stats().rows > 0) {
    store_ = std::make_unique<Store>(options_.layouts(), host_bytes_, options_.disk_path);
  }
  return *store_;
}

void EmbeddingCache::require_fits_device(const LookupRequest& request) const {
  int64_t bytes = 0;
  for (size_t group = 0; group < groups_.size(); ++group) {
    bytes += request.parts[group].local_keys.numel() * groups_[group].layout.bytes();
  }
  require(bytes <= pass_bytes_,
          "One batch's rows take {} bytes, and device_memory is {}. Raise it, or use a smaller batch.", bytes,
          pass_bytes_);
}

LookupRequests EmbeddingCache::next_requests() const {
  LookupRequests requests;
  for (const auto& request : queue_) {
    if (std::ssize(requests) == options_.pass_steps) break;
    if (!requests.empty() || current_.index_of(*request) < 0) requests.push_back(request);
  }
  return requests;
}

WorkingSet EmbeddingCache::fetch_working_set(LookupRequests requests) {
  WorkingSet working_set = plan_working_set(std::move(requests), current_, groups_, pass_bytes_);
  for (size_t group = 0; group < groups_.size() && device_.is_cpu(); ++group) {
    std::shared_ptr<MappedBuffer>& spare = spare_memory_[group];
    working_set.parts[group].memory = spare ? std::move(spare) : std::make_shared<MappedBuffer>();
  }
  const OptimizerArgs args = options_.optimizer_args();
  fetch_rows(working_set, groups_, *store_, &args);
  return working_set;
}

void EmbeddingCache::advance() {
  // Do the work that can run out of memory first, while the current working set is still intact.
  WorkingSet next = std::exchange(next_, {});
  is_prefetching_ = false;
  move_to_device(next, current_, device_);
  auto previous = std::make_shared<WorkingSet>(current_);
  for (size_t group = 0; group < previous->parts.size(); ++group) {
    WorkingSet::Part& part = previous->parts[group];
    part = {.starts = part.starts,
            .rows = part.rows.cpu(),
            .hints = part.hints,
            .memory = part.memory,
            .reused_from = next.parts[group].reused_from};
  }
  current_ = std::move(next);
  stats_ = {current_.rows(), stats_.needed + current_.rows(), stats_.reused + current_.reused_rows(),
            store_->stats()};
  int64_t pass_bytes = 0;
  for (const WorkingSet::Part& part : current_.parts) pass_bytes += static_cast<int64_t>(part.rows.nbytes());
  run_in_background([this, previous, pass_bytes] {
    const int64_t bytes_before = store_->stats().bytes_in_ram;
    for (size_t group = 0; group < previous->parts.size(); ++group) {
      const WorkingSet::Part& part = previous->parts[group];
      write_back_rows(part, part.rows, part.reused_from, groups_[group], *store_);
      spare_memory_[group] = part.memory;
    }
    *previous = {};
    // Leave room for what RAM must hold until the next trim: the working set being fetched, as much again for
    // the keys and plans in flight, and about as many new rows as this pass added.
    store_->trim(2 * pass_bytes + store_->stats().bytes_in_ram - bytes_before);
  });
}

/// If training uses every core and there is no disk to wait for, a background thread would only slow it down.
bool EmbeddingCache::uses_thread() const {
  static const int64_t cores = std::thread::hardware_concurrency();
  return options_.prefetch && (!device_.is_cpu() || options_.disk_path || at::get_num_threads() < cores);
}

void EmbeddingCache::start_prefetch() {
  if (!uses_thread() || is_prefetching_) return;
  LookupRequests requests = next_requests();
  // Before the first pass there is no training for the prefetch to overlap with.
  if (requests.empty() || current_.parts.empty()) return;
  is_prefetching_ = true;
  run_in_background([this, requests = std::move(requests)] { next_ = fetch_working_set(requests); });
}

void EmbeddingCache::run_in_background(std::function<void()> job) {
  if (!uses_thread()) {
    wait();
    return job();
  }
  background_job_ = thread_.start([earlier = std::move(background_job_), job = std::move(job)]() mutable {
    if (earlier.valid()) earlier.get();
    std::exchange(job, {})();
  });
}

void EmbeddingCache::wait() {
  if (background_job_.valid()) background_job_.get();
}

}  // namespace burnish::sparse
