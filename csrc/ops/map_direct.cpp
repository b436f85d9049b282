// Runs an elementwise formula on dense float32 CPU tensors, as a builtin function of Python's.
#ifndef USE_CUDA

#include <cstring>

#include "host/tensor_access.h"
#include "ops/backend.h"

namespace sensorserve::ops {
namespace {

// extension/bindings/tensor_code.py fills this in.
struct MapSetup : host::TensorAccess {
  int64_t formula, arity;
  PyObject* dtype;
  PyObject *has_function_mode, *is_profiling;  // Those must see the op.
};

PyObject* as_tuple(const int64_t* numbers, int count) {
  python::Reference tuple(PyTuple_New(count));
  for (int i = 0; i < count; ++i) {
    PyTuple_SetItem(tuple, i, python::Reference(PyLong_FromLongLong(numbers[i])).release());
  }
  return tuple.release();
}

// Returns the result, or None if the call needs the op.
PyObject* run_formula(PyObject* items, PyObject* arguments) {
  // The op asks for huge pages for a larger result, beside which its own cost is nothing.
  constexpr int64_t kTiny = 1 << 14, kLargest = 1 << 22;
  return python::guarded([&] {
    using python::Reference;
    const auto& setup = host::setup_in<MapSetup>(items);
    if (!setup.accepts(arguments) ||
        Py_IsTrue(Reference(PyObject_CallNoArgs(setup.has_function_mode))) ||
        Py_IsTrue(Reference(PyObject_CallNoArgs(setup.is_profiling)))) {
      return python::none();
    }
    const host::DLTensor first = setup.describe(PyTuple_GetItem(arguments, 0));
    Map job{static_cast<int>(setup.formula), false, {1, 1}};
    for (int j = 0; j < setup.arity; ++j) {  // The guard has compared their ranks.
      const host::DLTensor x = j ? setup.describe(PyTuple_GetItem(arguments, j)) : first;
      job.count = 1;
      for (int d = x.ndim - 1; d >= 0; job.count *= x.shape[d--]) {
        if (x.shape[d] != first.shape[d] || x.strides[d] != job.count) return python::none();
      }
      job.inputs[j].array = {x.values(), DType::f32};
    }
    if (job.count == 0 || job.count > kLargest) return python::none();
    const Reference sizes(as_tuple(first.shape, first.ndim));
    const Reference strides(as_tuple(first.strides, first.ndim));
    Reference y(PyObject_CallFunction(setup.empty, "OOO", static_cast<PyObject*>(sizes),
                                      static_cast<PyObject*>(strides), setup.dtype));
    job.output = {setup.describe(y).values(), DType::f32};
    const python::WithoutGil others_run(job.count > kTiny);
    Backend().run(job);
    return y.release();
  });
}

}  // namespace

SENSORSERVE_METHOD(run_formula, run_formula, python::kVarArgs);

// Returns the position in Maps of the formula with this name.
extern "C" __attribute__((visibility("default"))) int sensorserve_find_formula(const char* name) {
  int position = -1;
  each_direction([&](auto direction, int i) {
    if (std::strcmp(decltype(direction)::Formula::kName, name) == 0) position = i;
  });
  return position;
}

}  // namespace sensorserve::ops

#endif
