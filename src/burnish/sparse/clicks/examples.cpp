#include "burnish/sparse/clicks/examples.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/core/random.h"

namespace burnish::sparse {
namespace {

template <typename Number>
bool is_exactly(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end();
}

template <typename T>
void append_values(std::string& bytes, const T* values, size_t count) {
  bytes.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

/// Moves `count` values from the start of `bytes` to the end of `values`.
template <typename T>
void take_values(std::string_view& bytes, size_t count, std::vector<T>& values) {
  require(count <= bytes.size() / sizeof(T), "A block of examples is truncated.");
  values.resize(values.size() + count);
  std::copy_n(bytes.data(), count * sizeof(T),
              reinterpret_cast<char*>(values.data() + values.size() - count));
  bytes.remove_prefix(count * sizeof(T));
}

/// Multiplies two polynomials modulo that of CRC-32. The highest bit is the constant term.
uint32_t multiply_modulo(uint32_t left, uint32_t right) {
  uint32_t product = 0;
  for (; left != 0; left <<= 1, right = (right >> 1) ^ ((right & 1) * 0xedb88320))
    product ^= (left >> 31) * right;
  return product;
}

}  // namespace

void Examples::end_bag() {
  if (keys.size() > UINT32_MAX)
    fail("A block of examples may have at most {} keys, but this one has more.", UINT32_MAX);
  offsets.push_back(static_cast<uint32_t>(keys.size()));
}

Examples examples_from_columns(std::span<const float> labels, std::span<const float> dense_features,
                               const std::vector<KeyColumn>& columns) {
  const size_t count = labels.size();
  require(count > 0 && dense_features.size() % count == 0, "A block has {} labels and {} numbers.", count,
          dense_features.size());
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
                    .numerics = static_cast<int64_t>(dense_features.size() / count),
                    .labels = {labels.begin(), labels.end()},
                    .dense_features = {dense_features.begin(), dense_features.end()}};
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

SerializedExamples serialize(const Examples& examples, int64_t first, int64_t stride) {
  SerializedExamples serialized{.offsets = {0}};
  std::string& bytes = serialized.bytes;
  const size_t all_bytes = sizeof(float) * (examples.labels.size() + examples.dense_features.size()) +
                           sizeof(uint32_t) * examples.offsets.size() +
                           sizeof(uint64_t) * examples.keys.size();
  bytes.reserve(all_bytes / stride + all_bytes / stride / 8);
  std::vector<uint32_t> sizes(examples.slots);
  for (int64_t row = first; row < examples.size(); row += stride) {
    const uint32_t* const bounds = &examples.offsets[row * examples.slots];
    for (int64_t slot = 0; slot < examples.slots; ++slot) sizes[slot] = bounds[slot + 1] - bounds[slot];
    append_values(bytes, &examples.labels[row], 1);
    append_values(bytes, examples.dense_features.data() + row * examples.numerics, examples.numerics);
    append_values(bytes, sizes.data(), sizes.size());
    append_values(bytes, examples.keys.data() + bounds[0], bounds[examples.slots] - bounds[0]);
    serialized.offsets.push_back(std::ssize(bytes));
  }
  return serialized;
}

Examples deserialize(std::string_view bytes, int64_t slots, int64_t numerics) {
  Examples examples{.slots = slots, .numerics = numerics};
  require(bytes.size() / sizeof(uint64_t) <= UINT32_MAX, "A block of examples has too many keys.");
  examples.keys.reserve(bytes.size() / (sizeof(uint64_t) + sizeof(uint32_t)));
  examples.offsets.reserve(examples.keys.capacity() + 1);
  while (!bytes.empty()) {
    take_values(bytes, 1, examples.labels);
    take_values(bytes, numerics, examples.dense_features);
    take_values(bytes, slots, examples.offsets);
    const auto start = examples.offsets.end() - slots - 1;
    std::partial_sum(start, examples.offsets.end(), start);
    take_values(bytes, examples.offsets.back() - *start, examples.keys);
  }
  return examples;
}

uint32_t crc32_combine(uint32_t first, uint32_t second, uint64_t second_size) {
  // Each appended byte multiplies the first CRC by x^8.
  for (uint32_t power = 1U << (31 - 8); second_size > 0;
       second_size /= 2, power = multiply_modulo(power, power)) {
    if (second_size % 2 == 1) first = multiply_modulo(first, power);
  }
  return first ^ second;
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
