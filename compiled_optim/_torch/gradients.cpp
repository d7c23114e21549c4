// The bookkeeping of a rule that rewrites gradients; see engine/gradient_rule.py. This is built as
// the end of tracker.cpp. It must take only what `_readable_gradients` there would.
namespace {

struct GradientRow {
  // Where its gradient's address goes, in elements, and its status. Null for a frozen parameter.
  uint64_t* grad;
  uint8_t* status;
  uint64_t form;
};

// enrol_gradients(params, rows)
PyObject* enrol_gradients(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  auto* rows = static_cast<GradientRow*>(PyLong_AsVoidPtr(arguments[1]));
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(arguments[0]); ++index) {
    if (rows[index].status) rows[index].form = form_of(impl_of(PyList_GET_ITEM(arguments[0], index)));
  }
  Py_RETURN_NONE;
}

// Tensor and Parameter, but no subclass of them, which may have ways of its own.
bool has_plain_type(PyObject* tensor) {
  static const auto types = [] {
    PyObject* module = PyImport_ImportModule("torch.nn.parameter");
    auto* parameter = reinterpret_cast<PyTypeObject*>(PyObject_GetAttrString(module, "Parameter"));
    return std::pair(parameter, parameter->tp_base);
  }();
  return Py_TYPE(tensor) == types.first || Py_TYPE(tensor) == types.second;
}

using Extent = std::pair<uint64_t, uint64_t>;

// Note where the parameter's gradient lies, if it has one. False if the row cannot take it.
bool note_gradient(PyObject* tensor, GradientRow& row, std::vector<Extent>& extents) {
  if (!has_plain_type(tensor)) return false;
  const c10::TensorImpl *param = impl_of(tensor), *grad = grad_of(param);
  if (!row.status) return !grad && !param->requires_grad();
  if (!param->requires_grad() || form_of(param) != row.form) return false;
  *row.status = grad != nullptr;
  if (!grad) return true;
  if (form_of(grad) != row.form || grad->requires_grad() || !grad->version_counter().enabled()) {
    return false;
  }
  const uint64_t at = address_of(grad), size = grad->itemsize();
  if ((at & (size - 1)) || (!at && grad->numel())) return false;
  *row.grad = at >> __builtin_ctzll(size);
  extents.emplace_back(at, at + size * grad->numel());
  return true;
}

// take_gradients(params, rows): what keeps the gradients' memory alive, or None.
PyObject* take_gradients(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  PyObject** params = PySequence_Fast_ITEMS(arguments[0]);
  const int64_t count = PyList_GET_SIZE(arguments[0]);
  auto* rows = static_cast<GradientRow*>(PyLong_AsVoidPtr(arguments[1]));
  std::vector<Extent> extents;
  extents.reserve(count);
  try {
    for (int64_t index = 0; index < count; ++index) {
      if (!note_gradient(params[index], rows[index], extents)) Py_RETURN_NONE;
    }
  } catch (...) {
    Py_RETURN_NONE;
  }
  // Two gradients in the same memory would be written at once.
  std::sort(extents.begin(), extents.end());
  const auto overlap = [](const Extent& one, const Extent& next) { return next.first < one.second; };
  if (extents.empty() || std::adjacent_find(extents.begin(), extents.end(), overlap) != extents.end()) {
    Py_RETURN_NONE;
  }
  auto* held = new Held;
  held->reserve(extents.size());
  for (int64_t index = 0; index < count; ++index) {
    if (auto* grad = const_cast<c10::TensorImpl*>(grad_of(impl_of(params[index])))) {
      grad->bump_version();
      held->push_back(Held::value_type::reclaim_copy(storage_of(grad)));
    }
  }
  return PyCapsule_New(held, nullptr, let_go);
}

}  // namespace
