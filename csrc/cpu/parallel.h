// Threads, their scratch memory, and the choice of element type.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <new>
#include <stdexcept>

#include "common/kernel.h"
#include "common/threads.h"

namespace unihead::cpu {

// Uninitialised memory that starts on a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}

  T* data() const { return data_.get(); }
  T& operator[](int64_t index) const { return data_.get()[index]; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

// Runs tasks 0 to count - 1. Each thread calls make_worker() once, which is the place to allocate
// scratch, and then worker(task) for each task that it takes. Which thread takes which task varies,
// so a repeatable result must not depend on that.
template <class MakeWorker>
void parallel_workers(const Context& context, int64_t count, MakeWorker make_worker) {
  if (count <= 0) return;
  std::atomic<int64_t> next{0};
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;
  auto work = [&] {
    try {
      if (int64_t task = next++; task < count) {
        auto worker = make_worker();
        for (; task < count; task = next++) worker(task);
      }
    } catch (...) {  // PyTorch may have another C++ runtime, which an exception cannot cross.
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  const auto body = [](int64_t, int64_t, void* state) noexcept {
    (*static_cast<decltype(work)*>(state))();
  };
  run_on_threads(count > 1 ? context.threads : 1, body, &work);
  if (failure) std::rethrow_exception(failure);
}

template <class Body>
void parallel_for(const Context& context, int64_t count, Body body) {
  parallel_workers(context, count, [&] { return body; });
}

// Calls body(float{}) or body(double{}). Python widens half-precision tensors beforehand.
template <class Body>
void with_real_type(DType dtype, Body body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::float64) return body(double{});
  throw std::invalid_argument("CPU kernels take float32 or float64");
}

}  // namespace unihead::cpu
