// The calls of the driver, which Triton and PyTorch's run-time compiler use. Its attributes and
// errors have the same numbers as the runtime's.
#include <cuda.h>

#include "card.h"

using namespace null_gpu;

namespace {

template <class T, class Value>
CUresult answer(T* result, Value value) {
  *result = static_cast<T>(value);
  return CUDA_SUCCESS;
}

char context;

}  // namespace

// NVRTC asks for these two to find the driver's cache of compiled code, and does without.
EXPORTED CUresult cuInit(unsigned) { return CUDA_ERROR_NO_DEVICE; }

EXPORTED CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_FOUND;
}

EXPORTED CUresult cuGetErrorString(CUresult error, const char** text) {
  return answer(text, cudaGetErrorString(cudaError_t(error)));
}

EXPORTED CUresult cuDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
EXPORTED CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
EXPORTED CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
EXPORTED CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current_device); }

EXPORTED CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer(value, attribute(cudaDeviceAttr(which)));
}

EXPORTED CUresult cuCtxGetCurrent(CUcontext* current) {
  return answer(current, static_cast<void*>(&context));
}

EXPORTED CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice) {
  return cuCtxGetCurrent(primary);
}

EXPORTED CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, 1);
}

EXPORTED CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return answer(module, static_cast<void*>(new char));
}

EXPORTED CUresult cuModuleLoad(CUmodule* module, const char*) {
  return cuModuleLoadData(module, nullptr);
}

EXPORTED CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  answer(kernel, static_cast<void*>(new char));
  card().name_kernel(*kernel, name);
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, 1024);
  return answer(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 64 : 0);
}

EXPORTED CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute which, int value) {
  if (which >= CU_FUNC_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
  return CUresult(cudaFuncSetAttribute(kernel, cudaFuncAttribute(which), value));
}

// Triton asks for each tensor's device pointer, and so refuses a tensor that is on the host.
EXPORTED CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  const bool is_on_card = card().device_memory.contains(reinterpret_cast<void*>(address));
  return is_on_card ? answer(static_cast<CUdeviceptr*>(value), address) : CUDA_ERROR_INVALID_VALUE;
}

EXPORTED CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, CUstream stream, void**,
                                 void**) {
  const dim3 grid(grid_x, grid_y, grid_z), block(block_x, block_y, block_z);
  return CUresult(card().launch(kernel, grid, block, shared_bytes, stream));
}

EXPORTED CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction kernel, void**, void**) {
  return cuLaunchKernel(kernel, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, nullptr, nullptr);
}
