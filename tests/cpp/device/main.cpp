// device_tests [--device=cuda:N] [GoogleTest's flags] runs the test bodies on a GPU.

#include <ATen/DeviceAccelerator.h>
#include <fmt/format.h>

#include "burnish/core/device.h"
#include "device.h"

namespace burnish {
namespace {

/// Counts the tests that passed without using the GPU, such as those of a scheduler or a file format, so that
/// the summary does not credit them to it.
class DeviceSummary final : public testing::EmptyTestEventListener {
 public:
  void OnTestStart(const testing::TestInfo& /*test*/) override { allocations_before_ = allocations(); }

  void OnTestEnd(const testing::TestInfo& test) override {
    if (test.result()->Passed() && allocations() == allocations_before_) ++host_only_;
    std::fflush(stdout);
  }

  void OnTestProgramEnd(const testing::UnitTest& tests) override {
    fmt::print("{} passed on {}, {} passed on the host alone, {} skipped, {} failed\n",
               tests.successful_test_count() - host_only_, test_device().str(), host_only_,
               tests.skipped_test_count(), tests.failed_test_count());
    std::fflush(stdout);
  }

 private:
  static int64_t allocations() {
    return at::accelerator::getDeviceStats(test_device().index()).allocation.front().allocated;
  }

  int64_t allocations_before_ = 0;
  int host_only_ = 0;
};

void use_device(const std::string& name) {
  const at::Device device = device_named(name);
  TORCH_CHECK(device.is_cuda(), "--device must be a CUDA device. On the CPU, ctest runs these tests.");
  TORCH_CHECK(at::hasCUDA(), "torch finds no CUDA device.");
  at::globalContext().lazyInitDevice(at::kCUDA);
  at::accelerator::setDeviceIndex(device.index());
  test_device() = device;
}

}  // namespace
}  // namespace burnish

int main(int argc, char** argv) {
  constexpr std::string_view flag = "--device=";
  std::string name = "cuda";
  for (const std::string_view word : std::span(argv, argc)) {
    if (word.starts_with(flag)) name = word.substr(flag.size());
  }
  try {
    burnish::use_device(name);
  } catch (const c10::Error& error) {
    fmt::print(stderr, "{}\n", error.what_without_backtrace());
    return 2;
  }
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new burnish::DeviceSummary);
  return RUN_ALL_TESTS();
}
