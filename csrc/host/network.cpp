// Runs a prepared network from Python, on a tensor or on the windows of a series.
#include "host/network_call.h"
#include "host/python.h"

namespace sensorserve::host {
namespace {

// DLPack's description of a tensor.
struct DLTensor {
  char* data;
  int32_t device_type, device_index, ndim;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  float* values() const { return reinterpret_cast<float*>(data + byte_offset); }
};

// Reads a tuple that extension/bindings/tensor_code.py has made.
class TensorSetup {
 public:
  enum Item { kNetwork, kDescribe, kItemRows, kMatches, kIdle, kEmpty, kSizes, kStrides, kDtype };

  explicit TensorSetup(PyObject* items) : items_(items) {}
  PyObject* operator[](Item item) const { return PyTuple_GetItem(items_, item); }

  bool accepts(PyObject* arguments) const {
    PyObject* const idle = (*this)[kIdle];  // Each function, followed by what it must return.
    for (intptr_t i = 0, count = PyTuple_Size(idle); i < count; i += 2) {
      const python::Reference state(PyObject_CallNoArgs(PyTuple_GetItem(idle, i)));
      const int same =
          PyObject_RichCompareBool(state, PyTuple_GetItem(idle, i + 1), python::kEqual);
      if (same < 0) throw python::Raised{};
      if (!same) return false;
    }
    return Py_IsTrue(python::Reference(PyObject_CallObject((*this)[kMatches], arguments)));
  }

  DLTensor describe(PyObject* tensor) const {
    using Describe = int (*)(PyObject*, DLTensor*);
    DLTensor described;
    if (reinterpret_cast<Describe>(PyLong_AsVoidPtr((*this)[kDescribe]))(tensor, &described) != 0) {
      throw python::Raised{};
    }
    return described;
  }

  PyObject* new_result(int64_t count) const {
    PyObject* const later_sizes = (*this)[kSizes];
    const intptr_t later = PyTuple_Size(later_sizes);
    const python::Reference sizes(PyTuple_New(1 + later));
    PyTuple_SetItem(sizes, 0, python::Reference(PyLong_FromLongLong(count)).release());
    for (intptr_t i = 0; i < later; ++i) {
      PyObject* const size = PyTuple_GetItem(later_sizes, i);
      Py_IncRef(size);
      PyTuple_SetItem(sizes, 1 + i, size);
    }
    const python::Reference layout(
        PyTuple_Pack(3, sizes.get(), (*this)[kStrides], (*this)[kDtype]));
    return PyObject_CallObject((*this)[kEmpty], layout);
  }

 private:
  PyObject* const items_;
};

// Takes x, and returns the result, or None if x or the thread's state is not what it was set up
// for. It also gives None if the network fails, and leaves the op to say why.
PyObject* run_tensor(PyObject* items, PyObject* arguments) {
  return python::guarded([&] {
    const TensorSetup setup(items);
    if (!setup.accepts(arguments)) return python::none();
    const auto& network = *static_cast<Network*>(PyLong_AsVoidPtr(setup[TensorSetup::kNetwork]));
    const DLTensor x = setup.describe(PyTuple_GetItem(arguments, 0));
    const int64_t count = x.shape[0];
    const int64_t rows = count * PyLong_AsLongLong(setup[TensorSetup::kItemRows]);
    python::Reference y(setup.new_result(count));
    const NetworkCall call{network.prepared, rows, x.values(), setup.describe(y).values()};
    const bool ran = (python::WithoutGil(rows > network.tiny_rows), network.run(&call));
    return ran ? y.release() : python::none();
  });
}

void run_windows(const Network* network, int64_t answers, int64_t window, const float* x,
                 const int64_t* first, const int64_t* last, float* y) {
  const SeriesCall call{network->prepared, answers, window, x, first, last, y};
  const python::WithoutGil others_run(answers > network->tiny_rows);
  if (!network->run_series(&call)) throw std::bad_alloc();
}

}  // namespace

SENSORSERVE_METHOD(run_tensor, run_tensor, python::kVarArgs);
SENSORSERVE_BUILTIN(run_windows, left_to_function);

}  // namespace sensorserve::host
