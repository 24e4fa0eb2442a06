#include "burnish/train/saver.h"

#include "burnish/model/saving.h"

namespace burnish {
namespace {

constexpr int64_t checkpoint_shard_bytes = 5'000'000'000;

/// The policy is in transformers' or PEFT's own files, in float32 so that resuming loses no bit.
std::vector<PendingFile> checkpoint_files(const Model& policy, const NamedTensors& state) {
  std::vector<PendingFile> files =
      policy.options().lora ? adapter_files(policy) : model_files(policy, at::kFloat, checkpoint_shard_bytes);
  if (state.empty()) return files;
  PendingFile& file = files.emplace_back(PendingFile{.name = "state-00001-of-00001.safetensors"});
  for (const auto& named : state) {
    const Tensor& tensor = named.second;
    file.tensors.push_back(
        {named.first, tensor.sizes().vec(), tensor.scalar_type(), [tensor] { return tensor; }});
  }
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
                 int64_t spare_bytes) {
  finish();
  std::vector<PendingFile> files = checkpoint_files(policy, state.tensors);
  if (request.waits || bytes_of(files) > spare_bytes)
    return write_checkpoint(request.place, files, state.values);
  copy_to_host(files);
  writing_ = std::async(std::launch::async,
                        [place = request.place, files = std::move(files), values = state.values]() mutable {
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
