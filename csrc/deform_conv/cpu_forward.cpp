// Deformable convolution on the CPU, as an implicit matrix product.
//
// A task owns up to 96 output pixels. For each tap and each block of 128 channels, it gathers their
// samples into a tile that stays in cache, and multiplies that by the weights into sums for all
// output channels. There is no column buffer. The weights are first transposed into panels as wide
// as the register tile.
#include "cpu/copy.h"
#include "cpu/parallel.h"
#include "deform_conv/cpu_few_pixels.h"
#include "deform_conv/cpu_tile.h"

namespace unihead::cpu {
namespace {

// Each panel is (a group's channels and taps, in the order that the weight has them) × outputs.
// Depthwise weights are one matrix of taps × channels.
template <class T>
class WeightPanels {
 public:
  WeightPanels(const DeformConvForwardParams& p, const ConvSizes& sizes, const Context& context)
      : width(std::min<int64_t>(kTileColumns<T>, sizes.group_outputs)),
        per_group(ceil_div(sizes.group_outputs, width)),
        depth_(sizes.group_channels * p.taps()),
        channel_step_(p.weight.stride[1] == 1 ? 1 : p.taps()),
        tap_step_(p.weight.stride[1] == 1 ? sizes.group_channels : 1),
        data_(p.groups * per_group * depth_ * width) {
    if (sizes.is_depthwise()) {
      copy_matrix<T>(p.taps(), sizes.channels, {p.weight.at<T>(), 1, p.weight.stride[0]},
                     {data_.data(), sizes.channels, 1});
      return;
    }
    constexpr int64_t kTaskRows = 1024;
    const int64_t parts = ceil_div(depth_, kTaskRows);
    parallel_for(context, p.groups * per_group * parts, [&](int64_t task) {
      const int64_t panel = task / parts;
      const Range rows = Range::block(task % parts, kTaskRows, depth_);
      const Range outputs = Range::block(panel % per_group, width, sizes.group_outputs);
      const T* from = p.weight.at<T>(panel / per_group * sizes.group_outputs + outputs.begin);
      copy_matrix<T>(rows.size(), outputs.size(), {from + rows.begin, 1, p.weight.stride[0]},
                     {&data_[(panel * depth_ + rows.begin) * width], width, 1});
    });
  }

  const T* at(int64_t group, int64_t panel, int tap, int64_t channel) const {
    const int64_t row = tap * tap_step_ + channel * channel_step_;
    return &data_[((group * per_group + panel) * depth_ + row) * width];
  }
  const T* data() const { return data_.data(); }
  int64_t channel_stride() const { return channel_step_ * width; }

  const int64_t width, per_group;

 private:
  const int64_t depth_, channel_step_, tap_step_;
  Scratch<T> data_;
};

template <class T>
class ForwardWorker {
 public:
  ForwardWorker(const DeformConvForwardParams& p, const WeightPanels<T>& panels)
      : p_(p),
        sizes_(p),
        panels_(panels),
        sums_stride_(round_up(sizes_.outputs, 32) + 16),
        samples_(kTilePixels * kTileStride),
        sums_(kTilePixels * sums_stride_) {}

  void convolve(int64_t image, Range pixels) {
    for (int64_t index = 0; index < pixels.size(); ++index) {
      T* sums = &sums_[index * sums_stride_];
      if (p_.bias) {
        std::copy_n(p_.bias.at<T>(), sizes_.outputs, sums);
      } else {
        std::fill_n(sums, sizes_.outputs, T(0));
      }
    }
    const PixelTile<T> tile(p_, image, pixels);
    // Taps are the inner loop, since they read the same neighbourhood of the same channels.
    Range{0, sizes_.channels}.for_each_block(kMaxBlockChannels, [&](Range block) {
      Range{0, p_.taps()}.for_each_block(sizes_.taps_at_once, [&](Range taps) {
        tile.gather(taps, block, samples_.data());
        multiply(taps, block, pixels.size());
      });
    });
    copy_matrix<T>(
        pixels.size(), sizes_.outputs, {sums_.data(), sums_stride_, 1},
        {p_.output.at<T>(image, pixels.begin), p_.output.stride[1], p_.output.stride[2]});
  }

 private:
  void multiply(Range taps, Range block, int64_t pixels) {
    const int tap = static_cast<int>(taps.begin);
    if (sizes_.is_depthwise()) {
      return multiply_elements<T>(pixels, block.size(), {samples_.data(), kTileStride, 1},
                                  {panels_.data() + tap * sizes_.channels + block.begin, 0, 1},
                                  {&sums_[block.begin], sums_stride_, 1}, /*accumulate=*/true);
    }
    block.for_each_group(sizes_.group_channels, [&](int64_t group, Range channels) {
      for (int64_t panel = 0; panel < panels_.per_group; ++panel) {
        const Range outputs = Range::block(panel, panels_.width, sizes_.group_outputs);
        matmul<T>(
            {.rows = pixels,
             .columns = outputs.size(),
             .depth = taps.size() * channels.size(),
             .a = &samples_[channels.begin - block.begin],
             .a_row_stride = kTileStride,
             .a_depth_stride = 1,
             .b = panels_.at(group, panel, tap, channels.begin - group * sizes_.group_channels),
             .b_stride = panels_.channel_stride(),
             .c = &sums_[group * sizes_.group_outputs + outputs.begin],
             .c_stride = sums_stride_,
             .accumulate = true});
      }
    });
  }

  const DeformConvForwardParams& p_;
  const ConvSizes sizes_;
  const WeightPanels<T>& panels_;
  const int64_t sums_stride_;
  Scratch<T> samples_, sums_;
};

void forward(const DeformConvForwardParams& p, const Context& context) {
  const ConvSizes sizes(p);
  // Equal tiles, in a number that the threads divide.
  const int64_t wanted =
      round_up(sizes.batch * ceil_div(sizes.pixels, kTilePixels), context.threads);
  const int64_t tile_pixels =
      round_up(ceil_div(sizes.pixels, ceil_div(wanted, sizes.batch)), kTileRows);
  const int64_t tiles = ceil_div(sizes.pixels, tile_pixels);

  with_real_type(p.input.dtype, [&]<class T>(T) {
    if (FewPixels<T>::suits(sizes, p.taps())) return FewPixels<T>(p).convolve(context);
    const WeightPanels<T> panels(p, sizes, context);
    parallel_workers(context, sizes.batch * tiles, [&] {
      return [&, worker = ForwardWorker<T>(p, panels)](int64_t task) mutable {
        worker.convolve(task / tiles, Range::block(task % tiles, tile_pixels, sizes.pixels));
      };
    });
  });
}

const Kernel kForward("deform_conv_forward", forward);

}  // namespace
}  // namespace unihead::cpu
