// Deformable attention's forward pass. In each round, every lane of a team locates one sample, and
// the team then gathers those samples, 16 bytes of each corner in a lane.
#include "deform_attn/cuda_queries.cuh"

namespace unihead::gpu {
namespace {

struct ForwardParams {
  UNIHEAD_KEYWORDS(
    DeformAttnForwardParams attn;
    int threads;
    bool deep_prefetch;
  )
};

struct Forward {
  DeformAttnForwardParams attn;
  Window window;
  QueryGrid grid;
};

// `kInFlight` samples are requested at once. A full card hides latency with more warps instead,
// and needs the registers for those.
template <class Chunk, class Coordinate, bool kFused, int kInFlight>
__global__ void __launch_bounds__(kMaxQueryThreads, kInFlight == 1 ? 2 : 1)
    attn_forward_kernel(const __grid_constant__ Forward forward) {
  using T = typename Chunk::Element;
  const DeformAttnForwardParams& attn = forward.attn;
  const Team team(forward.grid.team_size);
  const LevelTable& table = LevelTable::load(attn);
  const Query query(attn, forward.grid, table, team);
  const Samples<Coordinate, kFused> samples(attn, forward.window, table, query, team);
  const int head_size = static_cast<int>(attn.value.size[3]);

  for (int pass = 0; pass < head_size; pass += team.size * Chunk::kSize) {
    const int channel = pass + team.lane * Chunk::kSize;
    const bool wanted = query.exists && channel < head_size;
    const Axis<const T> values = query.rows_of<T>(attn.value, channel);
    float sums[Chunk::kSize] = {};
    for (int round = 0; round < samples.count; round += team.size) {
      const AttnSample own = samples.locate(round + team.lane);
      const Shares own_shares = Shares::scaled(own.position, own.weight);
      const int count = min(team.size, samples.count - round);
#pragma unroll 1
      for (int first = 0; first < count; first += kInFlight) {
        Corners<Chunk> corners[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          corners[i] = Corners<Chunk>::gather(values, own.cell.from(first + i, team), wanted);
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          corners[i].add_to(sums, own_shares.from(first + i, team));
        }
      }
    }
    if (wanted)
      Chunk::store(attn.output.at<T>(query.image, query.index, query.head) + channel, sums);
  }
}

void forward(const ForwardParams& params, const Window& window, const Context& context) {
  const DeformAttnForwardParams& attn = params.attn;
  const bool wide = has_wide_rows(attn.value) && has_wide_rows(attn.output);
  with_chunk(attn.value.dtype, wide, [&]<class Chunk>() {
    const QueryGrid grid =
        QueryGrid::of(attn, params.threads, team_size<Chunk>(attn.value.size[3]));
    with_samples<typename Chunk::Element>(attn, [&]<class Coordinate, bool kFused>() {
      constexpr int kShallow = Chunk::kSize == 1 ? kMinTeam : 1;
      launch(params.deep_prefetch ? attn_forward_kernel<Chunk, Coordinate, kFused, kMinTeam>
                                  : attn_forward_kernel<Chunk, Coordinate, kFused, kShallow>,
             grid.grid(attn), Forward{attn, window, grid}, context);
    });
  });
}

const AttentionKernels<ForwardParams, forward> kForward("deform_attn_forward", "dcnv3_forward");

}  // namespace
}  // namespace unihead::gpu
