#include "burnish/core/safetensors.h"

#include <unistd.h>

#include <fstream>

#include "engine/random_ints.h"
#include "engine/refusal.h"

namespace burnish {
namespace {

namespace fs = std::filesystem;

class Safetensors : public testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder); }
  void TearDown() override { fs::remove_all(folder); }

  static PendingTensor pending(const std::string& name, const Tensor& tensor) {
    return {name, tensor.sizes().vec(), tensor.scalar_type(), [=] { return tensor; }};
  }

  void write_bytes(const std::string& header, int64_t data_bytes) const {
    const uint64_t length = header.size();
    std::ofstream(file, std::ios::binary).write(reinterpret_cast<const char*>(&length), sizeof length)
        << header << std::string(data_bytes, '\0');
  }

  testing::AssertionResult is_refused() const {
    return refuses([&] { read_safetensors({file}); }, {file.string()});
  }

  const fs::path folder = fs::path(testing::TempDir()) / fmt::format("burnish-{}", getpid());
  const fs::path file = folder / "model.safetensors";
  const Tensor matrix = at::arange(15, at::kFloat).view({3, 5});
};

TEST_F(Safetensors, GiveBackEveryDtypeAndShape) {
  const std::array dtypes{at::kBool, at::kFloat, at::kBFloat16, at::kHalf, at::kDouble, at::kLong, at::kByte};
  RandomInts random(0);
  std::vector<PendingTensor> tensors;
  for (size_t index = 0; index < 60; ++index) {
    const std::vector<int64_t> shape = random.several(random.between(0, 3), 0, 5);
    const Tensor values = at::arange(c10::multiply_integers(shape)).view(shape).transpose(0, -1);
    tensors.push_back(pending(std::to_string(index), values.to(dtypes[index % dtypes.size()])));
  }
  write_safetensors(file, tensors);
  write_safetensors(folder / "second.safetensors", {pending("matrix", matrix)});

  const NamedTensors read = read_safetensors({file, folder / "second.safetensors"});
  ASSERT_EQ(read.size(), tensors.size() + 1);
  EXPECT_TRUE(read.at("matrix").equal(matrix));
  for (const PendingTensor& tensor : tensors) {
    EXPECT_EQ(read.at(tensor.name).scalar_type(), tensor.dtype);
    EXPECT_TRUE(read.at(tensor.name).equal(tensor.make())) << tensor.name;
  }
}

TEST_F(Safetensors, AreRefusedWhenMissingOrCutAnywhere) {
  EXPECT_TRUE(is_refused());
  write_safetensors(file, {pending("matrix", matrix)});
  for (auto size = fs::file_size(file); size-- > 0;) {
    fs::resize_file(file, size);
    EXPECT_TRUE(is_refused()) << size << " bytes";
  }
}

TEST_F(Safetensors, AreRefusedWhenTheHeaderIsWrong) {
  const auto header = [](const char* dtype, const char* shape, const char* offsets) {
    return fmt::format(R"({{"a": {{"dtype": "{}", "shape": {}, "data_offsets": {}}}}})", dtype, shape,
                       offsets);
  };
  write_bytes(header("F32", "[2]", "[0, 8]"), 8);
  EXPECT_TRUE(read_safetensors({file}).at("a").equal(at::zeros({2})));

  for (const std::string& wrong :
       {header("F8_E5M2", "[8]", "[0, 8]"), header("F32", "[3]", "[0, 8]"),
        header("F32", "[-1, -2]", "[0, 8]"), header("F32", "[2]", "[-8, 0]"), header("F32", "[2]", "[8, 16]"),
        header("F32", "[2]", "[0]"), header("F32", "[4611686018427387906]", "[0, 8]"),
        header("F32", "\"2\"", "[0, 8]"), std::string("[1]"), std::string("not JSON")}) {
    write_bytes(wrong, 8);
    EXPECT_TRUE(is_refused()) << wrong;
  }
}

TEST_F(Safetensors, StayWholeWhenALaterWriteFails) {
  write_safetensors(file, {pending("matrix", matrix)});
  const PendingTensor failing{"failing", {1}, at::kFloat, []() -> Tensor { fail("out of memory"); }};
  EXPECT_THROW(write_safetensors(file, {pending("matrix", -matrix), failing}), Error);
  EXPECT_TRUE(read_safetensors({file}).at("matrix").equal(matrix));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

}  // namespace
}  // namespace burnish
