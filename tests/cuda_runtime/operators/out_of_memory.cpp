// With values, every ATen operator passes through Python, so running out of memory reaches the engine as a
// Python exception. This turns it back into the C++ exception that the engine would catch on a real GPU.

#define Py_LIMITED_API 0x030B0000
#include <ATen/core/dispatch/Dispatcher.h>
#include <Python.h>
#include <torch/library.h>

namespace {

/// values.py turns this key on. It comes before Python's.
constexpr auto key = c10::DispatchKey::TESTING_ONLY_GenericMode;

PyObject* out_of_memory_type = nullptr;

bool take_out_of_memory_error() {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool matches = PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(out_of_memory_type) != 0;
  if (matches) PyErr_Clear();
  PyGILState_Release(state);
  return matches;
}

void restore_out_of_memory(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  try {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
  } catch (const std::exception&) {
    TORCH_CHECK_WITH(OutOfMemoryError, !take_out_of_memory_error(), "CUDA out of memory.");
    throw;
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<restore_out_of_memory>());
}

extern "C" void stand_in_set_out_of_memory_type(PyObject* type) {
  out_of_memory_type = type;
}
