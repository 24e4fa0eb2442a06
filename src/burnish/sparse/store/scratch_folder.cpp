#include "burnish/sparse/store/scratch_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "burnish/core/error.h"

namespace burnish::sparse {
namespace {

namespace fs = std::filesystem;

/// The prefix includes the host name, because a shared file system may not show one machine's locks to
/// another.
std::string scratch_prefix() {
  std::string host(256, '\0');
  gethostname(host.data(), host.size() - 1);
  return fmt::format("burnish-rows-{}-", host.c_str());
}

/// Returns a descriptor that locks the folder until it is closed or the process ends, or -1 on failure.
int lock_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0 || flock(descriptor, LOCK_EX | LOCK_NB) == 0) return descriptor;
  close(descriptor);
  return -1;
}

void remove_abandoned(const fs::path& parent, const std::string& prefix) {
  for (const fs::directory_entry& entry : fs::directory_iterator(parent)) {
    const std::string name = entry.path().filename();
    const bool is_ours = name.starts_with(prefix) && name.size() == prefix.size() + 6;
    if (const int lock = is_ours ? lock_folder(entry) : -1; lock >= 0) {
      std::error_code ignored;
      fs::remove_all(entry, ignored);
      close(lock);
    }
  }
}

}  // namespace

ScratchFolder::ScratchFolder(const fs::path& parent) try {
  const std::string prefix = scratch_prefix();
  fs::create_directories(parent);
  remove_abandoned(parent, prefix);
  // The folder gets its final name only after it is locked. Otherwise another rank could remove it as
  // abandoned.
  std::string hidden = fs::absolute(parent) / ("." + prefix + "XXXXXX");
  if (mkdtemp(hidden.data()) == nullptr) throw fs::filesystem_error("", {errno, std::generic_category()});
  lock_ = lock_folder(hidden);
  path_ = fs::absolute(parent) / fs::path(hidden).filename().string().substr(1);
  fs::rename(hidden, path_);
} catch (const fs::filesystem_error& error) {
  fail("disk_path is {}, where no folder can be made: {}.", parent.string(), error.code().message());
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
  close(lock_);
}

}  // namespace burnish::sparse
