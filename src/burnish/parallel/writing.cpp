#include "burnish/parallel/writing.h"

namespace burnish {
namespace {

/// In each round every writer is given its next tensor, so that they all write at the same time.
class Rounds {
 public:
  Rounds(const Mesh& mesh, const std::vector<SlicedFile>& files) : mesh_(mesh), turns_(writers_of(mesh)) {
    for (size_t index = 0; index < files.size(); ++index) {
      std::vector<const SlicedTensor*>& turns = turns_[index % turns_.size()];
      for (const SlicedTensor& tensor : files[index].tensors) turns.push_back(&tensor);
      count_ = std::max(count_, turns.size());
    }
  }

  /// The wholes that this rank's next tensor is made from.
  std::vector<Tensor> next() {
    std::vector<Tensor> own;
    for (int64_t writer = 0; writer < std::ssize(turns_); ++writer) {
      if (round_ >= turns_[writer].size()) continue;
      for (const Slice& slice : turns_[writer][round_]->slices) {
        const Tensor whole = mesh_.whole(slice, writer);
        if (writer == mesh_.world.rank()) own.push_back(whole);
      }
    }
    ++round_;
    return own;
  }

  /// Serves the writers that are not done.
  void finish() {
    while (round_ < count_) next();
  }

 private:
  const Mesh& mesh_;
  std::vector<std::vector<const SlicedTensor*>> turns_;
  size_t count_ = 0;
  size_t round_ = 0;
};

}  // namespace

int64_t writers_of(const Mesh& mesh) {
  return mesh.partition().is_spread() ? mesh.world.size() : 1;
}

std::vector<std::string> write_together(const Mesh& mesh, const std::filesystem::path& folder,
                                        const std::vector<SlicedFile>& files) {
  Rounds rounds(mesh, files);
  std::vector<PendingFile> own;
  std::vector<std::string> names;
  for (int64_t index = 0; index < std::ssize(files); ++index) {
    if (index % writers_of(mesh) != mesh.world.rank()) continue;
    own.push_back({.name = names.emplace_back(files[index].name), .text = files[index].text});
    for (const SlicedTensor& tensor : files[index].tensors) {
      own.back().tensors.push_back(
          {tensor.name, tensor.shape, tensor.dtype, [&] { return tensor.make(rounds.next()); }});
    }
  }
  mesh.world.together("starting to save", [] {});
  mesh.world.together("saving", [&] {
    try {
      write_files(folder, own);
    } catch (const std::exception&) {
      if (!mesh.world.has_failed()) rounds.finish();
      throw;
    }
    rounds.finish();
  });
  return names;
}

}  // namespace burnish
