#pragma once

#include <string>

#include "burnish/core/options.h"
#include "burnish/core/slice.h"

namespace burnish {

/// Named values and tensors, as in PyTorch. The tensors are views, not copies.
struct StateDict {
  Json values = Json::object();
  NamedTensors tensors;
  std::map<std::string, Slice> slices;  ///< Only when saving. They are loaded as full tensors.
};

/// Saves an object's state to a `StateDict`, or loads it from one. The object's `serialize` method names each
/// member once, for both directions.
class Archive {
 public:
  static Archive saving(StateDict& contents) { return {contents, /*loading=*/false, ""}; }
  static Archive loading(StateDict& contents) { return {contents, /*loading=*/true, ""}; }

  bool is_loading() const { return loading_; }

  /// Whether a value is there to load.
  bool has(const std::string& name) const { return contents_.values.contains(prefix_ + name); }

  /// Whether any tensor is there to load.
  bool has_tensors() const;

  /// A nested archive, whose keys start with `part` and a dot.
  Archive operator[](const std::string& part) const { return {contents_, loading_, prefix_ + part + "."}; }

  template <typename T>
  void value(const std::string& name, T& value) const {
    const std::string key = prefix_ + name;
    if (!loading_) {
      contents_.values[key] = value;
      return;
    }
    require(contents_.values.contains(key), "it has no {}", key);
    read_key(contents_.values, key.c_str(), value);
  }

  /// A host tensor that may be absent. Loading replaces it.
  void tensor(const std::string& name, Tensor& tensor) const;

  /// A tensor that loading fills in place.
  void buffer(const std::string& name, const Tensor& buffer) const;

  /// This rank's part of a tensor, which loading fills in place.
  void slice(const std::string& name, const Slice& slice) const;

  /// A long list of numbers, which is stored as a tensor.
  template <typename T>
  void numbers(const std::string& name, std::vector<T>& numbers) const {
    Tensor stored_as = loading_ ? Tensor() : to_tensor(numbers);
    tensor(name, stored_as);
    require(stored_as.defined(), "it has no {}{}", prefix_, name);
    if (loading_) numbers = to_vector<T>(stored_as);
  }

 private:
  Archive(StateDict& contents, bool loading, std::string prefix)
      : contents_(contents), loading_(loading), prefix_(std::move(prefix)) {}

  const Tensor& stored(const std::string& name, at::IntArrayRef shape) const;

  StateDict& contents_;
  bool loading_;
  std::string prefix_;
};

}  // namespace burnish
