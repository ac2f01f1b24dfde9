// Threads, their scratch memory, and the choice of element type.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <new>
#include <stdexcept>

#include "common/kernel.h"
#include "common/threads.h"
#include "cpu/range.h"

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
  int64_t end = count;
  auto work = [&] {
    try {
      if (int64_t task = next++; task < end) {
        auto worker = make_worker();
        for (; task < end; task = next++) worker(task);
      }
    } catch (...) {  // PyTorch may have another C++ runtime, which an exception cannot cross.
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  const auto body = [](int64_t, int64_t, void* state) noexcept {
    (*static_cast<decltype(work)*>(state))();
  };
  if (TaskTimes* const times = task_times()) {
    std::vector<double>& seconds = times->emplace_back();
    for (end = 1; end <= count; ++end) {  // Each with a new worker, as on a thread of its own.
      const auto start = std::chrono::steady_clock::now();
      next = end - 1;
      run_on_threads(1, body, &work);
      seconds.push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  } else {
    run_on_threads(count > 1 ? context.threads : 1, body, &work);
  }
  if (failure) std::rethrow_exception(failure);
}

template <class Body>
void parallel_for(const Context& context, int64_t count, Body body) {
  parallel_workers(context, count, [&] { return body; });
}

// For items too small to be tasks: calls body(range) for even shares of [0, count).
template <class Body>
void parallel_shares(const Context& context, int64_t count, Body body) {
  const int64_t tasks = std::min<int64_t>(count, 4 * context.threads);
  parallel_for(context, tasks, [&](int64_t task) { body(Range::share(task, tasks, count)); });
}

// Calls body(float{}) or body(double{}). Python widens half-precision tensors beforehand.
template <class Body>
void with_real_type(DType dtype, Body body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::float64) return body(double{});
  throw std::invalid_argument("CPU kernels take float32 or float64");
}

}  // namespace unihead::cpu
