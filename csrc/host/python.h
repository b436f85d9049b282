// Makes C++ functions into Python's builtin functions, which cost a fraction of a ctypes call.
//
// It declares what it uses of Python 3.11's stable ABI, so the build needs none of Python's
// headers. The symbols are weak, so a library also loads in a process that has no Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <tuple>
#include <type_traits>
#include <utility>

#pragma GCC visibility push(default)
extern "C" {

struct PyObject;
struct PyThreadState;

struct Py_buffer {
  void* buf;
  PyObject* obj;
  intptr_t len, itemsize;
  int readonly, ndim;
  const char* format;
  intptr_t *shape, *strides, *suboffsets;
  void* internal;
};

struct PyMethodDef {
  const char* name;
  void* function;
  int flags;
  const char* doc;
};

[[gnu::weak]] extern PyObject* PyExc_TypeError;
[[gnu::weak]] void Py_IncRef(PyObject*);
[[gnu::weak]] void Py_DecRef(PyObject*);
[[gnu::weak]] int Py_IsNone(PyObject*);
[[gnu::weak]] int Py_IsTrue(PyObject*);
[[gnu::weak]] PyObject* Py_BuildValue(const char*, ...);
[[gnu::weak]] void PyBuffer_Release(Py_buffer*);
[[gnu::weak]] PyObject* PyErr_NoMemory();
[[gnu::weak]] PyObject* PyErr_Occurred();
[[gnu::weak]] void PyErr_SetString(PyObject*, const char*);
[[gnu::weak]] PyThreadState* PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(PyThreadState*);
[[gnu::weak]] PyObject* PyList_GetItem(PyObject*, intptr_t);
[[gnu::weak]] int PyList_SetItem(PyObject*, intptr_t, PyObject*);
[[gnu::weak]] long long PyLong_AsLongLong(PyObject*);
[[gnu::weak]] void* PyLong_AsVoidPtr(PyObject*);
[[gnu::weak]] PyObject* PyLong_FromLongLong(long long);
[[gnu::weak]] PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
[[gnu::weak]] PyObject* PyObject_CallNoArgs(PyObject*);
[[gnu::weak]] PyObject* PyObject_CallObject(PyObject*, PyObject*);
[[gnu::weak]] PyObject* PyObject_GetAttr(PyObject*, PyObject*);
[[gnu::weak]] int PyObject_GetBuffer(PyObject*, Py_buffer*, int);
[[gnu::weak]] PyObject* PySequence_GetItem(PyObject*, intptr_t);
[[gnu::weak]] intptr_t PySequence_Size(PyObject*);
[[gnu::weak]] PyObject* PyTuple_GetItem(PyObject*, intptr_t);
[[gnu::weak]] PyObject* PyTuple_New(intptr_t);
[[gnu::weak]] int PyTuple_SetItem(PyObject*, intptr_t, PyObject*);
}
#pragma GCC visibility pop

namespace sensorserve::python {

constexpr int kVarArgs = 0x1, kFastCall = 0x80;                                 // METH_*
constexpr int kDense = 0, kWritable = 0x1, kWithFormat = 0x4, kStrided = 0x18;  // PyBUF_*

// Thrown once Python's own exception is set.
struct Raised {};

// Owns the new reference that a function of Python's has returned, and throws if that failed.
class Reference {
 public:
  explicit Reference(PyObject* object) : object_(object) {
    if (!object) throw Raised{};
  }
  ~Reference() { Py_DecRef(object_); }
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;

  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

// Holds an object's memory in place, through the buffer protocol.
class Buffer {
 public:
  Buffer() = default;
  ~Buffer() {
    if (view_.obj) PyBuffer_Release(&view_);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  const Py_buffer& open(PyObject* object, int flags) {
    if (PyObject_GetBuffer(object, &view_, flags) != 0) throw Raised{};
    return view_;
  }
  int64_t bytes() const { return view_.len; }

 private:
  Py_buffer view_{};
};

// Lets other threads run Python for as long as it lives, if `wanted`.
class WithoutGil {
 public:
  explicit WithoutGil(bool wanted) : state_(wanted ? PyEval_SaveThread() : nullptr) {}
  ~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* const state_;
};

inline PyObject* none() { return Py_BuildValue(""); }

// Runs a builtin function's body, and turns what that throws into Python's exception.
template <typename Body>
PyObject* guarded(Body body) {
  try {
    return body();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

enum class Gil {
  released_if_large,  // By the size of its arguments.
  left_to_function,
};

// A parameter is an int64_t, a PyObject*, or any other pointer, which takes a dense buffer. Nothing
// here checks a buffer's type or size: extension/bindings does.
template <typename Parameter>
Parameter convert(PyObject* argument, Buffer& buffer) {
  if constexpr (std::is_same_v<Parameter, PyObject*>) {
    return argument;
  } else if constexpr (std::is_pointer_v<Parameter>) {
    constexpr bool kIsRead = std::is_const_v<std::remove_pointer_t<Parameter>>;
    return static_cast<Parameter>(buffer.open(argument, kIsRead ? kDense : kWritable).buf);
  } else {
    const int64_t value = PyLong_AsLongLong(argument);
    if (value == -1 && PyErr_Occurred()) throw Raised{};
    return value;
  }
}

template <auto kFunction, Gil kGil>
struct Builtin;

template <typename Result, typename... Parameters, Result (*kFunction)(Parameters...), Gil kGil>
struct Builtin<kFunction, kGil> {
  static PyObject* call(PyObject*, PyObject* const* arguments, intptr_t count) {
    if (count == sizeof...(Parameters)) {
      return guarded([&] { return run(arguments, std::index_sequence_for<Parameters...>{}); });
    }
    PyErr_SetString(PyExc_TypeError, "wrong number of arguments");
    return nullptr;
  }

  template <std::size_t... kIndices>
  static PyObject* run(PyObject* const* arguments, std::index_sequence<kIndices...>) {
    constexpr int64_t kSmallBytes = 4096;
    Buffer buffers[sizeof...(Parameters)];
    const std::tuple<Parameters...> values{
        convert<Parameters>(arguments[kIndices], buffers[kIndices])...};
    const auto work = [&] {
      const bool is_large = (buffers[kIndices].bytes() + ...) > kSmallBytes;
      const WithoutGil others_run(kGil == Gil::released_if_large && is_large);
      return std::apply(kFunction, values);
    };
    if constexpr (std::is_void_v<Result>) {
      work();
      return none();
    } else {
      return PyLong_FromLongLong(work());
    }
  }
};

}  // namespace sensorserve::python

// Exports `sensorserve_<name>`, from which extension/bindings/host_code.py makes the function.
#define SENSORSERVE_METHOD(name, function, flags)                                          \
  extern "C" __attribute__((visibility("default"))) const PyMethodDef sensorserve_##name { \
    #name, reinterpret_cast<void*>(function), flags, nullptr                               \
  }

#define SENSORSERVE_BUILTIN(name, gil) \
  SENSORSERVE_METHOD(name, (&python::Builtin<name, python::Gil::gil>::call), python::kFastCall)
