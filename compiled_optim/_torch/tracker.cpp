// The per-tensor bookkeeping of an ordinary step, in one visit to each tensor. See
// engine/storage/tracker.py. Whatever is unusual is only reported, and then dealt with in Python.
#include <Python.h>

#include <c10/core/TensorImpl.h>
#include <c10/core/UndefinedTensorImpl.h>

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

namespace {

// The head of torch's THPVariable, whose own header is slow to compile. `functions` confirms it.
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

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15ull;
  return hash ^ (hash >> 32);
}

uint64_t mix(uint64_t hash, const void* address) {
  return mix(hash, reinterpret_cast<uint64_t>(address));
}

constexpr int64_t kAhead = 4;
// From this many tensors, a loop is worth sharing out among threads.
constexpr int64_t kMany = 512;

// Even a parallel region of one thread costs a small model a tenth of its bookkeeping.
template <typename Visit>
uint64_t sum_over(int64_t count, Visit visit) {
  uint64_t sum = 0;
  if (count < kMany) {
    for (int64_t index = 0; index < count; ++index) sum += visit(index);
  } else {
#pragma omp parallel for reduction(+ : sum)
    for (int64_t index = 0; index < count; ++index) sum += visit(index);
  }
  return sum;
}

void prefetch(const void* start, int lines) {
  for (int line = 0; line < lines; ++line) __builtin_prefetch((const char*)start + 64 * line);
}

// forms(tensors, with_addresses): a digest, or None if only Python can describe one of them.
PyObject* forms(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  PyObject** tensors = PySequence_Fast_ITEMS(arguments[0]);
  const int64_t count = PyList_GET_SIZE(arguments[0]);
  const bool with_addresses = arguments[1] == Py_True;
  std::atomic<bool> is_known = true;
  const uint64_t sum = sum_over(count, [&](int64_t index) -> uint64_t {
    // Each of these follows the pointer that the one before it has fetched.
    if (index + 6 * kAhead < count) {
      prefetch(&reinterpret_cast<PythonTensor*>(tensors[index + 6 * kAhead])->impl, 1);
      prefetch(impl_of(tensors[index + 4 * kAhead]), 4);
      prefetch(storage_of(impl_of(tensors[index + 2 * kAhead])), 1);
    }
    try {
      const c10::TensorImpl* tensor = impl_of(tensors[index]);
      const c10::StorageImpl* storage = with_addresses ? storage_of(tensor) : nullptr;
      if (const uint64_t digest = digest_of(tensor)) {
        return mix(mix(mix(1, index), digest), storage ? storage->data() : nullptr);
      }
    } catch (...) {
    }
    is_known = false;
    return 0;
  });
  return is_known ? PyLong_FromUnsignedLongLong(sum) : Py_NewRef(Py_None);
}

uint64_t mix_dict(uint64_t hash, PyObject* dict) {
#if PY_VERSION_HEX < 0x030E0000
  // Every change to any dict gives it a number that no other has had.
  return mix(hash, reinterpret_cast<PyDictObject*>(dict)->ma_version_tag);
#else
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) hash = mix(mix(hash, key), value);
  return hash;
#endif
}

uint64_t mix_contents(uint64_t hash, PyObject* container) {
  if (PyDict_Check(container)) return mix_dict(hash, container);
  if (PyList_Check(container) || PyTuple_Check(container)) {
    PyObject** items = PySequence_Fast_ITEMS(container);
    for (Py_ssize_t at = 0; at < Py_SIZE(container); ++at) hash = mix(hash, items[at]);
  }
  return mix(hash, 1);
}

// identities(containers): a digest of the objects that some dicts, lists and tuples hold. They are
// the items of a list, or the values of a dict, whose keys then count too.
PyObject* identities(PyObject*, PyObject* containers) {
  uint64_t hash = 1;
  if (PyList_Check(containers)) {
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(containers); ++index) {
      hash = mix_contents(hash, PyList_GET_ITEM(containers, index));
    }
  } else if (PyDict_Check(containers)) {
    // Each is visited some turns after it has been asked for.
    constexpr size_t kLag = 16;
    PyObject *key, *value, *waiting[kLag] = {};
    size_t count = 0;
    for (Py_ssize_t at = 0; PyDict_Next(containers, &at, &key, &value); ++count) {
      prefetch(value, 1);
      hash = mix(hash, key);
      if (auto* due = std::exchange(waiting[count % kLag], value)) hash = mix_contents(hash, due);
    }
    for (PyObject* due : waiting) hash = due ? mix_contents(hash, due) : hash;
  } else {
    return PyErr_Format(PyExc_TypeError, "optimizer.state must be a dict");
  }
  return PyLong_FromUnsignedLongLong(hash);
}

// referents(getters): what each weak reference or other callable returns, unless that is None.
PyObject* referents(PyObject*, PyObject* getters) {
  PyObject* found = PyList_New(0);
  for (Py_ssize_t index = 0; found && index < PyList_GET_SIZE(getters); ++index) {
    PyObject* object = PyObject_CallNoArgs(PyList_GET_ITEM(getters, index));
    if (!object || (object != Py_None && PyList_Append(found, object))) Py_CLEAR(found);
    Py_XDECREF(object);
  }
  return found;
}

struct Row {
  // Where its two addresses go, in elements, and its status: 1 if it has a gradient.
  uint64_t *weight, *grad;
  // Null for a parameter that has no buffers, and so must have no gradient.
  uint8_t* status;
  uint64_t form, digest;
  c10::StorageImpl* grad_storage;
};

