// The calls of cuBLAS and cuDNN whose answers PyTorch reads. Handles and descriptors mean nothing
// here, so they are declared as plain pointers, and the libraries' headers are not needed.
#include <cstring>

#include "card.h"

namespace {

using Opaque = void*;
constexpr size_t kHeuristicResultBytes = 96;
constexpr int kFmaMath = 3;  // The only kind that PyTorch accepts where TF32 is forbidden.

// The layout of cudnnConvolutionFwdAlgoPerf_t, and of its two backward twins.
struct Algorithm {
  int id, status;
  float milliseconds;
  size_t workspace_bytes;
  int is_deterministic, math_type, reserved[3];
};

int offer_one(int* count, Algorithm* algorithm) {
  *count = 1;
  *algorithm = {.id = 1, .milliseconds = 1, .is_deterministic = 1, .math_type = kFmaMath};
  return 0;
}

template <class T>
int zero(T* answer) {
  *answer = 0;
  return 0;
}

}  // namespace

EXPORTED int cublasGetMathMode(Opaque, int* mode) { return zero(mode); }
EXPORTED int cublasGetPointerMode_v2(Opaque, int* mode) { return zero(mode); }

EXPORTED int cublasLtMatmulAlgoGetHeuristic(Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque,
                                            int, void* result, int* count) {
  memset(result, 0, kHeuristicResultBytes);
  *count = 1;
  return 0;
}

EXPORTED int cudnnGetConvolutionForwardAlgorithm_v7(Opaque, Opaque, Opaque, Opaque, Opaque, int,
                                                    int* count, Algorithm* algorithm) {
  return offer_one(count, algorithm);
}

EXPORTED int cudnnGetConvolutionBackwardDataAlgorithm_v7(Opaque, Opaque, Opaque, Opaque, Opaque,
                                                         int, int* count, Algorithm* algorithm) {
  return offer_one(count, algorithm);
}

EXPORTED int cudnnGetConvolutionBackwardFilterAlgorithm_v7(Opaque, Opaque, Opaque, Opaque, Opaque,
                                                           int, int* count, Algorithm* algorithm) {
  return offer_one(count, algorithm);
}

EXPORTED int cudnnGetConvolutionForwardWorkspaceSize(Opaque, Opaque, Opaque, Opaque, Opaque, int,
                                                     size_t* bytes) {
  return zero(bytes);
}

EXPORTED int cudnnGetConvolutionBackwardDataWorkspaceSize(Opaque, Opaque, Opaque, Opaque, Opaque,
                                                          int, size_t* bytes) {
  return zero(bytes);
}

EXPORTED int cudnnGetConvolutionBackwardFilterWorkspaceSize(Opaque, Opaque, Opaque, Opaque, Opaque,
                                                            int, size_t* bytes) {
  return zero(bytes);
}

EXPORTED int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Opaque, int, int, Opaque,
                                                                      Opaque, Opaque, Opaque,
                                                                      Opaque, size_t* bytes) {
  return zero(bytes);
}

EXPORTED int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Opaque, int, int, Opaque, Opaque,
                                                               Opaque, Opaque, Opaque, Opaque,
                                                               Opaque, size_t* bytes) {
  return zero(bytes);
}

EXPORTED int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Opaque, int, int, Opaque, Opaque,
                                                                  size_t* bytes) {
  return zero(bytes);
}
