// How a kernel becomes callable from Python, without including a Python header.
//
// A kernel is a function of one parameter struct, and registers itself under a name:
//
//   const Kernel kForward("deform_conv_forward", forward);
//
// Python passes keywords, and the struct's `read` fills its fields from them. A kernel reports a
// failure by throwing.
#pragma once

#include <functional>
#include <vector>

#include "common/levels.h"
#include "common/tensor.h"

namespace unihead {

// Where a kernel runs.
struct Context {
  int threads;   // CPU: torch.get_num_threads().
  int device;    // CUDA: the tensors' device.
  void* stream;  // CUDA: PyTorch's current stream on it.
};

// One keyword's value, which converts to the type of the field that it initialises.
class Argument {
 public:
  Argument(const char* name, void* object) : name_(name), object_(object) {}

  operator bool() const;
  operator int() const;
  operator int64_t() const;
  operator double() const;
  operator PerLevel() const;  // From a list of integers.
  operator Levels() const;    // From [H0, W0, H1, W1, …].

  template <int Rank>
  operator Tensor<Rank>() const {
    Tensor<Rank> tensor{};
    read_tensor(Rank, tensor.data, tensor.dtype, tensor.size, tensor.stride);
    return tensor;
  }

 private:
  void read_tensor(int rank, void*& data, DType& dtype, int64_t* size, int64_t* stride) const;

  const char* name_;
  void* object_;
};

class Arguments {
 public:
  explicit Arguments(void* keywords) : keywords_(keywords) {}

  // A keyword that was not passed reads as None, which only a tensor accepts.
  Argument operator[](const char* name) const;

 private:
  void* keywords_;
};

class Kernel {
 public:
  // Reading the arguments needs Python's lock and running does not, so they are two steps.
  using Job = std::function<void(const Context&)>;

  template <class Params>
  Kernel(const char* name, void (*run)(const Params&, const Context&))
      : name(name), prepare([run](const Arguments& arguments) -> Job {
          return [run, params = Params::read(arguments)](const Context& context) {
            run(params, context);
          };
        }) {
    all().push_back(this);
  }

  static std::vector<const Kernel*>& all();

  const char* const name;
  const std::function<Job(const Arguments&)> prepare;
};

}  // namespace unihead
