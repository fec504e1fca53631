// The GIL, for threads that may outlive the interpreter.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <stdexcept>
#include <thread>

namespace portackpt::python {

// Runs a call of Python's C API that may wait for the GIL. While the program exits, Python before
// 3.14 ends such a thread by unwinding its stack, which C++ answers with an abort. This parks the
// thread instead, as later Pythons do.
template <typename Call>
void parked_at_exit(const Call& call) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      while (!returned) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } guard;
  call();
  guard.returned = true;
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    parked_at_exit([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

class WithGil {
 public:
  WithGil() {
    // An interpreter that is being torn down takes no new threads.
    if (Py_IsInitialized() == 0 && PyGILState_GetThisThreadState() == nullptr) {
      throw std::runtime_error("Python is exiting");
    }
    parked_at_exit([&] { state_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() {
    parked_at_exit([&] { PyGILState_Release(state_); });
  }

 private:
  PyGILState_STATE state_{};
};

// An object that the core holds, and may drop without the GIL.
class Held {
 public:
  explicit Held(pybind11::object object) : object_(object.release()) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    try {
      const WithGil gil;
      parked_at_exit([&] { Py_DECREF(object_.ptr()); });
    } catch (const std::exception&) {
      // Python is exiting, and needs nothing back.
    }
  }
  pybind11::handle get() const { return object_; }

 private:
  pybind11::handle object_;
};

template <typename... Arguments>
pybind11::object call_python(pybind11::handle function, const Arguments&... arguments) {
  const pybind11::tuple packed = pybind11::make_tuple(arguments...);
  PyObject* result = nullptr;
  parked_at_exit([&] { result = PyObject_CallObject(function.ptr(), packed.ptr()); });
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

}  // namespace portackpt::python
