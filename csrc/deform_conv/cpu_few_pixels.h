// The forward pass when the weights outnumber the samples, so that packing them would cost the
// most. The product is turned around: the weights are read in place, one number at a time, and
// the vectors run across the pixels of all images.
//
// For a few planes at a time, the threads first gather its samples as (channel and tap) × pixel, in
// the order that the weight has them. Then each multiplies those by some outputs' weights.
#pragma once

#include "deform_conv/cpu_tile.h"
#include "deform_conv/cpu_weights.h"

namespace unihead::cpu {

template <class T>
class FewPixels {
 public:
  static bool suits(const ConvSizes& sizes, int taps) {
    // A packed copy of more than this would be newly mapped memory on every call.
    const bool is_huge = sizes.outputs * sizes.group_channels * taps * sizeof(T) >= (32 << 20);
    const int64_t most_pixels = is_huge ? 8 * sizes.group_outputs : 2 * sizes.group_outputs / 3;
    return sizes.group_channels >= kLanes<T> && sizes.batch * sizes.pixels <= most_pixels;
  }

  FewPixels(const DeformConvForwardParams& p, const Planes<T>& planes)
      : p_(p),
        planes_(planes),
        sizes_(p),
        pixels_(round_up(sizes_.batch * sizes_.pixels, kLanes<T>)),
        stride_(pixels_ | kLanes<T>),  // An odd number of vectors spreads rows over the cache.
        planes_at_once_(
            std::min(planes.count, ceil_div(kBlockNumbers, planes.width * p.taps() * stride_))),
        samples_(planes_at_once_ * planes.width * p.taps() * stride_),
        sums_(sizes_.outputs * stride_) {}

  void convolve(const Context& context) const {
    parallel_for(context, ceil_div(sizes_.outputs, kBlockOutputs), [&](int64_t task) {
      const Range outputs = Range::block(task, kBlockOutputs, sizes_.outputs);
      for (int64_t output = outputs.begin; output < outputs.end; ++output) {
        std::fill_n(&sums_[output * stride_], pixels_, p_.bias ? *p_.bias.at<T>(output) : T(0));
      }
    });
    Range{0, planes_.count}.for_each_block(planes_at_once_, [&](Range planes) {
      const Range block{planes_.channels_of(planes.begin).begin,
                        planes_.channels_of(planes.end - 1).end};
      gather(planes, block, context);
      multiply(block, context);
    });
    const int64_t blocks = ceil_div(sizes_.outputs, kBlockOutputs);
    parallel_for(context, sizes_.batch * blocks, [&](int64_t task) {
      const int64_t image = task / blocks;
      const Range outputs = Range::block(task % blocks, kBlockOutputs, sizes_.outputs);
      TokenWindow{p_.output, image, {0, sizes_.pixels}, outputs}.write<T>(
          {&sums_[outputs.begin * stride_ + image * sizes_.pixels], 1, stride_});
    });
  }

 private:
  static constexpr int64_t kBlockNumbers = 1 << 18, kBlockOutputs = 16 * kTileRows;

  bool is_channels_last() const { return p_.weight.stride[1] == 1; }

  // `block` has the channels of the planes that are being gathered.
  Strided<T> rows_of(Range block, int64_t tap, int64_t channel) const {
    const int64_t index = channel - block.begin;
    if (is_channels_last()) return {&samples_[(tap * block.size() + index) * stride_], stride_, 1};
    return {&samples_[(index * p_.taps() + tap) * stride_], p_.taps() * stride_, 1};
  }

  void gather(Range planes, Range block, const Context& context) const {
    std::vector<Slab> slabs;
    for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
      planes_.for_each_slab(plane, [&](const Slab& slab) { slabs.push_back(slab); });
    }
    parallel_workers(context, std::ssize(slabs), [&] {
      return [&, tile = PixelTile<T>(p_, planes_), samples = Scratch<T>(kTilePixels * kTileStride)](
                 int64_t task) mutable { gather_slab(block, slabs[task], tile, samples.data()); };
    });
  }

  void gather_slab(Range block, const Slab& slab, PixelTile<T>& tile, T* samples) const {
    const Range channels = slab.channels, taps = slab.taps;
    // The spare lanes must not hold slow subnormals.
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      const Strided<T> rows = rows_of(block, tap, channels.begin).from(0, pixels_ - kLanes<T>);
      for (int64_t row = 0; row < channels.size(); ++row) store(rows.row(row), Vec<T>{});
    }
    for (int64_t image = 0; image < sizes_.batch; ++image) {
      Range{0, sizes_.pixels}.for_each_block(kTilePixels, [&](Range pixels) {
        tile.move_to(image, pixels);
        tile.gather(slab, samples);
        for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
          copy_matrix<T>(
              channels.size(), pixels.size(),
              {samples + (tap - taps.begin) * channels.size(), 1, kTileStride},
              rows_of(block, tap, channels.begin).from(0, image * sizes_.pixels + pixels.begin));
        }
      });
    }
  }

  void multiply(Range block, const Context& context) const {
    const int64_t first_group = block.begin / sizes_.group_channels;
    const int64_t groups = (block.end - 1) / sizes_.group_channels + 1 - first_group;
    const int64_t parts = round_up(ceil_div(sizes_.group_outputs, kBlockOutputs), context.threads);
    const int64_t step = round_up(ceil_div(sizes_.group_outputs, parts), kTileRows);
    const int64_t per_group = ceil_div(sizes_.group_outputs, step);
    parallel_for(context, groups * per_group, [&](int64_t task) {
      const int64_t group = first_group + task / per_group;
      const Range own = Range::block(group, sizes_.group_channels, sizes_.channels);
      const Range channels = own.within(block);
      const Range part = Range::block(task % per_group, step, sizes_.group_outputs);
      const int64_t output = group * sizes_.group_outputs + part.begin;
      const T* weights = p_.weight.at<T>(output, channels.begin - own.begin);
      const int runs = is_channels_last() ? p_.taps() : 1;
      for (int run = 0; run < runs; ++run) {
        multiply_run(weights + run * sizes_.group_channels,
                     rows_of(block, run, channels.begin).data, channels.size() * p_.taps() / runs,
                     {output, output + part.size()});
      }
    });
  }

  // For `depth` weights that are consecutive in each output, and as many rows of samples.
  void multiply_run(const T* weights, const T* samples, int64_t depth, Range outputs) const {
    constexpr int64_t kDepth = 256;
    const int64_t weight_stride = p_.weight.stride[0];
    Range{0, depth}.for_each_block(kDepth, [&](Range part) {
      matmul<T>({.rows = outputs.size(),
                 .columns = pixels_,
                 .depth = part.size(),
                 .a = weights + part.begin,
                 .a_row_stride = weight_stride,
                 .a_depth_stride = 1,
                 .b = samples + part.begin * stride_,
                 .b_stride = stride_,
                 .c = &sums_[outputs.begin * stride_],
                 .c_stride = stride_,
                 .accumulate = true});
    });
  }

  const DeformConvForwardParams& p_;
  const Planes<T>& planes_;
  const ConvSizes sizes_;
  const int64_t pixels_, stride_, planes_at_once_;
  const Scratch<T> samples_, sums_;  // `sums_` is output × pixel.
};

}  // namespace unihead::cpu
