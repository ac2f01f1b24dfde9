#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Device device;

namespace {

constexpr size_t kStackBytes = 64 * 1024;

// swapcontext makes a system call for each switch, so it only starts a fiber. These builtins, which
// save a few registers, do the rest. `noipa` tells the compiler that a switch may change anything.
using Continuation = void* [5];

[[gnu::noipa]] void jump(Continuation to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_to(Continuation to, Continuation from) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

struct Copy {
  void* to;
  std::array<char, 16> bytes;
  int group;
};

enum class Stop { finished, at_block_barrier, at_warp_instruction };

struct Fiber {
  Continuation continuation;
  std::unique_ptr<char[]> stack;
  Stop stop;
  WarpInstruction instruction;
  void* operands;
  std::vector<Copy> copies;
  int open_group;
};

std::vector<std::unique_ptr<Fiber>> fibers;  // Kept from grid to grid.
Fiber* current = nullptr;                    // Null while the scheduler runs.
Continuation scheduler;
const std::function<void()>* kernel_body;
const char* fault_reason;
char* shared_begin;
size_t shared_size;

void stop_at(Stop stop) {
  current->stop = stop;
  switch_to(scheduler, current->continuation);
}

void fiber_main() {
  for (;;) {
    stop_at(Stop::finished);
    (*kernel_body)();
  }
}

[[gnu::noipa]] void add_fiber() {
  current = fibers.emplace_back(std::make_unique<Fiber>()).get();
  current->stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = current->stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
  current = nullptr;
}

unsigned in_order(unsigned index, unsigned count) {
  return device.reverse ? count - 1 - index : index;
}

Stop run_warp(unsigned first_thread) {
  const Fiber& leader = *fibers[first_thread];
  for (;;) {
    for (unsigned turn = 0; turn < kLanes && !fault_reason; ++turn) {
      threadIdx.x = first_thread + in_order(turn, kLanes);
      current = fibers[threadIdx.x].get();
      switch_to(current->continuation, scheduler);
    }
    current = nullptr;
    void* operands[kLanes];
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      const Fiber& fiber = *fibers[first_thread + lane];
      const bool at_instruction = fiber.stop == Stop::at_warp_instruction;
      if (fiber.stop != leader.stop ||
          (at_instruction && fiber.instruction != leader.instruction)) {
        fault("the lanes of a warp disagree at a barrier or a warp-wide instruction");
      }
      operands[lane] = fiber.operands;
    }
    if (fault_reason || leader.stop != Stop::at_warp_instruction) return leader.stop;
    if (leader.instruction) leader.instruction(operands);
  }
}

void run_block() {
  std::memset(shared_begin, kPoison, shared_size);
  const unsigned warps = blockDim.x / kLanes;
  for (unsigned waiting = warps; waiting > 0 && !fault_reason;) {
    waiting = 0;
    for (unsigned turn = 0; turn < warps; ++turn) {
      waiting += run_warp(in_order(turn, warps) * kLanes) == Stop::at_block_barrier;
    }
    if (waiting > 0 && waiting < warps) fault("only some warps reach __syncthreads");
  }
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    if (!fibers[thread]->copies.empty()) fault("a thread ends with a copy in flight");
  }
}

}  // namespace

const char* run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
                     const std::function<void()>& kernel) {
  static std::mutex one_grid_at_a_time;
  const std::lock_guard lock(one_grid_at_a_time);
  if (blocks == 0 || threads == 0 || threads > 1024 || threads % kLanes != 0) {
    return "a grid needs blocks, and a block 1 to 32 whole warps";
  }
  while (fibers.size() < threads) add_fiber();

  // Exactly as large as asked, so that AddressSanitizer sees an overrun.
  void* shared = nullptr;
  if (posix_memalign(&shared, 128, std::max<size_t>(shared_bytes, 1)) != 0) return "out of memory";
  shared_begin = static_cast<char*>(shared);
  shared_size = shared_bytes;
  kernel_body = &kernel;
  fault_reason = nullptr;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (unsigned turn = 0; turn < blocks && !fault_reason; ++turn) {
    blockIdx.x = in_order(turn, blocks);
    run_block();
  }
  std::free(shared);
  if (fault_reason) fibers.clear();  // They stopped in the middle of the kernel.
  return fault_reason;
}

void fault(const char* reason) {
  if (!fault_reason) fault_reason = reason;
  if (current) stop_at(Stop::finished);
}

void* shared_memory(size_t bytes) {
  check_shared(shared_begin, bytes);
  return shared_begin;
}

void check_shared(const void* address, size_t bytes) {
  const char* begin = static_cast<const char*>(address);
  if (begin < shared_begin || begin + bytes > shared_begin + shared_size) {
    fault("an access outside the block's shared memory");
  }
}

void check_aligned(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) fault("misaligned address");
}

void sync_block() { stop_at(Stop::at_block_barrier); }

void sync_warp(WarpInstruction instruction, void* operands) {
  current->instruction = instruction;
  current->operands = operands;
  stop_at(Stop::at_warp_instruction);
}

void start_copy(void* to, const void* sixteen_bytes) {
  Copy copy = {to, {}, current->open_group};
  std::memcpy(copy.bytes.data(), sixteen_bytes, copy.bytes.size());
  std::memset(to, kPoison, copy.bytes.size());
  current->copies.push_back(copy);
}

void commit_copies() { ++current->open_group; }

void wait_for_copies(int pending_groups) {
  std::erase_if(current->copies, [&](const Copy& copy) {
    const bool is_due = copy.group < current->open_group - pending_groups;
    if (is_due) std::memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
    return is_due;
  });
}

}  // namespace emulator
