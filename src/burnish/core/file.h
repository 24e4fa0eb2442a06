#pragma once

#include <filesystem>
#include <functional>
#include <ostream>

namespace burnish {

/// Has `write` fill a new file, which then takes the place of `file`. A failure leaves an earlier file whole.
void replace_file(const std::filesystem::path& file, const std::function<void(std::ostream&)>& write);

/// Waits until a file's contents, or a folder's entries, are on the disk.
void flush_to_disk(const std::filesystem::path& path);

}  // namespace burnish
