#pragma once

#include <fmt/ranges.h>

#include <algorithm>

#include <array>
#include <limits>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/core/error.h"
#include "burnish/core/json.h"

namespace burnish {

/// Reads `object[name]` into `value`, which stays as it is if the key is absent or null.
template <typename T>
void read_key(const Json& object, const char* name, T& value) {
  const auto found = object.find(name);
  if (found == object.end() || found->is_null()) return;
  if constexpr (std::is_arithmetic_v<T> && !std::is_same_v<T, bool>) {
    // Converting a number that the type cannot hold is undefined.
    const double number = found->is_number_float() ? found->template get<double>() : 0;
    require(number >= static_cast<double>(std::numeric_limits<T>::lowest()) &&
                number < static_cast<double>(std::numeric_limits<T>::max()),
            "{} cannot be {}: that is out of range.", name, number);
  }
  try {
    value = found->template get<T>();
  } catch (const Json::exception&) {
    fail("{} cannot be {}: that is the wrong kind of value.", name, found->dump());
  }
}

template <typename T>
void read_key(const Json& object, const char* name, std::optional<T>& value) {
  if (object.contains(name) && !object[name].is_null()) read_key(object, name, value.emplace());
}

template <typename T>
T key_or(const Json& object, const char* name, T fallback) {
  read_key(object, name, fallback);
  return fallback;
}

/// Converts a struct of options to or from JSON. The struct lists its members in a `visit` method.
class OptionVisitor {
 public:
  template <typename Options>
  static Options read(const Json& json) {
    Options options;
    OptionVisitor visitor(json, /*reading=*/true);
    options.visit(visitor);
    return options;
  }

  template <typename Options>
  static Json write(Options options) {
    OptionVisitor visitor(Json::object(), /*reading=*/false);
    options.visit(visitor);
    return visitor.json_;
  }

  /// A member that is itself a struct of options shares its parent's JSON object.
  template <typename T>
  void operator()(const char* name, T& value) {
    if constexpr (requires { value.visit(*this); }) {
      value.visit(*this);
    } else if (reading_) {
      read_key(json_, name, value);
    } else {
      json_[name] = as_json(value);
    }
  }

  /// `names` lists the members, separated by commas. Call it through `BURNISH_VISIT`.
  template <typename... Members>
  void each(const char* names, Members&... members) {
    std::istringstream list(names);
    std::string name;
    ((std::getline(list >> std::ws, name, ','), (*this)(name.c_str(), members)), ...);
  }

 private:
  OptionVisitor(Json json, bool reading) : json_(std::move(json)), reading_(reading) {}

  template <typename T>
  static Json as_json(const T& value) {
    return value;
  }

  template <typename T>
  static Json as_json(const std::optional<T>& value) {
    return value ? Json(*value) : Json();
  }

  Json json_;
  bool reading_;
};

/// Visits members under their own names.
#define BURNISH_VISIT(visitor, ...) (visitor).each(#__VA_ARGS__, __VA_ARGS__)

inline void require_one_of(std::string_view name, std::string_view value,
                           const std::vector<std::string_view>& choices) {
  require(std::find(choices.begin(), choices.end(), value) != choices.end(),
          "{} is '{}', which Burnish does not implement. It must be one of: {}.", name, value,
          fmt::join(choices, ", "));
}

inline void require_at_least(std::string_view name, double value, double min) {
  require(value >= min, "{} must be at least {}, but is {}.", name, min, value);
}

inline void require_positive(std::string_view name, double value) {
  require(value > 0, "{} must be above 0, but is {}.", name, value);
}

inline void require_between(std::string_view name, double value, double min, double max) {
  require(value >= min && value <= max, "{} must be between {} and {}, but is {}.", name, min, max, value);
}

/// For a probability or a decay that may be 0 but not 1.
inline void require_fraction(std::string_view name, double value) {
  require(value >= 0 && value < 1, "{} must be at least 0 and below 1, but is {}.", name, value);
}

template <typename Options>
const Options& checked(const Options& options) {
  options.check();
  return options;
}

}  // namespace burnish
