#include "burnish/core/safetensors.h"

#include <c10/util/accumulate.h>
#include <c10/util/safe_numerics.h>

#include <array>
#include <cstring>

#include "burnish/core/file.h"
#include "burnish/core/numbers.h"
#include "burnish/core/options.h"

namespace burnish {
namespace {

constexpr int64_t length_bytes = 8;
constexpr uint64_t max_header_bytes = 100'000'000;  // The format's own limit.

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 11> stored_dtypes{
    {{"F32", at::kFloat},
     {"BF16", at::kBFloat16},
     {"F16", at::kHalf},
     {"F64", at::kDouble},
     {"F8_E4M3", at::kFloat8_e4m3fn},
     {"I64", at::kLong},
     {"I32", at::kInt},
     {"I16", at::kShort},
     {"I8", at::kChar},
     {"U8", at::kByte},
     {"BOOL", at::kBool}}};

at::ScalarType dtype_named(const std::string& name) {
  for (const auto& [word, dtype] : stored_dtypes) {
    if (word == name) return dtype;
  }
  fail("its dtype {} is not one that Burnish reads", name);
}

std::string_view name_of_dtype(at::ScalarType wanted) {
  for (const auto& [word, dtype] : stored_dtypes) {
    if (dtype == wanted) return word;
  }
  fail("A safetensors file cannot hold {}.", c10::toString(wanted));
}

Tensor stored_tensor(const std::string& name, const Json& entry, const Tensor& data) {
  const at::ScalarType dtype = dtype_named(entry.at("dtype"));
  for (const Json& list : {entry.at("shape"), entry.at("data_offsets")}) {
    require(std::all_of(list.begin(), list.end(), [](const Json& size) { return size.is_number_unsigned(); }),
            "the sizes of {} are not whole numbers", name);
  }
  const std::vector<int64_t> shape = entry.at("shape");
  const std::array<int64_t, 2> offsets = entry.at("data_offsets");
  require(0 <= offsets[0] && offsets[0] <= offsets[1] && offsets[1] <= data.numel(),
          "it ends before the data of {}", name);
  const int64_t element_bytes = static_cast<int64_t>(c10::elementSize(dtype));
  int64_t bytes = element_bytes;
  for (const int64_t size : shape) {
    // Strides overflow even in a tensor that a zero leaves empty.
    require(size >= 0 && !c10::mul_overflows(bytes, std::max<int64_t>(size, 1), &bytes),
            "the shape of {} is impossible", name);
  }
  if (c10::multiply_integers(shape) == 0) bytes = 0;
  require(bytes == offsets[1] - offsets[0], "the shape of {} does not match its size", name);
  Tensor stored = data.narrow(0, offsets[0], bytes);
  if (stored.storage_offset() % element_bytes != 0) stored = stored.clone();
  return stored.view(dtype).view(shape);
}

std::string header_for(const std::vector<PendingTensor>& tensors) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const PendingTensor& tensor : tensors) {
    header[tensor.name] = {{"dtype", name_of_dtype(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), length_bytes), ' ');
  return text;
}

}  // namespace

NamedTensors parse_safetensors(const Tensor& bytes) try {
  require(bytes.numel() >= length_bytes, "it is too short to have a header");
  const auto* start = static_cast<const char*>(bytes.const_data_ptr());
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, start, length_bytes);
  require(header_bytes <= std::min<uint64_t>(max_header_bytes, bytes.numel() - length_bytes),
          "its header claims {} bytes, past its end or the limit of {}", header_bytes, max_header_bytes);
  const Json header = parse_json({start + length_bytes, header_bytes});
  const Tensor data = bytes.slice(0, length_bytes + static_cast<int64_t>(header_bytes));
  NamedTensors tensors;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") tensors[item.key()] = stored_tensor(item.key(), item.value(), data);
  }
  return tensors;
} catch (const Json::exception& error) {
  fail("its header is damaged ({})", error.what());
}

NamedTensors read_safetensors(const std::vector<std::filesystem::path>& files) {
  NamedTensors tensors;
  for (const auto& file : files) {
    try {
      const auto size = static_cast<int64_t>(std::filesystem::file_size(file));
      tensors.merge(parse_safetensors(at::from_file(file.string(), /*shared=*/false, size, at::kByte)));
    } catch (const c10::Error& error) {
      fail("Cannot read {}: {}.", file.string(), error.what_without_backtrace());
    } catch (const std::exception& error) {
      fail("Cannot read {} as a safetensors file: {}. Download or save it again.", file.string(),
           error.what());
    }
  }
  return tensors;
}

int64_t PendingTensor::bytes() const {
  return c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype));
}

void write_safetensors(const std::filesystem::path& file, const std::vector<PendingTensor>& tensors) {
  replace_file(file, [&](std::ostream& stream) {
    const std::string header = header_for(tensors);
    const uint64_t header_bytes = header.size();
    stream.write(reinterpret_cast<const char*>(&header_bytes), length_bytes) << header;
    for (const PendingTensor& tensor : tensors) {
      const Tensor host = tensor.make().to(at::kCPU).to(tensor.dtype).contiguous();
      if (!stream.write(static_cast<const char*>(host.const_data_ptr()), tensor.bytes())) return;
    }
  });
}

void write_files(const std::filesystem::path& folder, const std::vector<PendingFile>& files) {
  for (const PendingFile& file : files) {
    if (file.tensors.empty()) {
      replace_file(folder / file.name, [&](std::ostream& stream) { stream << file.text; });
    } else {
      write_safetensors(folder / file.name, file.tensors);
    }
  }
}

}  // namespace burnish
