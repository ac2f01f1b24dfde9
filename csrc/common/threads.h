// PyTorch's own CPU threads, which bindings/module.cpp reaches through its stable C interface. The
// kernels link no OpenMP runtime, so a process never has two, and any compiler will do.
#pragma once

#include <cstdint>
#include <vector>

namespace unihead {

using ThreadBody = void (*)(int64_t first, int64_t last, void* state) noexcept;

// Deals [0, count) out among the threads, calls `body` with each share, and waits for them all.
void run_on_threads(int count, ThreadBody body, void* state);

// The seconds that each task took, for each parallel loop in turn.
using TaskTimes = std::vector<std::vector<double>>;

// Null, unless this thread is measuring how a kernel splits its work. It then runs every task.
TaskTimes* task_times();

}  // namespace unihead
