// The card that the runtime's and the driver's stand-ins share. Its memory is the host's, and its
// kernels do nothing, but each launch is checked against a real card's limits, and counted.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <string>
#include <unordered_map>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace null_gpu {

inline constexpr int kCudaVersion = 13000;
inline constexpr int kDefaultSharedBytes = 48 * 1024;
inline constexpr size_t kMemoryBytes = size_t{80} << 30;

struct Model {
  int capability, multiprocessors, most_shared_bytes;
};

// The one that NULL_GPU_CAPABILITY names.
const Model& model();
int attribute(cudaDeviceAttr which);

// Pages are mapped lazily, so a tensor that nothing touches costs nothing.
class Heap {
 public:
  void* allocate(size_t bytes);
  void free(void* block);
  bool contains(const void* address);

 private:
  std::mutex mutex_;
  std::map<const char*, size_t> blocks_;
};

class Card {
 public:
  Heap device_memory, pinned_memory;
  bool moves_data = false;  // Whether copies and memsets happen. They would spoil a timing.
  bool is_capturing = false;
  cudaStream_t capture_stream = nullptr;
  unsigned long long capture_id = 0;

  void name_kernel(const void* kernel, const std::string& name);
  cudaError_t allow_shared_bytes(const void* kernel, int bytes);
  cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                     cudaStream_t stream);
  // Work that a stream runs, and that a capture on another stream would silently leave out.
  void enqueue(const std::string& name, cudaStream_t stream);
  cudaError_t wait(const char* name);
  // While no data moves, a small table still reads back as it was uploaded, since code takes sizes
  // from such tables. All else reads as zeros.
  void remember_upload(const void* target, const void* source, size_t bytes);
  void recall_upload(void* target, const void* source, size_t bytes);

  void count(const char* kind, const std::string& name);
  // A line of "kind<tab>name<tab>count" for all that was counted since the last call.
  std::string take_counts();

 private:
  struct Kernel {
    std::string name = "unknown";
    int shared_bytes = kDefaultSharedBytes;
  };

  std::mutex mutex_;
  std::unordered_map<const void*, Kernel> kernels_;
  std::unordered_map<std::string, long> counts_;
  std::unordered_map<const void*, std::string> uploads_;
};

Card& card();

// Remembers an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
extern thread_local cudaError_t last_error;
extern thread_local int current_device;

}  // namespace null_gpu
