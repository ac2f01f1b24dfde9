// The left operand of the tensor-core convolution: bilinear samples, blended in float32 on their
// way into shared memory. Eight lanes gather the 128 bytes of each corner.
#pragma once

#include "deform_conv/cuda_tile.cuh"

namespace unihead::gpu {

// Produces the blended samples of a warp's `kRows` pixels.
//
// A warp has more lanes than pixels, so it locates `kAhead` steps at once, one sample in each lane.
// The lanes that hold a step publish it in shared memory when its turn comes.
template <class T, class Coordinate, class Tile>
class Sampler {
 public:
  __device__ __forceinline__ Sampler(const Gemm& gemm, Storage<T, Tile>& storage, int64_t image,
                                     int first_pixel)
      : gemm_(gemm),
        storage_(storage),
        input_(Axis<const T>::of(gemm.conv.input, 1, image)),
        pixel_(OutputPixel::at(gemm.conv.output_levels, first_pixel + located_row())),
        offsets_(Coordinates::of(gemm.conv.offset, 2, image, max(pixel_.token, 0))),
        masks_(Coordinates::of(gemm.conv.mask, 2, image, max(pixel_.token, 0))) {
#pragma unroll
    for (int turn = 1; turn < kAhead; ++turn) {
      if (turn <= own_turn()) located_.advance(gemm);
    }
    load_coordinates();
  }

  // Asks for the corners of the next step.
  __device__ __forceinline__ void request() {
    if (turn_ == 0) locate();
    __syncwarp();
    if (turn_ == own_turn()) {
      storage_.cells[located_row()] = cell_;
      storage_.shares[located_row()] = shares_;
    }
    __syncwarp();
    turn_ = (turn_ + 1) % kAhead;

    const int channel = requested_.own_channel(gemm_);
    requested_.advance(gemm_);
    const Axis<const T> rows = input_.beside(channel);
#pragma unroll
    for (int gather = 0; gather < Tile::kGathers; ++gather) {
      const Cell cell = storage_.cells[gathered_row(gather)];
      corners_[gather] = Corners<WideChunk<T>>::gather(rows, cell, channel >= 0);
    }
    // Last, so that nothing waits for these loads before it would wait for the corners.
    if (turn_ == 0) load_coordinates();
  }

  // Stores the step that was requested last.
  __device__ __forceinline__ void blend(SwizzledRows<T, Tile::kPixels>& samples) const {
#pragma unroll
    for (int gather = 0; gather < Tile::kGathers; ++gather) {
      const int row = gathered_row(gather);
      const Shares shares = storage_.shares[row];
      corners_[gather].blend_into(samples.chunk(row, threadIdx.x % kRowChunks), shares);
    }
  }

 private:
  using Coordinates = Axis<const Coordinate>;
  static constexpr int kRows = Tile::kGathers * kRowsPerWarp, kAhead = kWarpSize / kRows;

  __device__ __forceinline__ static int own_turn() { return threadIdx.x % kWarpSize / kRows; }
  __device__ __forceinline__ static int located_row() {
    return threadIdx.x / kWarpSize * kRows + threadIdx.x % kRows;
  }
  __device__ __forceinline__ static int gathered_row(int gather) {
    return threadIdx.x / kWarpSize * kRows + gather * kRowsPerWarp +
           threadIdx.x % kWarpSize / kRowChunks;
  }

  __device__ __forceinline__ void load_coordinates() {
    const DeformConvParams& conv = gemm_.conv;
    const int index = min(located_.group, conv.offset_groups - 1) * conv.taps() + located_.tap;
    dy_ = *offsets_.at(2 * index);
    dx_ = *offsets_.at(2 * index + 1);
    if (conv.mask) mask_ = *masks_.at(index);
  }

  __device__ __forceinline__ void locate() {
    const DeformConvParams& conv = gemm_.conv;
    const Bilinear<float> sample = conv.sample(pixel_.level, pixel_.row, pixel_.column,
                                               located_.tap, to_float(dy_), to_float(dx_));
    cell_ = Cell::of(sample, static_cast<int>(conv.input_levels.start[pixel_.level]),
                     conv.input_levels.width[pixel_.level]);
    shares_ = Shares::scaled(sample, conv.mask ? to_float(mask_) : 1);
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) located_.advance(gemm_);
  }

  const Gemm& gemm_;
  Storage<T, Tile>& storage_;
  const Axis<const T> input_;
  const OutputPixel pixel_;
  const Coordinates offsets_, masks_;
  Step located_;  // This lane's next, whose coordinates are on their way.
  Coordinate dy_, dx_, mask_ = {};
  Cell cell_;
  Shares shares_;
  unsigned turn_ = 0;
  Step requested_;
  Corners<WideChunk<T>> corners_[Tile::kGathers];
};

}  // namespace unihead::gpu
