#pragma once

#include <cstddef>

namespace burnish::sparse {

/// A run of bytes that comes straight from the system and goes back as it shrinks. Growing never holds two
/// copies, so a budget can count on `size`.
class Pages {
 public:
  Pages() = default;
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  void* data() const { return start_; }
  size_t size() const { return size_; }

  /// Keeps the contents, perhaps at another address. New bytes may hold anything.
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
