#include "burnish/sparse/store/mapped_buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "burnish/core/numbers.h"

namespace burnish::sparse {
namespace {

/// A multiple of the page size on every system.
constexpr size_t granule = size_t{64} << 10;
constexpr size_t huge_page = size_t{2} << 20;

char* map_pages(size_t bytes) {
  void* start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  // Rows are accessed at random, so small pages would cost a TLB miss for each. The last huge page is partly
  // unused, so only large buffers ask for them.
  if (bytes >= 4 * huge_page) madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return static_cast<char*>(start);
}

}  // namespace

MappedBuffer::~MappedBuffer() {
  if (start_ != nullptr) munmap(start_, capacity_);
}

void MappedBuffer::move_to(size_t capacity) {
  capacity = round_up(capacity, capacity >= 4 * huge_page ? huge_page : granule);
  char* start = map_pages(capacity);
  for (size_t at = 0; at < capacity_; at += huge_page) {
    if (at < size_) std::memcpy(start + at, start_ + at, std::min(huge_page, size_ - at));
    munmap(start_ + at, std::min(huge_page, capacity_ - at));
  }
  start_ = start;
  capacity_ = capacity;
}

void MappedBuffer::release_past(size_t size) {
  const size_t first = round_up(size, granule);
  if (first >= capacity_) return;
#ifdef MADV_NOHUGEPAGE
  // Otherwise the kernel would refill the last huge page, and allocate a whole new one for the first row
  // after it.
  const size_t last_whole = size / huge_page * huge_page;
  madvise(start_ + last_whole, capacity_ - last_whole, MADV_NOHUGEPAGE);
#endif
  madvise(start_ + first, capacity_ - first, MADV_DONTNEED);
}

}  // namespace burnish::sparse
