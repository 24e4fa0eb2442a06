#pragma once

#include <filesystem>

namespace burnish::sparse {

/// A new folder that is removed with this object. Making one also removes those beside it that killed
/// processes left, and touches nothing else.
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
