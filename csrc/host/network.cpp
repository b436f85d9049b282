// Runs a prepared network from Python, on a tensor or on the windows of a series.
#include "host/network_call.h"
#include "host/tensor_access.h"

namespace sensorserve::host {
namespace {

// extension/bindings/tensor_code.py fills this in, and keeps its objects alive.
struct TensorSetup : TensorAccess {
  const Network* network;
  int64_t item_rows;      // The network's rows in x[i].
  PyObject* layout_for;   // It gives the arguments of `empty`, for a length.
  PyObject* last_layout;  // A list of one item: what it gave for `last_length`.
  int64_t last_length;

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
    auto& setup = setup_in<TensorSetup>(items);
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
