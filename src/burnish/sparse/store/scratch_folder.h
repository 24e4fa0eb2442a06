#pragma once

#include <filesystem>

namespace burnish::sparse {

/// A temporary folder that is removed with this object. Creating one also removes the scratch folders that
/// killed processes left in `parent`, and touches nothing else there.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::filesystem::path& parent);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  int lock_ = -1;
};

}  // namespace burnish::sparse
