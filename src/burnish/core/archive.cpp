#include "burnish/core/archive.h"

namespace burnish {

bool Archive::has_tensors() const {
  return std::any_of(contents_.tensors.begin(), contents_.tensors.end(),
                     [&](const auto& named) { return named.first.starts_with(prefix_); });
}

void Archive::tensor(const std::string& name, Tensor& tensor) const {
  if (loading_) {
    const auto found = contents_.tensors.find(prefix_ + name);
    tensor = found == contents_.tensors.end() ? Tensor() : found->second.clone();
  } else if (tensor.defined()) {
    contents_.tensors[prefix_ + name] = tensor;
  }
}

const Tensor& Archive::stored(const std::string& name, at::IntArrayRef shape) const {
  const std::string key = prefix_ + name;
  const auto found = contents_.tensors.find(key);
  require(found != contents_.tensors.end(), "it has no {}", key);
  require(found->second.sizes() == shape, "its {} has the shape {}, where this run's has {}", key,
          found->second.sizes().vec(), shape.vec());
  return found->second;
}

void Archive::buffer(const std::string& name, const Tensor& buffer) const {
  if (loading_) {
    buffer.copy_(stored(name, buffer.sizes()));
  } else {
    contents_.tensors[prefix_ + name] = buffer;
  }
}

void Archive::slice(const std::string& name, const Slice& slice) const {
  if (loading_) return slice.fill(stored(name, slice.shape));
  contents_.slices[prefix_ + name] = slice;
}

}  // namespace burnish
