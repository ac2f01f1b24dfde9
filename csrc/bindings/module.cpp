// The Python module `kernels`: one function for each registered kernel. It is compiled once, and
// linked into the library of every target. Tensors are read through their Python attributes, so
// the binary does not depend on PyTorch's version.
#include <pybind11/pybind11.h>

#include <string>
#include <string_view>
#include <utility>

#include "common/kernel.h"

namespace py = pybind11;

namespace unihead {
namespace {

py::handle as_handle(void* object) { return static_cast<PyObject*>(object); }

template <class T>
T read_number(const char* name, void* object) {
  py::detail::make_caster<T> caster;
  if (as_handle(object).is_none() || !caster.load(as_handle(object), /*convert=*/true)) {
    throw py::type_error(py::str("{}: {!r} is not a number that this kernel can hold")
                             .format(name, as_handle(object)));
  }
  return caster;
}

DType parse_dtype(py::handle dtype) {
  static constexpr std::pair<std::string_view, DType> kNames[] = {
      {"torch.float32", DType::float32},   {"torch.float16", DType::float16},
      {"torch.bfloat16", DType::bfloat16}, {"torch.float64", DType::float64},
      {"torch.int64", DType::int64},       {"torch.int32", DType::int32},
      {"torch.uint8", DType::uint8}};
  const std::string text = py::str(dtype);
  for (const auto& [name, value] : kNames) {
    if (text == name) return value;
  }
  throw py::type_error("no kernel takes a tensor of " + text);
}

py::sequence read_per_level(const char* name, void* object, size_t numbers_per_level) {
  const auto numbers = as_handle(object).cast<py::sequence>();
  if (numbers.size() > numbers_per_level * kMaxLevels) {
    throw py::value_error(py::str("{}: a launch takes at most {} levels").format(name, kMaxLevels));
  }
  return numbers;
}

}  // namespace

Argument::operator bool() const { return read_number<bool>(name_, object_); }
Argument::operator int() const { return read_number<int>(name_, object_); }
Argument::operator int64_t() const { return read_number<int64_t>(name_, object_); }
Argument::operator double() const { return read_number<double>(name_, object_); }

Argument::operator PerLevel() const {
  PerLevel numbers{};
  for (py::object number : read_per_level(name_, object_, 1)) {
    numbers.value[numbers.count++] = read_number<int>(name_, number.ptr());
  }
  return numbers;
}

Argument::operator Levels() const {
  const py::sequence sizes = read_per_level(name_, object_, 2);
  Levels levels{};
  levels.count = static_cast<int>(sizes.size() / 2);
  for (int level = 0; level < levels.count; ++level) {
    levels.height[level] = read_number<int>(name_, sizes[2 * level].ptr());
    levels.width[level] = read_number<int>(name_, sizes[2 * level + 1].ptr());
    levels.start[level + 1] =
        levels.start[level] + int64_t{levels.height[level]} * levels.width[level];
  }
  return levels;
}

void Argument::read_tensor(int rank, void*& data, DType& dtype, int64_t* size,
                           int64_t* stride) const {
  const py::handle tensor = as_handle(object_);
  if (tensor.is_none()) return;
  const py::tuple sizes = tensor.attr("shape"), strides = tensor.attr("stride")();
  if (static_cast<int>(sizes.size()) != rank) {
    throw py::value_error(py::str("{}: expected {} axes, got {}").format(name_, rank, sizes));
  }
  data = reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
  dtype = parse_dtype(tensor.attr("dtype"));
  for (int axis = 0; axis < rank; ++axis) {
    size[axis] = sizes[axis].cast<int64_t>();
    stride[axis] = strides[axis].cast<int64_t>();
  }
}

Argument Arguments::operator[](const char* name) const {
  PyObject* value = PyDict_GetItemString(static_cast<PyObject*>(keywords_), name);
  return {name, value ? value : Py_None};
}

std::vector<const Kernel*>& Kernel::all() {
  static std::vector<const Kernel*> kernels;
  return kernels;
}

}  // namespace unihead

PYBIND11_MODULE(kernels, module) {
  for (const unihead::Kernel* kernel : unihead::Kernel::all()) {
    module.def(kernel->name, [kernel](int threads, int device, uintptr_t stream, py::dict fields) {
      const unihead::Kernel::Job job = kernel->prepare(unihead::Arguments(fields.ptr()));
      const py::gil_scoped_release unlocked;
      job({threads, device, reinterpret_cast<void*>(stream)});
    });
  }
}
