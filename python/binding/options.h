#pragma once

#include <pybind11/pybind11.h>

#include "burnish/core/options.h"

namespace burnish {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

inline Json parse_object(const std::string& text) {
  try {
    return parse_json(text);
  } catch (const Json::exception&) {
    fail("An option is infinite or not a number. Give it a finite value.");
  }
}

template <typename Options>
Options parse_options(const std::string& text) {
  return OptionVisitor::read<Options>(parse_object(text));
}

}  // namespace burnish
