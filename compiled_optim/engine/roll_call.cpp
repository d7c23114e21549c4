// The per-tensor bookkeeping of an ordinary CPU step, in one visit to each tensor.
// See roll_call.py. Whatever is unusual is only reported, and then dealt with in Python.
#include <Python.h>

#include <ATen/core/TensorBase.h>

#include <cstring>

namespace {

// The head of torch's THPVariable, whose own header is slow to compile. `wraps` confirms it.
struct PythonTensor {
  PyObject_HEAD
  c10::TensorImpl* impl;
};

// Looked up each time, since torch.utils.swap_tensors exchanges it.
c10::TensorImpl* impl_of(PyObject* tensor) { return reinterpret_cast<PythonTensor*>(tensor)->impl; }

struct Row {
  PyObject* param;
  // Whether the parameter has buffers, and whether its gradient is copied to one.
  uint64_t has_weight, has_home;
  const void* address;
  uint64_t form;
  void* home_address;
  uint64_t home_form;
};

const void* address_of(const c10::TensorImpl* tensor) {
  return tensor->has_storage() && tensor->storage_initialized() ? tensor->data() : nullptr;
}

// A hash of the dtype, sizes and strides, or 0 unless the tensor is plain CPU memory.
uint64_t form_of(const c10::TensorImpl* tensor) {
  if (!tensor->is_cpu() || tensor->layout() != c10::kStrided || tensor->is_nested() ||
      tensor->is_python_dispatch() || tensor->is_conj() || tensor->is_neg() ||
      !tensor->has_storage() || !tensor->storage_initialized()) {
    return 0;
  }
  uint64_t hash = static_cast<uint64_t>(tensor->dtype().toScalarType()) + 1;
  const auto sizes = tensor->sizes(), strides = tensor->strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    for (int64_t value : {sizes[dim], sizes[dim] > 1 ? strides[dim] : int64_t{0}}) {
      hash = (hash ^ (hash >> 29) ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15ull + 1;
    }
  }
  return hash | 1;
}

bool answers(const Row& row, bool& present) {
  c10::TensorImpl* param = impl_of(row.param);
  const auto& grad = reinterpret_cast<const at::TensorBase&>(param->grad());
  present = grad.defined();
  if (!row.has_weight) return !present;
  if (!row.form || form_of(param) != row.form || param->data() != row.address) return false;
  if (!present) return true;
  const c10::TensorImpl* source = grad.unsafeGetTensorImpl();
  const uint64_t form = form_of(source);
  if (!form || (row.has_home && form != row.home_form)) return false;
  if (row.has_home && source->numel()) {
    std::memcpy(row.home_address, source->data(), source->numel() * source->itemsize());
  }
  if (!param->is_inference()) param->bump_version();
  return true;
}

}  // namespace

extern "C" int wraps(PyObject* tensor, const c10::TensorImpl* impl) {
  return impl_of(tensor) == impl;
}

// `tensors` is a list of (parameter, its weight or None, its gradient's home or None).
extern "C" void enrol(Row* rows, PyObject* tensors) {
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(tensors); ++index) {
    PyObject* item = PyList_GET_ITEM(tensors, index);
    PyObject *weight = PyTuple_GET_ITEM(item, 1), *home = PyTuple_GET_ITEM(item, 2);
    Row& row = rows[index] = {PyTuple_GET_ITEM(item, 0), weight != Py_None, home != Py_None};
    if (row.has_weight && (row.form = form_of(impl_of(weight)))) {
      row.address = impl_of(weight)->data();
    }
    if (row.has_home && (row.home_form = form_of(impl_of(home)))) {
      row.home_address = impl_of(home)->mutable_data();
    }
  }
}

extern "C" int take(const Row* rows, int64_t count, bool* present) {
  int usual = 1;
#pragma omp parallel for reduction(& : usual) schedule(dynamic, 32) if (count > 32)
  for (int64_t index = 0; index < count; ++index) {
    usual &= answers(rows[index], present[index]);
  }
  return usual;
}

// As `state_holds` in state.py. `state` is a dict of dicts, and the next two are lists.
extern "C" int holds(PyObject* state, PyObject* values, PyObject* windows, const void** addresses) {
  if (!PyDict_Check(state)) return 0;
  int in_place = 1;
  const Py_ssize_t count = PyList_GET_SIZE(windows);
#pragma omp parallel for reduction(& : in_place) if (count > 256)
  for (Py_ssize_t index = 0; index < count; ++index) {
    in_place &= address_of(impl_of(PyList_GET_ITEM(windows, index))) == addresses[index];
  }
  PyObject *entry, *value;
  Py_ssize_t seen = 0;
  for (Py_ssize_t outer = 0; PyDict_Next(state, &outer, nullptr, &entry);) {
    if (!PyDict_Check(entry)) continue;
    for (Py_ssize_t inner = 0; PyDict_Next(entry, &inner, nullptr, &value); ++seen) {
      if (seen == PyList_GET_SIZE(values) || PyList_GET_ITEM(values, seen) != value) return 0;
    }
  }
  return in_place && seen == PyList_GET_SIZE(values);
}
