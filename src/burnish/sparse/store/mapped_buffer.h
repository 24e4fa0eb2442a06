#pragma once

#include <cstddef>

namespace burnish::sparse {

/// A resizable buffer of anonymous mapped memory, which returns pages to the system as it shrinks. Growing
/// never holds two full copies, so `size` is a reliable measure for a memory budget.
class MappedBuffer {
 public:
  MappedBuffer() = default;
  MappedBuffer(const MappedBuffer&) = delete;
  MappedBuffer& operator=(const MappedBuffer&) = delete;
  ~MappedBuffer();

  void* data() const { return start_; }
  size_t size() const { return size_; }

  /// Keeps the contents, which may move to another address. New bytes are uninitialised.
  void resize(size_t size) {
    if (size > capacity_) move_to(2 * size);
    if (size < size_) release_past(size);
    size_ = size;
  }

 private:
  void move_to(size_t capacity);
  void release_past(size_t size);

  char* start_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace burnish::sparse
