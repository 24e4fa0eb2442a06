#pragma once

#include <filesystem>
#include <functional>
#include <ostream>

namespace burnish {

/// Has `write` fill a new file, which then takes the place of `file`. A failure leaves an earlier file whole.
void replace_file(const std::filesystem::path& file, const std::function<void(std::ostream&)>& write);

}  // namespace burnish
