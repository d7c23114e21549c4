// The per-tensor bookkeeping of an ordinary step, in one visit to each tensor. See tracker.py.
// Whatever is unusual is only reported, and then dealt with in Python.
#include <Python.h>

#include <c10/core/TensorImpl.h>
#include <c10/core/UndefinedTensorImpl.h>

#include <algorithm>
#include <cstring>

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

c10::StorageImpl* storage_of(const c10::TensorImpl* tensor) {
  return tensor->unsafe_storage().unsafeGetStorageImpl();
}

uint64_t address_of(const c10::TensorImpl* tensor) {
  return reinterpret_cast<uint64_t>(tensor->data());
}

// A digest of the bytes that hold a tensor's sizes, strides, offset, dtype and flags. For one and
// the same tensor it stands in for `form_of`, at a fraction of the cost.
uint64_t digest_of(const c10::TensorImpl* tensor) {
  const auto* own = reinterpret_cast<const uint64_t*>(tensor);
  const auto* end = reinterpret_cast<const uint64_t*>(tensor + 1);
  if (tensor->is_python_dispatch() || tensor->is_nested()) return 0;
  // The number of dimensions comes before their sizes, unless they are too many to be inside.
  const auto* word = reinterpret_cast<const uint64_t*>(tensor->sizes().data()) - 1;
  if (word < own || word >= end) return form_of(tensor);
  uint64_t digest = 0;
  for (; word < end; ++word) digest = digest * 0x100000001B3ull + *word;
  return digest;
}

// A tensor as it was last seen. Knowing where its parts were lets their loads overlap.
struct Seen {
  c10::TensorImpl* impl;
  const c10::StorageImpl* storage;
  uint64_t digest, address;
};

constexpr int64_t kAhead = 4;
// From this many tensors, a loop is worth sharing out among threads.
constexpr int64_t kMany = 512;

void prefetch(const void* start, int lines) {
  for (int line = 0; line < lines; ++line) __builtin_prefetch((const char*)start + 64 * line);
}

void prefetch(PyObject* tensor, const Seen& seen) {
  prefetch(&reinterpret_cast<PythonTensor*>(tensor)->impl, 1);
  prefetch(seen.impl, 4);
  prefetch(seen.storage, 1);
}

Seen look_at(PyObject* object) {
  c10::TensorImpl* tensor = impl_of(object);
  const c10::StorageImpl* storage = storage_of(tensor);
  const uint64_t address = storage ? reinterpret_cast<uint64_t>(storage->data()) : 0;
  return {tensor, storage, digest_of(tensor), address};
}

struct Row {
  PyObject* param;
  // 0 for a parameter that has no buffers, and so must have no gradient.
  uint64_t form;
  // Where its two addresses go, in elements, and its status: idle, aligned or misaligned.
  uint64_t *weight, *grad;
  uint8_t* status;
  // The address bits that make it misaligned, and whether its state is.
  uint64_t low_bits, is_misaligned;
  // Kept alive, as another thread may drop a tensor while kernels run.
  c10::StorageImpl *weight_storage, *grad_storage, *held_weight, *held_grad;
  uint64_t digest;
};

enum Outcome { kUnusual, kUsual, kMoved };

void hold(c10::StorageImpl*& held, c10::StorageImpl* storage) {
  if (storage == held) return;
  if (storage) c10::raw::intrusive_ptr::incref(storage);
  if (auto* old = std::exchange(held, storage)) c10::raw::intrusive_ptr::decref(old);
}

// Each of these follows the pointer that the one before it has fetched.
void prefetch_ahead(const Row* row) {
  prefetch(row[5 * kAhead].param, 1);
  prefetch(impl_of(row[4 * kAhead].param), 4);
  const c10::TensorImpl* near = impl_of(row[3 * kAhead].param);
  prefetch(near->autograd_meta(), 1);
  prefetch(storage_of(near), 1);
  prefetch(*reinterpret_cast<const void* const*>(&near->version_counter()), 1);
  prefetch(grad_of(impl_of(row[2 * kAhead].param)), 4);
  if (const auto* grad = grad_of(impl_of(row[kAhead].param))) prefetch(storage_of(grad), 1);
}

Outcome visit(Row& row) {
  c10::TensorImpl* param = impl_of(row.param);
  const c10::TensorImpl* grad = grad_of(param);
  if (!row.form) return grad ? kUnusual : kUsual;
  if (!grad) {
    *row.status = 0;
    row.weight_storage = row.grad_storage = nullptr;
    return kUsual;
  }
  if (const uint64_t digest = digest_of(param); !digest || digest != row.digest) {
    if (form_of(param) != row.form) return kUnusual;
    row.digest = digest;
  }
  if (form_of(grad) != row.form) return kUnusual;
  const uint64_t at = address_of(param), grad_at = address_of(grad), size = param->itemsize();
  if (((at | grad_at) & (size - 1)) || (!at && param->numel())) return kUnusual;
  const int shift = __builtin_ctzll(size);
  const bool moved = std::exchange(*row.weight, at >> shift) != at >> shift;
  *row.grad = grad_at >> shift;
  *row.status = 1 + (row.is_misaligned || ((at | grad_at) & row.low_bits));
  row.weight_storage = storage_of(param);
  row.grad_storage = storage_of(grad);
  // Kernels write by address, so autograd must be told of the change.
  if (param->version_counter().enabled()) param->bump_version();
  return moved ? kMoved : kUsual;
}

