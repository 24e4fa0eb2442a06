#pragma once

#include <string>
#include <unordered_map>

#include "burnish/sparse/clicks/examples.h"

namespace burnish::sparse {

/// Describes the lines of a text file. docs/sparse.md shows each format.
struct TextSchema {
  std::string format;  ///< criteo, slot_counts, slot_key or key_slot.
  /// For criteo and slot_counts, every column of a line, in order. For the other formats, the slots to
  /// ignore.
  std::vector<std::string> columns;
  std::string label;
  std::vector<std::string> categories;                   ///< One for each of the table's slots.
  std::vector<std::pair<std::string, int64_t>> numeric;  ///< Each dense feature's name and length.
  bool needs_label = true;
  bool refuses_others = false;  ///< Whether an unknown slot is an error. Otherwise it is ignored.
};

/// Parses Criteo's TSV and Paddle's slot formats. It is thread-safe.
class TextParser {
 public:
  explicit TextParser(TextSchema schema);

  /// `text` must consist of whole lines. An error names the file and the line, counted from `first_line`.
  Examples parse(std::string_view text, std::string_view file, int64_t first_line) const;

 private:
  class Line;

  struct Field {
    enum class Kind { unknown, ignored, label, category, numeric } kind = Kind::unknown;
    int64_t index = 0;  ///< The index among the fields of the same kind.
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
