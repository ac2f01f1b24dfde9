#include "card.h"

#include <sys/mman.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace null_gpu {

thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_device = 0;

cudaError_t fail(cudaError_t error) { return last_error = error; }

const Model& model() {
  static const Model chosen = [] {
    // A T4, an A100, an RTX 4090, an H100, a B200 and an RTX 5090.
    constexpr Model kModels[] = {{75, 40, 65536},   {80, 108, 166912},  {89, 128, 101376},
                                 {90, 132, 232448}, {100, 148, 232448}, {120, 170, 101376}};
    const char* wanted = getenv("NULL_GPU_CAPABILITY");
    for (const Model& known : kModels) {
      if (wanted && atoi(wanted) == known.capability) return known;
    }
    fputs("null GPU: NULL_GPU_CAPABILITY names no card that is modelled\n", stderr);
    abort();
  }();
  return chosen;
}

int attribute(cudaDeviceAttr which) {
  static const std::map<cudaDeviceAttr, int> kAttributes = {
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxBlockDimX, 1024},
      {cudaDevAttrMaxBlockDimY, 1024},
      {cudaDevAttrMaxBlockDimZ, 64},
      {cudaDevAttrMaxGridDimX, INT_MAX},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxGridDimZ, 65535},
      {cudaDevAttrMaxSharedMemoryPerBlock, kDefaultSharedBytes},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
      {cudaDevAttrClockRate, 1980000},
      {cudaDevAttrMultiProcessorCount, model().multiprocessors},
      {cudaDevAttrMemoryClockRate, 2619000},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrL2CacheSize, 50 << 20},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrComputeCapabilityMajor, model().capability / 10},
      {cudaDevAttrComputeCapabilityMinor, model().capability % 10},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, model().most_shared_bytes + 1024},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, model().most_shared_bytes},
      {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
      {cudaDevAttrUnifiedAddressing, 1},
      {cudaDevAttrReservedSharedMemoryPerBlock, 1024}};
  const auto found = kAttributes.find(which);
  return found == kAttributes.end() ? 0 : found->second;
}

void* Heap::allocate(size_t bytes) {
  bytes = std::max(bytes, size_t{1});
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  const std::lock_guard lock(mutex_);
  blocks_[static_cast<char*>(block)] = bytes;
  return block;
}

void Heap::free(void* block) {
  const std::lock_guard lock(mutex_);
  if (const auto node = blocks_.extract(static_cast<char*>(block))) munmap(block, node.mapped());
}

bool Heap::contains(const void* address) {
  const std::lock_guard lock(mutex_);
  auto after = blocks_.upper_bound(static_cast<const char*>(address));
  if (after == blocks_.begin()) return false;
  const auto [start, bytes] = *--after;
  return address < start + bytes;
}

// Never destroyed, since libraries unregister their kernels as the process ends.
Card& card() {
  static Card* const only = new Card;
  return *only;
}

void Card::name_kernel(const void* kernel, const std::string& name) {
  const std::lock_guard lock(mutex_);
  kernels_[kernel].name = name.substr(0, 200);
}

cudaError_t Card::allow_shared_bytes(const void* kernel, int bytes) {
  if (bytes > model().most_shared_bytes) return fail(cudaErrorInvalidValue);
  const std::lock_guard lock(mutex_);
  kernels_[kernel].shared_bytes = std::max(bytes, kDefaultSharedBytes);
  return cudaSuccess;
}

cudaError_t Card::launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                         cudaStream_t stream) {
  const Kernel known = (std::lock_guard(mutex_), kernels_[kernel]);
  const auto within = [](size_t count, size_t most) { return count >= 1 && count <= most; };
  const size_t threads = size_t{block.x} * block.y * block.z;
  if (!within(grid.x, INT_MAX) || !within(grid.y, 65535) || !within(grid.z, 65535) ||
      !within(threads, 1024) || shared_bytes > static_cast<size_t>(known.shared_bytes)) {
    fprintf(stderr, "null GPU: %s cannot run with grid %u,%u,%u, %zu threads, %zu shared bytes\n",
            known.name.c_str(), grid.x, grid.y, grid.z, threads, shared_bytes);
    return fail(cudaErrorInvalidConfiguration);
  }
  enqueue(known.name, stream);
  return cudaSuccess;
}

void Card::enqueue(const std::string& name, cudaStream_t stream) {
  if (is_capturing && stream != capture_stream) count("uncaptured", name);
  count("launches", name);
}

cudaError_t Card::wait(const char* name) {
  count("waits", name);
  return is_capturing ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

void Card::remember_upload(const void* target, const void* source, size_t bytes) {
  // No scalars: a later result would often take the address and size of one that was freed.
  if (bytes < 16 || bytes > 1024) return;
  const std::lock_guard lock(mutex_);
  uploads_[target].assign(static_cast<const char*>(source), bytes);
}

void Card::recall_upload(void* target, const void* source, size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = uploads_.find(source);
  if (found != uploads_.end() && found->second.size() == bytes) {
    memcpy(target, found->second.data(), bytes);
  } else {
    memset(target, 0, bytes);
  }
}

void Card::count(const char* kind, const std::string& name) {
  const std::lock_guard lock(mutex_);
  ++counts_[kind + ('\t' + name)];
}

std::string Card::take_counts() {
  const std::lock_guard lock(mutex_);
  std::string lines;
  for (const auto& [key, count] : counts_) lines += key + '\t' + std::to_string(count) + '\n';
  counts_.clear();
  return lines;
}

// For Python, and for the generated stubs.

EXPORTED void null_gpu_move_data(bool enabled) { card().moves_data = enabled; }

EXPORTED void null_gpu_count_launch(const char* name) { card().count("launches", name); }

EXPORTED void null_gpu_count_wait(const char* name) { card().count("waits", name); }

EXPORTED const char* null_gpu_take_counts() {
  static std::string lines;
  return (lines = card().take_counts()).c_str();
}

}  // namespace null_gpu
