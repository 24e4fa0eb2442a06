#include "state.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <map>
#include <memory>
#include <sstream>
#include <utility>

namespace stand_in {
namespace {

struct Counts {
  std::map<const char*, int64_t> totals;
  std::map<const char*, int64_t> kernels;
  std::map<const char*, int64_t> graph_kernels;
  std::map<const char*, int64_t> most_blocks;
};

thread_local bool is_muted = false;
thread_local cudaError_t last_error = cudaSuccess;

}  // namespace

Settings& settings() {
  return process_wide<Settings>();
}

bool computes() {
  return settings().has_values && !is_muted;
}

std::unique_lock<std::recursive_mutex> lock_state() {
  return std::unique_lock(process_wide<std::recursive_mutex>());
}

void count(const char* name, int64_t amount) {
  const auto lock = lock_state();
  process_wide<Counts>().totals[name] += amount;
}

void count_most(const char* name, int64_t amount) {
  const auto lock = lock_state();
  int64_t& most = process_wide<Counts>().totals[name];
  most = std::max(most, amount);
}

void count_kernel(const char* name, int64_t launches, bool in_graph) {
  const auto lock = lock_state();
  process_wide<Counts>().kernels[name] += launches;
  if (in_graph) process_wide<Counts>().graph_kernels[name] += launches;
}

void count_blocks(const char* name, int64_t blocks) {
  const auto lock = lock_state();
  int64_t& most = process_wide<Counts>().most_blocks[name];
  most = std::max(most, blocks);
}

std::string demangled(const char* name) {
  const std::unique_ptr<char, void (*)(void*)> text(abi::__cxa_demangle(name, nullptr, nullptr, nullptr),
                                                    std::free);
  return text ? text.get() : name;
}

cudaError_t set_error(cudaError_t error) {
  return last_error = error;
}

cudaError_t reject(cudaError_t error, const std::string& reason) {
  std::cerr << "The stand-in CUDA runtime rejects " << reason << ".\n";
  count("rejected_calls");
  return set_error(error);
}

void* new_handle() {
  const auto lock = lock_state();
  return &process_wide<std::deque<int64_t>>().emplace_back();
}

extern "C" {

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

Settings* stand_in_settings() {
  return &settings();
}

void stand_in_mute(bool mutes) {
  is_muted = mutes;
}

/// Lines of a table's name, a key and a number, with tabs between. The counts then start again from zero.
const char* stand_in_take_counts() {
  const auto lock = lock_state();
  const Counts counts = std::exchange(process_wide<Counts>(), {});
  std::ostringstream lines;
  for (const auto& [name, value] : counts.totals) lines << "totals\t" << name << '\t' << value << '\n';
  for (const auto& [table, kernels] : {std::pair("kernels", &counts.kernels),
                                       {"graph_kernels", &counts.graph_kernels},
                                       {"most_blocks", &counts.most_blocks}}) {
    for (const auto& [name, value] : *kernels)
      lines << table << '\t' << demangled(name) << '\t' << value << '\n';
  }
  thread_local std::string text;
  text = lines.str();
  return text.c_str();
}

}  // extern "C"
}  // namespace stand_in
