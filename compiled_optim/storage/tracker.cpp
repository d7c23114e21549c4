// The per-tensor bookkeeping of an ordinary step, in one visit to each tensor. See tracker.py.
// Whatever is unusual is only reported, and then dealt with in Python.
#include <Python.h>

#include <c10/core/TensorImpl.h>
#include <c10/core/UndefinedTensorImpl.h>

namespace {

// The head of torch's THPVariable, whose own header is slow to compile. `wraps` confirms it.
struct PythonTensor {
  PyObject_HEAD
  c10::TensorImpl* impl;
};

// Looked up each time, since torch.utils.swap_tensors exchanges it.
c10::TensorImpl* impl_of(PyObject* tensor) { return reinterpret_cast<PythonTensor*>(tensor)->impl; }

const c10::TensorImpl* grad_of(const c10::TensorImpl* tensor) {
  const auto* grad = *reinterpret_cast<c10::TensorImpl* const*>(&tensor->grad());
  return grad == c10::UndefinedTensorImpl::singleton() ? nullptr : grad;
}

// A hash of the device, dtype, sizes and strides, or 0 unless the memory simply holds the values.
uint64_t form_of(const c10::TensorImpl* tensor) {
  if (!(tensor->is_cpu() || tensor->is_cuda()) || tensor->layout() != c10::kStrided ||
      tensor->is_nested() || tensor->is_python_dispatch() || tensor->is_conj() ||
      tensor->is_neg() || tensor->_is_zerotensor() || !tensor->has_storage() ||
      !tensor->storage_initialized()) {
    return 0;
  }
  uint64_t hash = static_cast<uint64_t>(tensor->dtype().toScalarType()) + 1 +
                  (static_cast<uint64_t>(tensor->device().index() + 1) << 8);
  const auto sizes = tensor->sizes(), strides = tensor->strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    for (int64_t value : {sizes[dim], sizes[dim] > 1 ? strides[dim] : int64_t{0}}) {
      hash = (hash ^ (hash >> 29) ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15ull + 1;
    }
  }
  return hash | 1;
}

uint64_t address_of(const c10::TensorImpl* tensor) {
  return reinterpret_cast<uint64_t>(tensor->data());
}

// Each tensor's fields lie in several cache lines, and a step has usually evicted them.
constexpr Py_ssize_t kAhead = 4;

void prefetch(const c10::TensorImpl* tensor) {
  for (int line = 0; line < 3; ++line) {
    __builtin_prefetch(reinterpret_cast<const char*>(tensor) + 64 * line);
  }
}

struct Row {
  PyObject* param;
  // 0 for a parameter that has no buffers, and so must have no gradient.
  uint64_t form;
  // Where its two addresses go, in elements, and its mark: idle, aligned or misaligned.
  uint64_t *weight, *grad;
  uint8_t* mark;
  // The address bits that make it misaligned, and whether its state is.
  uint64_t low_bits, is_misaligned;
  // Kept alive while kernels run, as another thread may drop a gradient meanwhile.
  c10::StorageImpl* held[2];
};

enum Outcome { kUnusual, kUsual, kMoved };

void let_go(Row& row) {
  for (auto& storage : row.held) {
    if (storage) c10::raw::intrusive_ptr::decref(std::exchange(storage, nullptr));
  }
}

Outcome visit(Row& row) {
  let_go(row);
  const c10::TensorImpl *param = impl_of(row.param), *grad = grad_of(param);
  if (!row.form) return grad ? kUnusual : kUsual;
  if (!grad) {
    *row.mark = 0;
    return kUsual;
  }
  if (form_of(param) != row.form || form_of(grad) != row.form) return kUnusual;
  const uint64_t at = address_of(param), grad_at = address_of(grad), size = param->itemsize();
  if ((at | grad_at) & (size - 1)) return kUnusual;
  const int shift = __builtin_ctzll(size);
  const bool moved = std::exchange(*row.weight, at >> shift) != at >> shift;
  *row.grad = grad_at >> shift;
  *row.mark = 1 + (row.is_misaligned || ((at | grad_at) & row.low_bits));
  c10::raw::intrusive_ptr::incref(row.held[0] = param->unsafe_storage().unsafeGetStorageImpl());
  c10::raw::intrusive_ptr::incref(row.held[1] = grad->unsafe_storage().unsafeGetStorageImpl());
  return moved ? kMoved : kUsual;
}

}  // namespace

extern "C" int wraps(PyObject* tensor, const c10::TensorImpl* impl) {
  return impl_of(tensor) == impl;
}

// Writes each tensor's form and then, if asked, its address. Says whether all were as they stood.
extern "C" int describe(PyObject* tensors, uint64_t* cells, int with_addresses) try {
  int same = 1;
  const Py_ssize_t count = PyList_GET_SIZE(tensors);
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (index + 2 * kAhead < count) {
      __builtin_prefetch(PyList_GET_ITEM(tensors, index + 2 * kAhead));
      prefetch(impl_of(PyList_GET_ITEM(tensors, index + kAhead)));
    }
    const c10::TensorImpl* tensor = impl_of(PyList_GET_ITEM(tensors, index));
    const uint64_t form = form_of(tensor);
    same &= form && std::exchange(*cells, form) == form;
    ++cells;
    if (with_addresses) {
      const uint64_t address = form ? address_of(tensor) : 0;
      same &= std::exchange(*cells++, address) == address;
    }
  }
  return same;
} catch (...) {
  return 0;
}

// Whether the dict of dicts still holds just these objects, in the order of `objects_in`.
extern "C" int holds(PyObject* state, PyObject* objects) {
  if (!PyDict_Check(state)) return 0;
  Py_ssize_t seen = 0;
  const auto is_next = [&](PyObject* object) {
    return seen < PyList_GET_SIZE(objects) && PyList_GET_ITEM(objects, seen++) == object;
  };
  PyObject *param, *entry, *key, *value;
  for (Py_ssize_t outer = 0; PyDict_Next(state, &outer, &param, &entry);) {
    if (!PyDict_Check(entry)) continue;
    if (!is_next(param)) return 0;
    for (Py_ssize_t inner = 0; PyDict_Next(entry, &inner, &key, &value);) {
      if (!is_next(key) || !is_next(value)) return 0;
    }
  }
  return seen == PyList_GET_SIZE(objects);
}

extern "C" int take(Row* rows, int64_t count) try {
  Outcome outcome = kUsual;
  for (int64_t index = 0; index < count; ++index) {
    if (index + 2 * kAhead < count) {
      __builtin_prefetch(rows[index + 2 * kAhead].param);
      prefetch(impl_of(rows[index + kAhead].param));
    }
    const Outcome found = visit(rows[index]);
    if (found == kUnusual) return kUnusual;
    if (found == kMoved) outcome = kMoved;
  }
  return outcome;
} catch (...) {
  return kUnusual;
}

// Ends what `take` began. Kernels write by address, so autograd must be told of the change.
extern "C" void release(Row* rows, int64_t count, int was_written) {
  for (Row* row = rows; row < rows + count; ++row) {
    c10::TensorImpl* param = impl_of(row->param);
    if (was_written && row->held[0] && param->version_counter().enabled()) param->bump_version();
    let_go(*row);
  }
}
