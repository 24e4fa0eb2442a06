#include "burnish/train/saver.h"

#include "burnish/model/saving.h"
#include "burnish/parallel/committing.h"
#include "burnish/parallel/writing.h"

namespace burnish {
namespace {

constexpr int64_t checkpoint_shard_bytes = 5'000'000'000;

/// The policy is in transformers' or PEFT's own files, in float32 so that resuming loses no bit.
std::vector<SlicedFile> checkpoint_files(const Model& policy, const Archived& state, int64_t writers) {
  std::vector<SlicedFile> files = policy.options().lora
                                      ? adapter_files(policy)
                                      : model_files(policy, at::kFloat, checkpoint_shard_bytes, writers);
  std::vector<SlicedTensor> tensors;
  for (const auto& named : state.tensors) {
    const Tensor& tensor = named.second;
    tensors.push_back({named.first, tensor.sizes().vec(), tensor.scalar_type(), {}, [tensor](const auto&) {
                         return tensor;
                       }});
  }
  for (const auto& [name, slice] : state.slices)
    tensors.push_back({name, slice.shape, slice.values.scalar_type(), {slice}});
  if (tensors.empty()) return files;
  const auto state_files =
      fill_files("state", std::move(tensors), std::numeric_limits<int64_t>::max(), writers);
  files.insert(files.end(), state_files.begin(), state_files.end());
  return files;
}

int64_t bytes_of(const std::vector<PendingFile>& files) {
  int64_t bytes = 0;
  for (const PendingFile& file : files) {
    for (const PendingTensor& tensor : file.tensors) bytes += tensor.bytes();
  }
  return bytes;
}

void copy_to_host(std::vector<PendingFile>& files) {
  for (PendingFile& file : files) {
    for (PendingTensor& tensor : file.tensors) {
      tensor.make = [copy = at::empty(tensor.shape, tensor.dtype).copy_(tensor.make())] { return copy; };
    }
  }
}

}  // namespace

void Saver::save(const CheckpointRequest& request, const Model& policy, const Archived& state,
                 const Mesh& mesh, int64_t spare_bytes) {
  const std::vector<SlicedFile> files = checkpoint_files(policy, state, writers_of(mesh));
  if (mesh.partition().is_spread()) {
    const auto write_own = [&] { return write_together(mesh, request.place.staging, files); };
    return commit_together(mesh.world, request.place, write_own, {}, state.values);
  }
  mesh.world.together("saving", [&] {
    if (mesh.world.rank() == 0) save_alone(request, as_pending(files), state.values, spare_bytes);
  });
}

void Saver::save_alone(const CheckpointRequest& request, std::vector<PendingFile> files, const Json& values,
                       int64_t spare_bytes) {
  finish();
  if (request.waits || bytes_of(files) > spare_bytes) return write_checkpoint(request.place, files, values);
  copy_to_host(files);
  writing_ =
      std::async(std::launch::async, [place = request.place, files = std::move(files), values]() mutable {
        write_checkpoint(place, std::exchange(files, {}), values);
      });
}

void Saver::finish() {
  if (writing_.valid()) writing_.get();
}

void Saver::wait() const {
  if (writing_.valid()) writing_.wait();
}

void Saver::poll() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) finish();
}

}  // namespace burnish
