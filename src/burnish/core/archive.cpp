#include "burnish/core/archive.h"

namespace burnish {

void Archive::tensor(const std::string& name, Tensor& tensor) const {
  if (loading_) {
    const auto found = contents_.tensors.find(prefix_ + name);
    tensor = found == contents_.tensors.end() ? Tensor() : found->second.clone();
  } else if (tensor.defined()) {
    contents_.tensors[prefix_ + name] = tensor;
  }
}

void Archive::buffer(const std::string& name, const Tensor& buffer) const {
  const std::string key = prefix_ + name;
  if (!loading_) {
    contents_.tensors[key] = buffer;
    return;
  }
  const auto found = contents_.tensors.find(key);
  require(found != contents_.tensors.end(), "it has no {}", key);
  require(found->second.sizes() == buffer.sizes(), "its {} has the shape {}, where this run's has {}", key,
          found->second.sizes().vec(), buffer.sizes().vec());
  buffer.copy_(found->second);
}

}  // namespace burnish
