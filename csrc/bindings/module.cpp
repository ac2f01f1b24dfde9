// The Python module `kernels`: one function for each registered kernel, and `signatures`, which
// lists their keywords. It is compiled once, and linked into the library of every target. Tensors
// are read through DLPack, so the binary does not depend on PyTorch's version.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "bindings/dlpack.h"
#include "common/kernel.h"
#include "common/threads.h"

namespace py = pybind11;

namespace unihead {
namespace {

// Set as the module loads. PyTorch keeps both for the life of the process.
PyTypeObject* tensor_type;
const dlpack::ExchangeApi* exchange_api;
int32_t (*torch_parallel_for)(int64_t first, int64_t last, int64_t grain, ThreadBody, void* state);

// A function of torch/csrc/stable/c/shim.h, from the library that PyTorch has already loaded.
uintptr_t stable_function(const char* name) {
#ifdef _WIN32
  const py::str library("torch_cpu.dll");
#else  // The search goes on through the libraries that this one needs.
  const py::object library = py::module_::import("torch._C").attr("__file__");
#endif
  const py::module_ ctypes = py::module_::import("ctypes");
  const py::object function = ctypes.attr("CDLL")(library).attr(name);
  return ctypes.attr("cast")(function, ctypes.attr("c_void_p")).attr("value").cast<uintptr_t>();
}

void find_torch() {
  const py::object type = py::module_::import("torch").attr("Tensor");
  const py::object capsule = type.attr("__dlpack_c_exchange_api__");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  exchange_api =
      static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
  if (!exchange_api) throw py::error_already_set();
  while (exchange_api && exchange_api->major_version != dlpack::kMajorVersion) {
    exchange_api = exchange_api->previous;
  }
  if (!exchange_api) throw py::import_error("this PyTorch does not offer version 1 of DLPack");
  torch_parallel_for =
      reinterpret_cast<decltype(torch_parallel_for)>(stable_function("torch_parallel_for"));
}

// What Python passed for one keyword. Calling it with a field stores it there.
struct Argument {
  const char* kernel;
  py::handle keyword, value;

  template <class Number>
  void operator()(Number* number) const {
    py::detail::make_caster<Number> caster;
    if (value.is_none() || !caster.load(value, /*convert=*/true)) {
      fail<py::type_error>("has {!r}, which is not a number that this kernel can hold", value);
    }
    *number = caster;
  }

  void operator()(PerLevel* numbers) const { numbers->count = read_per_level(numbers->value, 1); }

  void operator()(Levels* levels) const {  // From [H0, W0, H1, W1, …].
    int sizes[2 * kMaxLevels];
    levels->count = read_per_level(sizes, 2);
    for (int level = 0; level < levels->count; ++level) {
      const int64_t height = levels->height[level] = sizes[2 * level];
      const int64_t width = levels->width[level] = sizes[2 * level + 1];
      levels->start[level + 1] = levels->start[level] + height * width;
    }
  }

  void operator()(const TensorField& tensor) const {
    if (tensor.may_be_none && value.is_none()) return;
    if (!PyObject_TypeCheck(value.ptr(), tensor_type)) {
      fail<py::type_error>("is {!r}; expected a tensor", value);
    }
    dlpack::Tensor view;
    if (exchange_api->tensor_from_object(value.ptr(), &view) != 0) throw py::error_already_set();
    if (view.ndim != tensor.rank) {
      fail<py::value_error>("has {} axes; expected {}", view.ndim, tensor.rank);
    }
    *tensor.data = static_cast<char*>(view.data) + view.byte_offset;
    *tensor.dtype = translate(view.dtype);
    std::copy_n(view.shape, tensor.rank, tensor.size);
    std::copy_n(view.strides, tensor.rank, tensor.stride);
  }

  // Returns the number of levels.
  int read_per_level(int* numbers, int per_level) const {
    if (!PySequence_Check(value.ptr())) fail<py::type_error>("is {!r}; expected a list", value);
    const auto list = py::reinterpret_borrow<py::sequence>(value);
    const py::ssize_t count = list.size();
    if (count > per_level * kMaxLevels) {
      fail<py::value_error>("is too long: a launch takes at most {} levels", kMaxLevels);
    }
    if (count % per_level != 0) {
      fail<py::value_error>("has {} numbers; expected {} for each level", count, per_level);
    }
    for (int i = 0; i < count; ++i) Argument{kernel, keyword, py::object(list[i])}(&numbers[i]);
    return static_cast<int>(count) / per_level;
  }

