#include "burnish/sparse/clicks/text.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "burnish/core/error.h"

namespace burnish::sparse {
namespace {

bool is_space(char letter) {
  return letter == ' ' || letter == '\t' || letter == '\r';
}

std::string_view trimmed(std::string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

/// Removes the text up to and including the separator, and returns what came before the separator.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

/// Removes and returns the next word, which is empty at the end of the text.
std::string_view take_word(std::string_view& text) {
  const char* const first = std::find_if_not(text.begin(), text.end(), is_space);
  const char* const end = std::find_if(first, text.end(), is_space);
  text = {end, text.end()};
  return {first, end};
}

/// Quotes a word for an error message, replacing any unprintable bytes.
std::string quoted_word(std::string_view word) {
  constexpr size_t max_length = 40;
  std::string shown(word.substr(0, max_length));
  std::replace_if(
      shown.begin(), shown.end(), [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return fmt::format("'{}{}'", shown, word.size() > max_length ? "..." : "");
}

uint64_t whole_number(std::string_view word, std::string_view what) {
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
  if (error == std::errc::invalid_argument || end != word.end()) {
    fail("the {} {} is not a non-negative whole number", what, quoted_word(word));
  }
  if (error != std::errc()) fail("the {} {} does not fit in 64 bits", what, quoted_word(word));
  return number;
}

/// Returns NaN if the word is not a finite number.
float real_number(std::string_view word) {
  double number = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
  const bool is_number = error == std::errc() && end == word.end();
  return is_number && std::abs(number) <= std::numeric_limits<float>::max() ? static_cast<float>(number)
                                                                            : NAN;
}

}  // namespace

/// Collects one line's values, which may come in any order.
class TextParser::Line {
 public:
  explicit Line(const TextParser& parser)
      : parser_(parser),
        schema_(parser.schema_),
        bags_(schema_.categories.size()),
        numbers_(schema_.numeric.size()) {}

  void read(std::string_view line) {
    if (schema_.format == "criteo") return read_cells(line);
    if (schema_.format == "slot_counts") return read_counts(line);
    read_pairs(line, schema_.format == "slot_key");
  }

  void move_to(Examples& examples) {
    require(labels_ == 1 || !schema_.needs_label,
            "there must be one label, in the slot '{}', but there are {}", schema_.label, labels_);
    examples.labels.push_back(label_);
    labels_ = 0;
    for (std::vector<uint64_t>& bag : bags_) {
      for (const uint64_t key : bag) examples.keys.push_back(key);
      examples.end_bag();
      bag.clear();
    }
    for (size_t index = 0; index < numbers_.size(); ++index) {
      std::vector<float>& dense_features = numbers_[index];
      const auto& [name, count] = schema_.numeric[index];
      if (dense_features.empty()) dense_features.resize(count);
      require(std::ssize(dense_features) == count, "the slot '{}' must have {} numbers, but has {}", name,
              count, dense_features.size());
      examples.dense_features.insert(examples.dense_features.end(), dense_features.begin(),
                                     dense_features.end());
      dense_features.clear();
    }
  }

 private:
  void read_cells(std::string_view line) {
    const std::vector<Field>& columns = parser_.columns_;
    const size_t cells = std::count(line.begin(), line.end(), '\t') + 1;
    const bool lacks_label = !schema_.needs_label && cells + 1 == columns.size();
    require(cells == columns.size() || lacks_label, "there must be {} cells between tabs, but there are {}",
            columns.size(), cells);
    for (const Field& field : columns) {
      if (lacks_label && field.kind == Field::Kind::label) continue;
      const std::string_view cell = trimmed(take_until(line, '\t'));
      if (cell.empty() && field.kind != Field::Kind::label) continue;
      if (field.kind == Field::Kind::category) {
        bags_[field.index].push_back(category_key(cell));
      } else {
        add(field, cell);
      }
    }
  }

  void read_counts(std::string_view line) {
    for (size_t column = 0; column < parser_.columns_.size(); ++column) {
      const auto next_word = [&] {
        const std::string_view word = take_word(line);
        require(!word.empty(), "the line ends before the slot '{}' is complete", schema_.columns[column]);
        return word;
      };
      for (uint64_t count = whole_number(next_word(), "count"); count > 0; --count) {
        add(parser_.columns_[column], next_word());
      }
    }
    require(take_word(line).empty(), "the line has extra values after its {} slots", parser_.columns_.size());
  }

  void read_pairs(std::string_view line, bool is_slot_first) {
    for (std::string_view word = take_word(line); !word.empty(); word = take_word(line)) {
      const size_t colon = word.find(':');
      if (colon == word.npos || colon == 0 || colon + 1 == word.size() || word.rfind(':') != colon) {
        fail("{} is not of the form {}", quoted_word(word), is_slot_first ? "slot:key" : "key:slot");
      }
      std::string_view name = word.substr(0, colon);
      std::string_view value = word.substr(colon + 1);
      if (!is_slot_first) std::swap(name, value);
      const Field field = parser_.field_named(name);
      if (field.kind == Field::Kind::unknown && schema_.refuses_others) {
        fail("the model has no slot {}. List the slots to use in category_columns", quoted_word(name));
      }
      add(field, value);
    }
  }

  void add(const Field& field, std::string_view word) {
    if (field.kind == Field::Kind::category) {
      if (word.find('.') != std::string_view::npos) {
        fail("the key {} is not a whole number. If the slot '{}' has numbers, add it to numeric_columns",
             quoted_word(word), schema_.categories[field.index]);
      }
      // Key 0 is Paddle's padding.
      if (const uint64_t key = whole_number(word, "key"); key != 0) bags_[field.index].push_back(key);
    } else if (field.kind == Field::Kind::numeric) {
      if (std::isnan(numbers_[field.index].emplace_back(real_number(word)))) {
        fail("{} is {}, which is not a finite number", schema_.numeric[field.index].first, quoted_word(word));
      }
    } else if (field.kind == Field::Kind::label && schema_.needs_label) {
      ++labels_;
      label_ = real_number(word);
      if (label_ != 0 && label_ != 1) fail("the label is {}, but must be 0 or 1", quoted_word(word));
    }
  }

  const TextParser& parser_;
  const TextSchema& schema_;
  std::vector<std::vector<uint64_t>> bags_;
  std::vector<std::vector<float>> numbers_;
  float label_ = 0;
  int64_t labels_ = 0;
};

TextParser::TextParser(TextSchema schema) : schema_(std::move(schema)) {
  for (const std::string& name : schema_.columns) fields_[name] = {Field::Kind::ignored};
  fields_[schema_.label] = {Field::Kind::label};
  for (int64_t index = 0; index < std::ssize(schema_.categories); ++index) {
    fields_[schema_.categories[index]] = {Field::Kind::category, index};
  }
  for (int64_t index = 0; index < std::ssize(schema_.numeric); ++index) {
    fields_[schema_.numeric[index].first] = {Field::Kind::numeric, index};
  }
  for (const std::string& name : schema_.columns) columns_.push_back(field_named(name));
}

TextParser::Field TextParser::field_named(std::string_view name) const {
  const auto found = fields_.find(name);
  return found == fields_.end() ? Field() : found->second;
}

Examples TextParser::parse(std::string_view text, std::string_view file, int64_t first_line) const {
  Examples examples{.slots = std::ssize(schema_.categories)};
  for (const auto& [name, count] : schema_.numeric) examples.numerics += count;
  Line values(*this);
  for (int64_t number = first_line; !text.empty(); ++number) {
    const std::string_view line = take_until(text, '\n');
    if (trimmed(line).empty()) continue;
    try {
      values.read(line);
      values.move_to(examples);
    } catch (const Error& error) {
      fail("{}, line {}: {}.", file, number, error.what());
    }
  }
  return examples;
}

}  // namespace burnish::sparse
