// The per-tensor bookkeeping of an ordinary CPU step, in one visit to each tensor.
// See roll_call.py. Whatever is unusual is only reported, and then dealt with in Python.
#include <Python.h>

#include <ATen/core/TensorBase.h>

#include <cstring>

namespace {

struct Row {
  c10::TensorImpl* param;
  // Both null for a parameter without buffers; `home` alone for one whose gradient is not copied.
  c10::TensorImpl* weight;
  c10::TensorImpl* home;
  // Noted once from those two, which a step then has no need to touch.
  const void* address;
  uint64_t form;
  void* home_address;
  uint64_t home_form;
};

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
  const auto& grad = reinterpret_cast<const at::TensorBase&>(row.param->grad());
  present = grad.defined();
  if (!row.weight) return !present;
  if (!row.form || form_of(row.param) != row.form || row.param->data() != row.address) return false;
  if (!present) return true;
  const c10::TensorImpl* source = grad.unsafeGetTensorImpl();
  const uint64_t form = form_of(source);
  if (!form || (row.home && form != row.home_form)) return false;
  if (row.home && source->numel()) {
    std::memcpy(row.home_address, source->data(), source->numel() * source->itemsize());
  }
  if (!row.param->is_inference()) row.param->bump_version();
  return true;
}

}  // namespace

extern "C" void enrol(Row* rows, int64_t count) {
  for (Row* row = rows; row < rows + count; ++row) {
    if (row->weight && (row->form = form_of(row->weight))) row->address = row->weight->data();
    if (row->home && (row->home_form = form_of(row->home))) {
      row->home_address = row->home->mutable_data();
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

// Whether the entries of `state`, a dict of dicts, hold just the objects in the list `values`.
extern "C" int holds(PyObject* state, PyObject* values) {
  if (!PyDict_Check(state)) return 0;
  PyObject *entry, *value;
  Py_ssize_t seen = 0;
  for (Py_ssize_t outer = 0; PyDict_Next(state, &outer, nullptr, &entry);) {
    if (!PyDict_Check(entry)) continue;
    for (Py_ssize_t inner = 0; PyDict_Next(entry, &inner, nullptr, &value); ++seen) {
      if (seen == PyList_GET_SIZE(values) || PyList_GET_ITEM(values, seen) != value) return 0;
    }
  }
  return seen == PyList_GET_SIZE(values);
}
