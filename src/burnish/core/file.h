#pragma once

#include <filesystem>
#include <functional>
#include <ostream>

namespace burnish {

/// Calls `write` on a temporary file and renames that to `file`, so a failure leaves the old file intact.
void replace_file(const std::filesystem::path& file, const std::function<void(std::ostream&)>& write);

/// Waits until a file's contents, or a folder's entries, are on the disk.
void flush_to_disk(const std::filesystem::path& path);

}  // namespace burnish
