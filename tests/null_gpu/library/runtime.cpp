// The calls of the CUDA runtime that must do more than succeed.
#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <utility>
#include <vector>

#include "card.h"

using namespace null_gpu;

namespace {

template <class T, class Value>
cudaError_t answer(T* result, Value value) {
  if (result) *result = static_cast<T>(value);
  return cudaSuccess;
}

template <class Handle>
cudaError_t new_handle(Handle* result) {
  return answer(result, static_cast<void*>(new char));
}

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local std::vector<Configuration> configurations;

}  // namespace

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
  bool is_captured;
};

// What nvcc's generated code calls, to register and launch kernels.

EXPORTED void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

EXPORTED void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  card().name_kernel(kernel, name);
}

EXPORTED unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                              cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

EXPORTED cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                                cudaStream_t* stream) {
  const Configuration last = configurations.back();
  configurations.pop_back();
  *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes, *stream = last.stream;
  return cudaSuccess;
}

EXPORTED cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return answer(handle, kernel);
}

EXPORTED cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**,
                                      size_t shared_bytes, cudaStream_t stream) {
  return card().launch(kernel, grid, block, shared_bytes, stream);
}

EXPORTED cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**,
                                        size_t shared_bytes, cudaStream_t stream) {
  return card().launch(kernel, grid, block, shared_bytes, stream);
}

EXPORTED cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* kernel, void**) {
  return card().launch(kernel, c->gridDim, c->blockDim, c->dynamicSmemBytes, c->stream);
}

EXPORTED cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  // A card runs code built for the first of its generation, and CUB checks that there was such.
  const int capability = model().capability;
  attributes->ptxVersion = attributes->binaryVersion = capability == 89 ? 80 : capability;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->maxDynamicSharedSizeBytes = kDefaultSharedBytes;
  return cudaSuccess;
}

EXPORTED cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute which, int value) {
  const bool is_shared_bytes = which == cudaFuncAttributeMaxDynamicSharedMemorySize;
  return is_shared_bytes ? card().allow_shared_bytes(kernel, value) : cudaSuccess;
}

EXPORTED cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int,
                                                                   size_t) {
  return answer(blocks, 2);
}

EXPORTED cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                            const void*, int,
                                                                            size_t, unsigned) {
  return answer(blocks, 2);
}

// Errors, versions and devices.

EXPORTED cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
EXPORTED cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORTED const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  return (text = "null GPU error " + std::to_string(error)).c_str();
}

EXPORTED cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
EXPORTED cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, kCudaVersion); }
EXPORTED cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
EXPORTED cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
EXPORTED cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }

EXPORTED cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer(value, attribute(which));
}

EXPORTED cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  snprintf(p->name, sizeof p->name, "Null GPU sm_%d", model().capability);
  p->totalGlobalMem = kMemoryBytes;
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->regsPerBlock = p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  for (int axis = 0; axis < 3; ++axis) {
    p->maxThreadsDim[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
    p->maxGridSize[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
  }
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  p->unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
  return cudaSuccess;
}

EXPORTED cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                      unsigned long long,
                                                      cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  return answer(status,
                *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// Memory.

EXPORTED cudaError_t cudaMalloc(void** block, size_t bytes) {
  return answer(block, card().device_memory.allocate(bytes));
}

EXPORTED cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned) {
  return answer(block, card().pinned_memory.allocate(bytes));
}

EXPORTED cudaError_t cudaFree(void* block) {
  card().device_memory.free(block);
  return cudaSuccess;
}

EXPORTED cudaError_t cudaFreeHost(void* block) {
  card().pinned_memory.free(block);
  return cudaSuccess;
}

EXPORTED cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return cudaSuccess;
}

EXPORTED cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  *found = {};
  if (card().device_memory.contains(address)) found->type = cudaMemoryTypeDevice;
  if (card().pinned_memory.contains(address)) found->type = cudaMemoryTypeHost;
  found->devicePointer = found->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}

EXPORTED cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes,
                                     cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToHost) {
    card().count("transfers", kind == cudaMemcpyHostToDevice ? "to the card" : "to the host");
  } else {
    card().enqueue("memcpy", stream);
  }
  if (card().moves_data) {
    memmove(target, source, bytes);
  } else if (kind == cudaMemcpyHostToDevice) {
    card().remember_upload(target, source, bytes);
  } else if (kind == cudaMemcpyDeviceToHost) {
    card().recall_upload(target, source, bytes);
  }
  return cudaSuccess;
}

EXPORTED cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes,
                                cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, bytes, kind, nullptr);
  return card().wait("memcpy");
}

EXPORTED cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  Heap& memory = card().device_memory;
  if (bytes > 0 &&
      !(memory.contains(target) && memory.contains(static_cast<char*>(target) + bytes - 1))) {
    return fail(cudaErrorInvalidValue);
  }
  card().enqueue("memset", stream);
  if (card().moves_data) memset(target, value, bytes);
  return cudaSuccess;
}

// Streams, events and graphs.

EXPORTED cudaError_t cudaStreamSynchronize(cudaStream_t) { return card().wait("stream"); }
EXPORTED cudaError_t cudaDeviceSynchronize() { return card().wait("device"); }
EXPORTED cudaError_t cudaEventSynchronize(cudaEvent_t) { return card().wait("event"); }

EXPORTED cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

EXPORTED cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return new_handle(stream);
}

EXPORTED cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return new_handle(stream);
}

EXPORTED cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  card().is_capturing = true;
  card().capture_stream = stream;
  ++card().capture_id;
  return cudaSuccess;
}

EXPORTED cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  card().is_capturing = false;
  return new_handle(graph);
}

EXPORTED cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool is_active = card().is_capturing && stream == card().capture_stream;
  return answer(status, is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

EXPORTED cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                              unsigned long long* id, cudaGraph_t* graph,
                                              const cudaGraphNode_t** dependencies,
                                              const cudaGraphEdgeData**, size_t* count) {
  static char captured;
  answer(id, card().capture_id);
  answer(graph, static_cast<void*>(&captured));
  answer(dependencies, nullptr);
  answer(count, 0);
  return cudaStreamIsCapturing(stream, status);
}

EXPORTED cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  return answer(count, 1);
}

EXPORTED cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t,
                                                   unsigned long long) {
  return new_handle(runnable);
}

EXPORTED cudaError_t cudaEventCreate(cudaEvent_t* event) { return answer(event, new CUevent_st{}); }

EXPORTED cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

// Since kernels take no time, events measure the host.
EXPORTED cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->time = std::chrono::steady_clock::now();
  event->is_captured = card().is_capturing && stream == card().capture_stream;
  return cudaSuccess;
}

EXPORTED cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

EXPORTED cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const std::chrono::duration<float, std::milli> elapsed = end->time - start->time;
  return answer(milliseconds, elapsed.count());
}

EXPORTED cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const bool pulls_in_default_stream = card().is_capturing && !stream && event->is_captured;
  return pulls_in_default_stream ? fail(cudaErrorStreamCaptureImplicit) : cudaSuccess;
}
