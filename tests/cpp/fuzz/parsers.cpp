// libFuzzer's target for what Burnish reads by itself: safetensors files, checkpoint manifests and model
// configs. An `Error` is a right answer. Any other exception, and any crash, is a fault.

#include <cstring>

#include "burnish/core/checkpoint.h"
#include "burnish/model/config.h"

namespace burnish {
namespace {

void read_as_safetensors(std::string_view bytes) {
  const Tensor file = at::empty({std::ssize(bytes)}, at::kByte);
  std::copy(bytes.begin(), bytes.end(), static_cast<char*>(file.data_ptr()));
  // Copying a tensor reads all of it.
  for (const auto& named : parse_safetensors(file)) named.second.clone();
}

/// The text as a header, with a right length before it and some data after, so that mutations reach the
/// entries.
void read_as_header(std::string_view text) {
  std::string bytes(sizeof(uint64_t), '\0');
  const uint64_t length = text.size();
  std::memcpy(bytes.data(), &length, sizeof(length));
  read_as_safetensors(bytes.append(text).append(64, '\1'));
}

void read_as_manifest(std::string_view text) {
  parse_manifest(text);
}

void read_as_config(std::string_view text) {
  if (Json::accept(text)) parse_config(parse_json(text));
}

}  // namespace
}  // namespace burnish

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace burnish;
  for (const auto read : {read_as_safetensors, read_as_header, read_as_manifest, read_as_config}) {
    try {
      read({reinterpret_cast<const char*>(data), size});
    } catch (const Error&) {
      continue;
    }
  }
  return 0;
}
