// What a builtin function needs to take CPU tensors and make one, without torch's dispatcher.
#pragma once

#include "host/python.h"

namespace sensorserve::host {

// DLPack's description of a tensor.
struct DLTensor {
  char* data;
  int32_t device_type, device_index, ndim;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  float* values() const { return reinterpret_cast<float*>(data + byte_offset); }
};

// extension/bindings/tensor_code.py fills this in, and keeps its objects alive.
struct TensorAccess {
  int (*to_dlpack)(PyObject*, DLTensor*);
  PyObject *matches, *mode_count;
  PyObject *forward_ad, *level_name;  // Where to find the level of forward-mode AD.
  PyObject* empty;                    // It takes sizes, strides and a dtype.

  bool accepts(PyObject* arguments) const {
    using python::Reference;
    return PyLong_AsLongLong(Reference(PyObject_CallNoArgs(mode_count))) == 0 &&
           PyLong_AsLongLong(Reference(PyObject_GetAttr(forward_ad, level_name))) < 0 &&
           Py_IsTrue(Reference(PyObject_CallObject(matches, arguments)));
  }

  DLTensor describe(PyObject* tensor) const {
    DLTensor described;
    if (to_dlpack(tensor, &described) != 0) throw python::Raised{};
    return described;
  }
};

// A builtin's own object is a tuple that starts with the address of its setup.
template <typename Setup>
Setup& setup_in(PyObject* items) {
  return *static_cast<Setup*>(PyLong_AsVoidPtr(PyTuple_GetItem(items, 0)));
}

}  // namespace sensorserve::host
