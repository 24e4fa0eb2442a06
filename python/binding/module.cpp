// The module burnish._engine. python/burnish/_engine.pyi describes it.

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings.h"
#include "burnish/algo/trainers.h"
#include "burnish/core/device.h"
#include "burnish/train/bin_packing.h"
#include "options.h"

namespace burnish {
namespace {

namespace py = pybind11;
using namespace py::literals;

std::string fused_path(const std::string& device) {
  const ops::Backend backend = ops::choose_backend(at::Device(device), /*use_fused_kernels=*/true);
  if (backend == ops::Backend::plain) return "the plain operators";
  return backend == ops::Backend::cuda ? "the CUDA kernels" : "the CPU kernels";
}

}  // namespace

PYBIND11_MODULE(_engine, module) {
  // It loads the device back ends, and the Python types that tensors become.
  py::module_::import("torch");
  py::register_exception<Error>(module, "Error", py::module_::import("burnish.errors").attr("BurnishError"));
  module.def("best_device", [] { return best_device().str(); });

  module.def(
      "check_options",
      [](const std::string& kind, const std::string& json, int64_t replicas) {
        check_options(kind, parse_object(json), replicas);
      },
      "trainer"_a, "options"_a, "replicas"_a = 1);
  module.def("check_config", [](const std::string& config) { parse_config(parse_object(config)); });
  module.def("best_fit_bins", &best_fit_bins, "lengths"_a, "capacity"_a, WithoutGil());
  module.def(
      "verify_checkpoint", [](const std::filesystem::path& folder) { verify_checkpoint(folder); }, "folder"_a,
      WithoutGil());
  module.def("fused_path", &fused_path, "device"_a);
  bind_ranks(module);
  bind_model(module);
  bind_trainer(module);
  bind_operators(module);
}

}  // namespace burnish
