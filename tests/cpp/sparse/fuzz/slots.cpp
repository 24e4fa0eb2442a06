// The libFuzzer target for the parser of Paddle's slot formats and Criteo's TSV. The parser must return
// consistent examples, or throw an `Error` that names a line. Anything else is a bug.

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "burnish/core/error.h"
#include "burnish/sparse/clicks/text.h"

namespace burnish::sparse {
namespace {

bool is_valid(const Examples& examples) {
  const auto is_label = [](float label) { return label == 0 || label == 1; };
  const auto is_finite = [](float number) { return std::isfinite(number); };
  return std::ssize(examples.offsets) == examples.size() * examples.slots + 1 &&
         examples.offsets.back() == examples.keys.size() &&
         std::is_sorted(examples.offsets.begin(), examples.offsets.end()) &&
         std::ssize(examples.dense_features) == examples.size() * examples.numerics &&
         std::all_of(examples.labels.begin(), examples.labels.end(), is_label) &&
         std::all_of(examples.dense_features.begin(), examples.dense_features.end(), is_finite);
}

bool is_valid(std::string_view message) {
  const auto is_printable = [](char letter) { return letter >= ' ' && letter <= '~'; };
  return message.starts_with("file, line ") && std::all_of(message.begin(), message.end(), is_printable);
}

std::vector<TextParser> all_parsers() {
  std::vector<TextParser> parsers;
  for (const std::string format : {"criteo", "slot_counts", "slot_key", "key_slot"}) {
    for (const bool is_training : {true, false}) {
      const int64_t numbers = format == "criteo" ? 1 : 2;
      parsers.emplace_back(TextSchema{
          format, {"1", "2", "3", "4", "5"}, "1", {"2", "4"}, {{"3", numbers}}, is_training, is_training});
    }
  }
  return parsers;
}

}  // namespace
}  // namespace burnish::sparse

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace burnish::sparse;
  static const std::vector<TextParser> parsers = all_parsers();
  for (const TextParser& parser : parsers) {
    try {
      if (!is_valid(parser.parse({reinterpret_cast<const char*>(data), size}, "file", 1))) std::abort();
    } catch (const burnish::Error& error) {
      if (!is_valid(error.what())) std::abort();
    }
  }
  return 0;
}
