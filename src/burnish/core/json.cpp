#include "burnish/core/json.h"

#include "burnish/core/error.h"

namespace burnish {

Json parse_json(std::string_view text) {
  // Copying and printing a value recurse, so its depth must be bounded.
  return Json::parse(text, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    require(depth <= max_json_depth, "its JSON is nested more than {} deep", max_json_depth);
    return true;
  });
}

}  // namespace burnish
