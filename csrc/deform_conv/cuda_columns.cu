// Fills a part of the column matrix, for the shapes and types that the tensor-core kernel does not
// take. A team blends one sample, at most 128 bytes of channels at a time.
#include "deform_conv/cuda_columns.cuh"

namespace unihead::gpu {
namespace {

constexpr int kThreads = 256;

struct Fill {
  ColumnPart part;
  int team_size;
};

template <class Chunk, class Coordinate>
__global__ void __launch_bounds__(kThreads) conv_columns_kernel(const __grid_constant__ Fill fill) {
  using T = typename Chunk::Element;
  const ColumnPart& part = fill.part;
  const Team team(fill.team_size);
  const int index = static_cast<int>(team.index_in_grid());
  if (index >= part.planes() * part.samples()) return;

  const Plane plane = part.plane(index / part.samples());
  const ConvSample sample = part.locate<Coordinate>(plane, index % part.samples());
  const Shares shares = Shares::scaled(sample.position, sample.mask);
  const int channels = part.plane_channels();
#pragma unroll 1
  for (int own = team.lane * Chunk::kSize; own < channels; own += team.size * Chunk::kSize) {
    const int channel = plane.group * channels + own;
    Corners<Chunk>::gather(part.input_rows<T>(plane.image, channel), sample.cell, true)
        .blend_into(part.column_rows<T>(channel).at(sample.row), shares);
  }
}

void fill_columns(const ColumnPart& part, const Context& context) {
  part.require_indexable();
  with_chunk(part.columns.dtype, part.is_wide(), [&]<class Chunk>() {
    const int largest = Chunk::kSize == 1 ? kWarpSize : 128 / kChunkBytes;
    const Fill fill = {part, team_size<Chunk>(part.plane_channels(), largest)};
    const int64_t threads = int64_t{part.planes()} * part.samples() * fill.team_size;
    with_coordinate<typename Chunk::Element>(part.conv.offset.dtype, [&]<class Coordinate>() {
      launch(conv_columns_kernel<Chunk, Coordinate>, {ceil_div(threads, kThreads), kThreads}, fill,
             context);
    });
  });
}

const Kernel kColumns("deform_conv_columns", fill_columns);

}  // namespace
}  // namespace unihead::gpu
