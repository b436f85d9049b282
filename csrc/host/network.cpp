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

// extension/bindings/tensor_code.py fills this in, and keeps its objects alive.
struct TensorSetup {
  const Network* network;
  int (*to_dlpack)(PyObject*, DLTensor*);
  int64_t item_rows;  // The network's rows in x[i].
  PyObject *matches, *mode_count;
  PyObject *forward_ad, *level_name;  // Where to find the level of forward-mode AD.
  PyObject *empty, *layout_for;       // The second gives the first's arguments, for a length.
  PyObject* last_layout;              // A list of one item: what it gave for `last_length`.
  int64_t last_length;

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

  // Another thread may run during each call into Python, but not between them.
  PyObject* new_result(int64_t length) {
    if (length != last_length) {
      python::Reference made(
          PyObject_CallFunction(layout_for, "L", static_cast<long long>(length)));
      PyList_SetItem(last_layout, 0, made.release());
      last_length = length;
    }
    PyObject* const layout = PyList_GetItem(last_layout, 0);
    Py_IncRef(layout);
    return PyObject_CallObject(empty, python::Reference(layout));
  }
};

// Takes x, and returns the result, or None if x or the thread's state is not what it was set up
// for. It also gives None if the network fails, and leaves the op to say why.
PyObject* run_tensor(PyObject* items, PyObject* arguments) {
  return python::guarded([&] {
    auto& setup = *static_cast<TensorSetup*>(PyLong_AsVoidPtr(PyTuple_GetItem(items, 0)));
    if (!setup.accepts(arguments)) return python::none();
    const Network& network = *setup.network;
    const DLTensor x = setup.describe(PyTuple_GetItem(arguments, 0));
    const int64_t length = x.shape[0], rows = length * setup.item_rows;
    python::Reference y(setup.new_result(length));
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
