// How a kernel becomes callable from Python, without including a Python header.
//
// A kernel is a function of one parameter struct, and registers itself under a name:
//
//   const Kernel kForward("deform_conv_forward", forward);
//
// Python passes exactly the keywords that the struct declares: see keywords.h. A kernel reports a
// failure by throwing.
#pragma once

#include <functional>
#include <vector>

#include "common/keywords.h"
#include "common/levels.h"
#include "common/tensor.h"

namespace unihead {

// Where a kernel runs.
struct Context {
  int threads;                         // CPU: torch.get_num_threads().
  int device;                          // CUDA: the tensors' device.
  void* stream;                        // CUDA: PyTorch's current stream on it.
  mutable bool is_device_set = false;  // CUDA: see `enter`.
};

class Kernel {
 public:
  // Reading the arguments needs Python's lock and running does not, so they are two steps.
  using Job = std::function<void(const Context&)>;

  template <ParameterStruct Params>
  Kernel(const char* name, void (*run)(const Params&, const Context&))
      : name(name), prepare([run](const FieldReader& read) -> Job {
          return [run, params = read_keywords<Params>(read)](const Context& context) {
            run(params, context);
          };
        }) {
    static_assert(std::is_trivially_copyable_v<Params>);
    all().push_back(this);
  }

  static std::vector<const Kernel*>& all();

  const char* const name;
  const std::function<Job(const FieldReader&)> prepare;
};

}  // namespace unihead
