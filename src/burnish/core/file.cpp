#include "burnish/core/file.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include "burnish/core/error.h"

namespace burnish {

void replace_file(const std::filesystem::path& file, const std::function<void(std::ostream&)>& write) {
  const std::filesystem::path partial = file.string() + ".partial";
  std::error_code error;
  const auto cleanup = c10::make_scope_exit([&] { std::filesystem::remove(partial, error); });
  std::ofstream stream(partial, std::ios::binary);
  if (stream) write(stream);
  stream.close();
  require(stream.good(), "Cannot write {}: {}.", file.string(), std::generic_category().message(errno));
  std::filesystem::rename(partial, file, error);
  require(!error, "Cannot write {}: {}.", file.string(), error.message());
}

void flush_to_disk(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const auto cleanup = c10::make_scope_exit([&] { close(descriptor); });
  const bool is_flushed = descriptor >= 0 && fsync(descriptor) == 0;
  require(is_flushed, "Cannot write {}: {}.", path.string(), std::generic_category().message(errno));
}

}  // namespace burnish
