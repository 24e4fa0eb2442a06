#pragma once

// The stand-in's settings, counts and errors.
//
// These files include only CUDA's types, and define its functions with the same binary interface.

#include <driver_types.h>

#include <cstdint>
#include <mutex>
#include <string>

namespace stand_in {

/// runtime.py has the same layout, and sets these before CUDA's first use.
struct Settings {
  int64_t memory_bytes = 0;
  int64_t capability = 0;  ///< 90 is sm_90.
  int64_t devices = 0;
  int64_t has_values = 0;
  int64_t ignores_default_stream_waits = 0;
  int64_t ignores_other_stream_waits = 0;
};

Settings& settings();

/// Whether this thread's launches compute. They do not while Python queues an ATen operator's CPU version.
bool computes();

/// Guards all of the stand-in's state. It is never held while a stream's work runs.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_state();

/// State that is never destroyed, since torch calls CUDA before and after the lives of static objects.
template <typename T>
T& process_wide() {
  static T* const state = new T();
  return *state;
}

// Each `name` lives as long as the process does.
void count(const char* name, int64_t amount = 1);
void count_most(const char* name, int64_t amount);
void count_kernel(const char* name, int64_t launches, bool in_graph);
void count_blocks(const char* name, int64_t blocks);

/// The name itself, if it is not a mangled one.
std::string demangled(const char* name);

/// Makes this the thread's last error, and returns it.
cudaError_t set_error(cudaError_t error);

/// The same for a call that a real runtime would reject. The reason is printed.
cudaError_t reject(cudaError_t error, const std::string& reason);

/// A new value for an opaque handle.
void* new_handle();

}  // namespace stand_in
