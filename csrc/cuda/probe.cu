// Checks that this build has code for a device, and reports what the launch code plans with.
#include "cuda/launch.cuh"

namespace unihead::gpu {
namespace {

struct ProbeParams {
  UNIHEAD_KEYWORDS(
    Tensor<1> tensor;         // Any on the device, by which the launch finds it.
    OptionalTensor<1> facts;  // Two int32 on the host.
  )
};

__global__ void probe_kernel() {}

void probe(const ProbeParams& params, const Context& context) {
  enter(context);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe_kernel));
  if (!params.facts) return;
  // Not the card's own capability: a newer card may be running code that was compiled for sm_75.
  *params.facts.at<int>(0) = attributes.ptxVersion;
  check(cudaDeviceGetAttribute(params.facts.at<int>(1), cudaDevAttrMultiProcessorCount,
                               context.device));
}

const Kernel kProbe("probe", probe);

}  // namespace
}  // namespace unihead::gpu