// These are added up, over fewer than 2^32 tensors.
enum Outcome : uint64_t { kSame = 0, kChanged = 1, kUnusual = 1ull << 32 };

void prefetch_ahead(PyObject** params) {
  prefetch(params[5 * kAhead], 1);
  prefetch(impl_of(params[4 * kAhead]), 4);
  const c10::TensorImpl* near = impl_of(params[3 * kAhead]);
  prefetch(near->autograd_meta(), 1);
  prefetch(storage_of(near), 1);
  prefetch(*reinterpret_cast<const void* const*>(&near->version_counter()), 1);
  prefetch(grad_of(impl_of(params[2 * kAhead])), 4);
  if (const auto* grad = grad_of(impl_of(params[kAhead]))) prefetch(storage_of(grad), 1);
}

Outcome visit(c10::TensorImpl* param, Row& row) {
  const c10::TensorImpl* grad = grad_of(param);
  row.grad_storage = nullptr;
  if (!grad) return row.status && std::exchange(*row.status, 0) ? kChanged : kSame;
  if (!row.form) return kUnusual;
  if (const uint64_t digest = digest_of(param); !digest || digest != row.digest) {
    if (form_of(param) != row.form) return kUnusual;
    row.digest = digest;
  }
  if (form_of(grad) != row.form) return kUnusual;
  const uint64_t at = address_of(param), grad_at = address_of(grad), size = param->itemsize();
  if (((at | grad_at) & (size - 1)) || (!at && param->numel())) return kUnusual;
  const int shift = __builtin_ctzll(size);
  const bool has_moved = std::exchange(*row.weight, at >> shift) != at >> shift;
  *row.grad = grad_at >> shift;
  row.grad_storage = storage_of(grad);
  // Kernels write by address, so autograd must be told of the change.
  if (param->version_counter().enabled()) param->bump_version();
  return !std::exchange(*row.status, 1) | has_moved ? kChanged : kSame;
}

// The arguments of `enrol` and `take`: the parameters, and the address and number of the rows.
struct Table {
  explicit Table(PyObject* const* arguments)
      : params(PySequence_Fast_ITEMS(arguments[0])),
        rows(static_cast<Row*>(PyLong_AsVoidPtr(arguments[1]))),
        count(std::min(PyList_GET_SIZE(arguments[0]), PyLong_AsSsize_t(arguments[2]))) {}
  PyObject** params;
  Row* rows;
  int64_t count;
};

PyObject* enrol(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  const auto [params, rows, count] = Table(arguments);
  for (int64_t index = 0; index < count; ++index) {
    try {
      if (rows[index].status) rows[index].form = form_of(impl_of(params[index]));
    } catch (...) {
    }
  }
  Py_RETURN_NONE;
}

// Another thread may drop a gradient while kernels run.
using Held = std::vector<c10::intrusive_ptr<c10::StorageImpl>>;

void let_go(PyObject* capsule) { delete static_cast<Held*>(PyCapsule_GetPointer(capsule, nullptr)); }

PyObject* take(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  const Table table(arguments);
  const uint64_t found = sum_over(table.count, [&](int64_t index) -> uint64_t {
    try {
      if (index + 5 * kAhead < table.count) prefetch_ahead(table.params + index);
      return visit(impl_of(table.params[index]), table.rows[index]);
    } catch (...) {
      return kUnusual;
    }
  });
  if (found >= kUnusual) Py_RETURN_NONE;
  // On this thread, since counting a reference may need the GIL.
  auto* held = new Held;
  held->reserve(table.count);
  for (Row* row = table.rows; row < table.rows + table.count; ++row) {
    if (row + 2 * kAhead < table.rows + table.count) prefetch(row[2 * kAhead].grad_storage, 1);
    if (row->grad_storage) held->push_back(Held::value_type::reclaim_copy(row->grad_storage));
  }
  return Py_BuildValue("NO", PyCapsule_New(held, nullptr, let_go), found ? Py_True : Py_False);
}

// These are in gradients.cpp.
PyObject* enrol_gradients(PyObject*, PyObject* const*, Py_ssize_t);
PyObject* take_gradients(PyObject*, PyObject* const*, Py_ssize_t);

PyMethodDef methods[] = {{"forms", (PyCFunction)(void*)forms, METH_FASTCALL},
                         {"identities", identities, METH_O},
                         {"referents", referents, METH_O},
                         {"enrol", (PyCFunction)(void*)enrol, METH_FASTCALL},
                         {"take", (PyCFunction)(void*)take, METH_FASTCALL},
                         {"enrol_gradients", (PyCFunction)(void*)enrol_gradients, METH_FASTCALL},
                         {"take_gradients", (PyCFunction)(void*)take_gradients, METH_FASTCALL},
                         {}};

}  // namespace

// Built-in functions, since a call through ctypes costs as much as a visit to thirty tensors.
extern "C" PyObject* functions(PyObject* probe, const c10::TensorImpl* impl) {
  if (impl_of(probe) != impl) {
    return PyErr_Format(PyExc_RuntimeError, "this torch lays its tensors out in an unknown way");
  }
  PyObject* module = PyModule_New("tracker");
  if (module && PyModule_AddFunctions(module, methods)) Py_CLEAR(module);
  return module;
}
