#include "burnish/train/checkpoint.h"

#include "burnish/model/pretrained.h"
#include "burnish/model/saving.h"
#include "burnish/parallel/checkpoint.h"

namespace burnish {
namespace {

constexpr int64_t checkpoint_shard_bytes = 5'000'000'000;

/// A native policy is in transformers' or PEFT's own files, in float32 so that resuming loses no bit.
std::vector<SlicedFile> policy_files(const Model& policy, int64_t writers) {
  if (policy.module()) return module_files(policy, checkpoint_shard_bytes, writers);
  return policy.options().lora ? adapter_files(policy)
                               : model_files(policy, at::kFloat, checkpoint_shard_bytes, writers);
}

std::vector<SlicedFile> checkpoint_files(const Model& policy, const StateDict& state, int64_t writers) {
  std::vector<SlicedFile> files = policy_files(policy, writers);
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
      split_into_files("state", std::move(tensors), std::numeric_limits<int64_t>::max(), writers);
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

void CheckpointWriter::save(const CheckpointRequest& request, const Model& policy, const StateDict& state,
                            const Mesh& mesh, int64_t spare_bytes) {
  const std::vector<SlicedFile> files = checkpoint_files(policy, state, writers_of(mesh));
  if (mesh.partition().is_distributed()) {
    const auto write_local = [&] { return write_distributed(mesh, request.paths.staging, files); };
    return commit_distributed_checkpoint(mesh.world, request.paths, write_local, {}, state.values);
  }
  mesh.world.run_synchronized("saving", [&] {
    if (mesh.world.rank() == 0) save_on_one_rank(request, as_pending(files), state.values, spare_bytes);
  });
}

void CheckpointWriter::save_on_one_rank(const CheckpointRequest& request, std::vector<PendingFile> files,
                                        const Json& values, int64_t spare_bytes) {
  finish();
  if (request.waits || bytes_of(files) > spare_bytes) return write_checkpoint(request.paths, files, values);
  copy_to_host(files);
  writing_ =
      std::async(std::launch::async, [paths = request.paths, files = std::move(files), values]() mutable {
        write_checkpoint(paths, std::exchange(files, {}), values);
      });
}

void CheckpointWriter::finish() {
  if (writing_.valid()) writing_.get();
}

void CheckpointWriter::wait() const {
  if (writing_.valid()) writing_.wait();
}

void CheckpointWriter::poll() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) finish();
}

void add_untrained_vocabulary(StateDict& checkpoint, const Model& policy, const Mesh& mesh) {
  if (!policy.options().lora) return;
  const auto has_part = [&](const std::string& part) {
    return Archive::loading(checkpoint)[part].has_tensors();
  };
  for (const Parameter& parameter : policy.weights().parameters()) {
    const std::string& name = parameter.name;
    if (!parameter.trainable || parameter.role != Role::embedding ||
        checkpoint.tensors.contains(adapter_prefix + name))
      continue;
    const Tensor weight = mesh.gather(policy.weights().slice(parameter))
                              .to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    const Tensor zeros = at::zeros_like(weight);
    checkpoint.tensors[adapter_prefix + name] = weight;
    for (const char* part : {"reference.weight", "reward_model.weight", "reward_reference.weight"}) {
      if (has_part(part)) checkpoint.tensors.emplace(fmt::format("{}.{}", part, name), weight);
    }
    for (const std::string model : {"policy", "reward_model"}) {
      if (!has_part(model) ||
          !checkpoint.tensors.emplace(fmt::format("{}.first_moment.{}", model, name), zeros).second)
        continue;
      checkpoint.tensors.emplace(fmt::format("{}.second_moment.{}", model, name), zeros);
      checkpoint.values[model + ".missed_updates"][name] =
          key_or<int64_t>(checkpoint.values, (model + ".updates").c_str(), 0);
    }
  }
}

}  // namespace burnish
