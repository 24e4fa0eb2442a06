#pragma once

#include <string>
#include <unordered_map>

#include "burnish/sparse/clicks/examples.h"

namespace burnish::sparse {

/// What the lines of a text file hold. docs/sparse.md shows each format.
struct TextSchema {
  std::string format;                ///< criteo, slot_counts, slot_key or key_slot.
  std::vector<std::string> columns;  ///< For the first two, all on a line, in order. Else any to pass over.
  std::string label;
  std::vector<std::string> categories;                   ///< One for each of the table's slots.
  std::vector<std::pair<std::string, int64_t>> numeric;  ///< With how many numbers each has.
  bool needs_label = true;
  bool refuses_others = false;  ///< Rather than passing over a slot that is none of these.
};

/// Reads Criteo's TSV and Paddle's slot text. Threads may share it.
class TextParser {
 public:
  explicit TextParser(TextSchema schema);

  /// `text` is whole lines. An error names the file, and the line as counted from `first_line`.
  Examples parse(std::string_view text, std::string_view file, int64_t first_line) const;

 private:
  class Line;

  struct Field {
    enum class Kind { unknown, ignored, label, category, numeric } kind = Kind::unknown;
    int64_t index = 0;  ///< Among those of its kind.
  };

  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  Field field_named(std::string_view name) const;

  TextSchema schema_;
  std::unordered_map<std::string, Field, Hash, std::equal_to<>> fields_;
  std::vector<Field> columns_;
};

}  // namespace burnish::sparse
