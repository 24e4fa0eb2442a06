#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace burnish {

using Json = nlohmann::json;

inline constexpr int max_json_depth = 100;

/// Throws `Json::exception` for what is not JSON, and `Error` for nesting past the limit.
Json parse_json(std::string_view text);

}  // namespace burnish
