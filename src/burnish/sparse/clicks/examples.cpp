#include "burnish/sparse/clicks/examples.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "burnish/core/error.h"
#include "burnish/core/random.h"

namespace burnish::sparse {
namespace {

template <typename Number>
bool is_exactly(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end();
}

}  // namespace

void Examples::end_bag() {
  if (keys.size() > UINT32_MAX) fail("A block of examples may have {} keys, and this has more.", UINT32_MAX);
  offsets.push_back(static_cast<uint32_t>(keys.size()));
}

Examples examples_from_columns(std::span<const float> labels, std::span<const float> numbers,
                               const std::vector<KeyColumn>& columns) {
  const size_t count = labels.size();
  require(count > 0 && numbers.size() % count == 0, "A block has {} labels and {} numbers.", count,
          numbers.size());
  size_t keys = 0;
  for (const KeyColumn& column : columns) {
    const auto& offsets = column.offsets;
    require(offsets.empty() ? column.keys.size() == count
                            : offsets.size() == count + 1 && offsets.front() == 0 &&
                                  offsets.back() == std::ssize(column.keys) &&
                                  std::is_sorted(offsets.begin(), offsets.end()),
            "A column's keys do not fit its block of {} examples.", count);
    keys += column.keys.size();
  }
  Examples examples{.slots = std::ssize(columns),
                    .numerics = static_cast<int64_t>(numbers.size() / count),
                    .labels = {labels.begin(), labels.end()},
                    .numbers = {numbers.begin(), numbers.end()}};
  examples.keys.reserve(keys);
  examples.offsets.reserve(count * columns.size() + 1);
  for (int64_t row = 0; row < examples.size(); ++row) {
    for (const KeyColumn& column : columns) {
      const bool is_list = !column.offsets.empty();
      const int64_t end = is_list ? column.offsets[row + 1] : row + 1;
      for (int64_t at = is_list ? column.offsets[row] : row; at < end; ++at)
        examples.keys.push_back(column.keys[at]);
      examples.end_bag();
    }
  }
  return examples;
}

uint64_t category_key(std::string_view text) {
  // pandas writes a column of ids as floats when one is missing.
  const std::string_view whole = text.ends_with(".0") ? text.substr(0, text.size() - 2) : text;
  if (uint64_t key = 0; (whole == "0" || !whole.starts_with('0')) && is_exactly(whole, key)) return key;
  if (int64_t key = 0; whole.starts_with('-') && !whole.starts_with("-0") && is_exactly(whole, key))
    return key;
  uint64_t hash = derive_key(0, text.size());
  for (size_t at = 0; at < text.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, text.data() + at, std::min(sizeof(word), text.size() - at));
    hash = derive_key(hash, word);
  }
  return hash;
}

}  // namespace burnish::sparse