bool is_same_dict(PyObject* dict, PyObject** expected, uint64_t& version) {
#if PY_VERSION_HEX < 0x030E0000
  // Every change to any dict gives it a number that no other has had.
  const uint64_t now = reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
  const uint64_t now = 0;
#endif
  if (now && now == version) return true;
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
    if (*expected++ != key || *expected++ != value) return false;
  }
  version = now;
  return true;
}

}  // namespace

extern "C" int wraps(PyObject* tensor, const c10::TensorImpl* impl) {
  return impl_of(tensor) == impl;
}

// Notes how the tensors are now, and says whether they were so before.
extern "C" int recognise(PyObject* tensors, Seen* seen, int64_t with_addresses) {
  int same = 1;
  const int64_t count = PyList_GET_SIZE(tensors);
#pragma omp parallel for reduction(& : same) if (count >= kMany)
  for (int64_t index = 0; index < count; ++index) {
    if (const int64_t ahead = index + 2 * kAhead; ahead < count) {
      prefetch(PyList_GET_ITEM(tensors, ahead), seen[ahead]);
    }
    try {
      const Seen now = look_at(PyList_GET_ITEM(tensors, index));
      Seen& before = seen[index];
      same &= now.digest && now.digest == before.digest &&
              (!with_addresses || now.address == before.address);
      if (std::memcmp(&before, &now, sizeof now)) before = now;
    } catch (...) {
      same = 0;
    }
  }
  return same;
}

// Whether the lists and dicts hold just `objects`, as `contents_of` in watch.py lists them.
extern "C" int holds(PyObject* containers, PyObject* objects, uint64_t* versions) {
  PyObject** next = PySequence_Fast_ITEMS(objects);
  PyObject** const end = next + PyList_GET_SIZE(objects);
  const int64_t count = PyList_GET_SIZE(containers);
  for (int64_t index = 0; index < count; ++index) {
    if (index + 2 * kAhead < count) prefetch(PyList_GET_ITEM(containers, index + 2 * kAhead), 1);
    PyObject* container = PyList_GET_ITEM(containers, index);
    const bool is_list = PyList_Check(container);
    if (!is_list && !PyDict_Check(container)) return 0;
    const int64_t length = is_list ? PyList_GET_SIZE(container) : 2 * PyDict_GET_SIZE(container);
    if (length >= end - next || next[length] != end[-1]) return 0;
    if (is_list) {
      if (!std::equal(next, next + length, PySequence_Fast_ITEMS(container))) return 0;
    } else if (!is_same_dict(container, next, versions[index])) {
      return 0;
    }
    next += length + 1;
  }
  return next == end;
}

extern "C" int enrol(Row* rows, int64_t count) try {
  for (Row* row = rows; row < rows + count; ++row) {
    if (row->status && !(row->form = form_of(impl_of(row->param)))) return 0;
  }
  return 1;
} catch (...) {
  return 0;
}

extern "C" int take(Row* rows, int64_t count) {
  int is_usual = 1, have_moved = 0;
#pragma omp parallel for reduction(& : is_usual) reduction(| : have_moved) if (count >= kMany)
  for (int64_t index = 0; index < count; ++index) {
    try {
      if (index + 5 * kAhead < count) prefetch_ahead(rows + index);
      const Outcome found = visit(rows[index]);
      is_usual &= found != kUnusual;
      have_moved |= found == kMoved;
    } catch (...) {
      is_usual = 0;
    }
  }
  if (!is_usual) return kUnusual;
  // On this thread, since counting a reference may need the GIL.
  for (int64_t index = 0; index < count; ++index) {
    if (index + 2 * kAhead < count) prefetch(rows[index + 2 * kAhead].grad_storage, 1);
    hold(rows[index].held_weight, rows[index].weight_storage);
    hold(rows[index].held_grad, rows[index].grad_storage);
  }
  return have_moved ? kMoved : kUsual;
}

extern "C" void release(Row* rows, int64_t count, int64_t with_weights) {
  for (int64_t index = 0; index < count; ++index) {
    if (index + 2 * kAhead < count) prefetch(rows[index + 2 * kAhead].held_grad, 1);
    hold(rows[index].held_grad, nullptr);
    if (with_weights) hold(rows[index].held_weight, nullptr);
  }
}