  DType translate(dlpack::DataType type) const {
    using namespace dlpack;
    static constexpr std::pair<DataType, DType> kTypes[] = {
        {{kFloat, 32}, DType::float32},   {{kFloat, 16}, DType::float16},
        {{kBfloat, 16}, DType::bfloat16}, {{kFloat, 64}, DType::float64},
        {{kInt, 64}, DType::int64},       {{kInt, 32}, DType::int32},
        {{kUInt, 8}, DType::uint8}};
    for (const auto& [theirs, ours] : kTypes) {
      if (type == theirs) return ours;
    }
    fail<py::type_error>("is a tensor of {}, which no kernel takes", value.attr("dtype"));
  }

  template <class Error>
  [[noreturn]] void fail(const char* problem, const auto&... details) const {
    throw Error(py::str("{}: {} {}").format(kernel, keyword, py::str(problem).format(details...)));
  }
};

// As in "int", "Tensor[3]" for one of three axes, or "Tensor[3] | None".
py::str annotation(const Field& field) {
  if (const auto* tensor = std::get_if<TensorField>(&field)) {
    return py::str("Tensor[{}]{}").format(tensor->rank, tensor->may_be_none ? " | None" : "");
  }
  if (std::holds_alternative<bool*>(field)) return "bool";
  if (std::holds_alternative<double*>(field)) return "float";
  return std::get_if<int*>(&field) || std::get_if<int64_t*>(&field) ? "int" : "list[int]";
}

// A kernel as a Python function.
class Binding {
 public:
  explicit Binding(const Kernel& kernel) : kernel_(kernel) {
    // Python interns the keywords of a call too, so a look-up only compares addresses.
    const py::object intern = py::module_::import("sys").attr("intern");
    kernel.prepare([&](std::string_view keyword, Field field) {
      signature[keywords_.emplace_back(intern(keyword))] = annotation(field);
    });
  }

  void operator()(int threads, int device, uintptr_t stream, const py::dict& fields) const {
    if (fields.size() != keywords_.size()) refuse(fields);
    auto next = keywords_.begin();
    const auto read = [&](std::string_view, Field field) {
      const py::handle keyword = *next++, value = PyDict_GetItem(fields.ptr(), keyword.ptr());
      if (!value) refuse(fields);
      std::visit(Argument{kernel_.name, keyword, value}, field);
    };
    const Kernel::Job job = kernel_.prepare(std::cref(read));
    const py::gil_scoped_release unlocked;
    job({threads, device, reinterpret_cast<void*>(stream)});
  }

  const py::dict signature;

 private:
  // A misspelt keyword is both unknown and missing, and the two together show the mistake.
  [[noreturn]] void refuse(const py::dict& fields) const {
    py::list problems;
    for (const py::handle name : py::iter(fields)) {
      if (!signature.contains(name)) problems.append(py::str("unknown keyword {!r}").format(name));
    }
    for (const py::handle name : keywords_) {
      if (!fields.contains(name)) problems.append(py::str("missing keyword {!r}").format(name));
    }
    throw py::type_error(
        py::str("{}: {}").format(kernel_.name, py::str(", ").attr("join")(problems)));
  }

  const Kernel& kernel_;
  std::vector<py::object> keywords_;
};

thread_local TaskTimes* recording = nullptr;

// Calls `launch`, and returns a list of tasks' seconds for each parallel loop that it ran.
py::list time_tasks(const py::function& launch) {
  struct Recording {
    Recording() { recording = &times; }
    ~Recording() { recording = nullptr; }
    TaskTimes times;
  } own;
  launch();
  py::list loops;
  for (const auto& loop : own.times) {
    py::list tasks;
    for (const double seconds : loop) tasks.append(seconds);
    loops.append(tasks);
  }
  return loops;
}

}  // namespace

TaskTimes* task_times() { return recording; }

void run_on_threads(int count, ThreadBody body, void* state) {
  if (count == 1) return body(0, 1, state);
  if (torch_parallel_for(0, count, /*grain=*/1, body, state) != 0) {
    throw std::runtime_error("PyTorch could not start its threads");
  }
}

std::vector<const Kernel*>& Kernel::all() {
  static std::vector<const Kernel*> kernels;
  return kernels;
}

}  // namespace unihead

PYBIND11_MODULE(kernels, module) {
  unihead::find_torch();
  const py::dict signatures;
  for (const unihead::Kernel* kernel : unihead::Kernel::all()) {
    const unihead::Binding binding(*kernel);
    signatures[kernel->name] = binding.signature;
    module.def(kernel->name, binding);
  }
  module.attr("signatures") = signatures;
  module.def("time_tasks", unihead::time_tasks);
}
