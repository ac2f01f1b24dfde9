// The gradients of deformable convolution on the CPU. Tasks own blocks of input channels, so no two
// add to the same number, and the result is the same on every run.
//
// Input, offset and mask: a task is an image and a block. For each tile of pixels and each tap, it
// multiplies the incoming gradient by the weights, which gives the samples' gradient. One sweep
// then spreads that over the corners, and dots it with them.
//
// Weight: a task is a tap and a block. It gathers each tile again, and multiplies it by the
// transposed incoming gradient.
#include "cpu/copy.h"
#include "cpu/parallel.h"
#include "deform_conv/cpu_tile.h"

namespace unihead::cpu {
namespace {

struct BackwardParams : DeformConvParams {
  UNIHEAD_KEYWORDS(
    Tensor<4> weight;
    Tensor<3> grad_output;
    OptionalTensor<3> grad_input, grad_offset, grad_mask;
    OptionalTensor<4> grad_weight;
  )
};

// The widest block, up to `widest`, that still gives every thread a task.
int64_t block_width(int64_t widest, int64_t channels, int64_t tasks_per_block, int threads) {
  int64_t width = widest;
  while (width > 16 && ceil_div(channels, width) * tasks_per_block < threads) width /= 2;
  return width;
}

// One tap's weights for some channels of one group, as a matrix of outputs × channels.
template <class T>
Strided<T> weight_matrix(const BackwardParams& p, const Tensor<4>& weight, int64_t group, int tap,
                         int64_t first_channel) {
  T* first = weight.at<std::remove_const_t<T>>(group * (weight.size[0] / p.groups),
                                               first_channel - group * weight.size[1],
                                               tap / p.kernel_w, tap % p.kernel_w);
  return {first, weight.stride[0], weight.stride[1]};
}

template <class T>
class DataGradients {
 public:
  DataGradients(const BackwardParams& p, const Context& context)
      : p_(p),
        sizes_(p),
        wants_slopes_(p.grad_offset || p.grad_mask),
        is_narrow_(sizes_.taps_at_once > 1),
        width_(is_narrow_ ? std::max<int64_t>(1, sizes_.channels)
                          : block_width(64, sizes_.channels, sizes_.batch, context.threads)),
        blocks_(ceil_div(sizes_.channels, width_)),
        weights_(blocks_ * p.taps() * sizes_.group_outputs * width_),
        slopes_(wants_slopes_
                    ? (blocks_ + p.offset_groups - 1) * sizes_.batch * p.taps() * sizes_.pixels
                    : 0) {}

  void compute(const Context& context) {
    parallel_for(context, blocks_, [&](int64_t block) { pack_weights(block); });
    parallel_workers(context, sizes_.batch * blocks_, [&] {
      return [&, tile = Scratch<T>(kTilePixels * kTileStride)](int64_t task) {
        sweep(task / blocks_, task % blocks_, tile.data());
      };
    });
    if (!wants_slopes_) return;
    const int64_t tiles = ceil_div(sizes_.pixels, kTilePixels);
    parallel_for(context, sizes_.batch * tiles, [&](int64_t task) {
      sum_slopes(task / tiles, Range::block(task % tiles, kTilePixels, sizes_.pixels));
    });
  }

 private:
  using Sample = typename PixelTile<T>::Sample;

  // What some channels of one sample add to the gradients of its offset and mask.
  struct Slopes {
    T y, x, mask;
  };

  Range channels_of(int64_t block) const { return Range::block(block, width_, sizes_.channels); }

  int64_t tap_stride() const { return is_narrow_ ? width_ : sizes_.group_outputs * width_; }
  int64_t output_stride() const { return is_narrow_ ? p_.taps() * width_ : width_; }
  T* weights_of(int64_t block, int64_t tap) const {
    return &weights_[block * p_.taps() * sizes_.group_outputs * width_ + tap * tap_stride()];
  }

  // Blocks and offset groups both rise with the channel, so their sum names their overlap.
  Slopes* slopes_of(int64_t block, int64_t offset_group, int64_t image, int tap) const {
    const int64_t overlap = block + offset_group;
    return &slopes_[((overlap * sizes_.batch + image) * p_.taps() + tap) * sizes_.pixels];
  }

  void pack_weights(int64_t block) {
    const Range channels = channels_of(block);
    channels.for_each_group(sizes_.group_channels, [&](int64_t group, Range part) {
      // In either layout, one output's weights are a matrix of taps × channels.
      const int64_t tap_step = p_.weight.stride[1] == 1 ? sizes_.group_channels : 1;
      const Strided<const T> from = weight_matrix<const T>(p_, p_.weight, group, 0, part.begin);
      T* to = weights_of(block, 0) + (part.begin - channels.begin);
      for (int64_t output = 0; output < sizes_.group_outputs; ++output) {
        copy_matrix<T>(p_.taps(), part.size(), {from.row(output), tap_step, from.column_stride},
                       {to + output * output_stride(), tap_stride(), 1});
      }
    });
  }

  void sweep(int64_t image, int64_t block, T* grad_samples) {
    const Range channels = channels_of(block);
    for (int64_t pixel = 0; p_.grad_input && pixel < p_.input.size[1]; ++pixel) {
      std::fill_n(p_.grad_input.at<T>(image, pixel, channels.begin), channels.size(), T(0));
    }
    Range{0, sizes_.pixels}.for_each_block(kTilePixels, [&](Range pixels) {
      const PixelTile<T> tile(p_, image, pixels);
      for (int tap = 0; tap < p_.taps(); ++tap) {
        const int64_t place = tap % sizes_.taps_at_once;
        if (place == 0) {
          const Range taps =
              Range::block(tap / sizes_.taps_at_once, sizes_.taps_at_once, p_.taps());
          multiply(image, pixels, block, taps, grad_samples);
        }
        const T* of_tap = grad_samples + place * channels.size();
        channels.for_each_group(sizes_.offset_group_channels, [&](int64_t group, Range run) {
          tile.for_each_sample(group, tap, [&](int index, const Sample& sample) {
            const T* gradient = of_tap + index * kTileStride + (run.begin - channels.begin);
            if (p_.grad_input) spread(tile, sample, run, gradient);
            if (wants_slopes_) {
              slopes_of(block, group, image, tap)[pixels.begin + index] =
                  slopes(tile, sample, run, gradient);
            }
          });
        });
      }
    });
  }

  void multiply(int64_t image, Range pixels, int64_t block, Range taps, T* grad_samples) const {
    const Range channels = channels_of(block);
    if (sizes_.is_depthwise()) {
      return multiply_elements<T>(
          pixels.size(), channels.size(),
          {p_.grad_output.at<T>(image, pixels.begin, channels.begin), p_.grad_output.stride[1], 1},
          {weights_of(block, taps.begin), 0, 1}, {grad_samples, kTileStride, 1},
          /*accumulate=*/false);
    }
    channels.for_each_group(sizes_.group_channels, [&](int64_t group, Range part) {
      matmul<T>({.rows = pixels.size(),
                 .columns = taps.size() * part.size(),
                 .depth = sizes_.group_outputs,
                 .a = p_.grad_output.at<T>(image, pixels.begin, group * sizes_.group_outputs),
                 .a_row_stride = p_.grad_output.stride[1],
                 .a_depth_stride = 1,
                 .b = weights_of(block, taps.begin) + (part.begin - channels.begin),
                 .b_stride = output_stride(),
                 .c = grad_samples + (part.begin - channels.begin),
                 .c_stride = kTileStride,
                 .accumulate = false});
    });
  }

  UNIHEAD_INLINE void spread(const PixelTile<T>& tile, const Sample& sample, Range run,
                             const T* gradient) const {
    unroll<kCorners>([&](auto corner) {
      T* to = tile.template corner<T>(p_.grad_input, sample, corner, run.begin, nullptr);
      if (!to) return;
      const T share = sample.gain * sample.bilinear.weight(corner);
      // Neighbouring corners' vectors would overlap, and wait for each other.
      if (run.size() < 4) {
        for (int64_t at = 0; at < run.size(); ++at) to[at] += share * gradient[at];
        return;
      }
      for_each_vector<T>(run.size(), [&](int64_t at, auto lanes) {
        add_to(to + at, share * load(gradient + at, lanes), lanes);
      });
    });
  }

  UNIHEAD_INLINE Slopes slopes(const PixelTile<T>& tile, const Sample& sample, Range run,
                               const T* gradient) const {
    const T* from[kCorners];
    unroll<kCorners>(
        [&](auto c) { from[c] = tile.corner(p_.input, sample, c, run.begin, tile.kZeros); });
    Vec<T> products[kCorners] = {};
    for_each_vector<T>(run.size(), [&](int64_t at, auto lanes) {
      const Vec<T> factor = load(gradient + at, lanes);
      unroll<kCorners>([&](auto c) { products[c] += factor * load(from[c] + at, lanes); });
    });
    T dots[kCorners];
    reduce_sums(products, dots);
    return {sample.gain * sample.bilinear.slope_y(dots),
            sample.gain * sample.bilinear.slope_x(dots), sample.bilinear.blend(dots)};
  }

  void sum_slopes(int64_t image, Range pixels) const {
    for (int group = 0; group < p_.offset_groups; ++group) {
      const Range channels = Range::block(group, sizes_.offset_group_channels, sizes_.channels);
      for (int tap = 0; tap < p_.taps(); ++tap) {
        Slopes sums[kTilePixels] = {};
        channels.for_each_group(width_, [&](int64_t block, Range) {
          const Slopes* parts = slopes_of(block, group, image, tap) + pixels.begin;
          for (int index = 0; index < pixels.size(); ++index) {
            sums[index].y += parts[index].y;
            sums[index].x += parts[index].x;
            sums[index].mask += parts[index].mask;
          }
        });
        const int64_t channel = int64_t{group} * p_.taps() + tap;
        for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
          const Slopes& sum = sums[pixel - pixels.begin];
          if (p_.grad_offset) {
            *p_.grad_offset.at<T>(image, pixel, 2 * channel) = sum.y;
            *p_.grad_offset.at<T>(image, pixel, 2 * channel + 1) = sum.x;
          }
          if (p_.grad_mask) *p_.grad_mask.at<T>(image, pixel, channel) = sum.mask;
        }
      }
    }
  }

  const BackwardParams& p_;
  const ConvSizes sizes_;
  const bool wants_slopes_, is_narrow_;
  const int64_t width_, blocks_;
  // (block, tap, a group's outputs, width), or with the middle two exchanged if narrow.
  Scratch<T> weights_;
  Scratch<Slopes> slopes_;  // (overlap of a block and an offset group, image, tap, pixel)
};

template <class T>
class WeightGradientWorker {
 public:
  explicit WeightGradientWorker(const BackwardParams& p)
      : p_(p),
        sizes_(p),
        across_outputs_(sizes_.group_channels < std::min<int64_t>(sizes_.group_outputs, kLanes<T>)),
        samples_(kTilePixels * kTileStride),
        sums_(sizes_.group_outputs * kTileStride) {}

  void compute(Range taps, Range channels) {
    std::fill_n(sums_.data(), sizes_.group_outputs * kTileStride, T(0));
    for (int64_t image = 0; image < sizes_.batch; ++image) {
      Range{0, sizes_.pixels}.for_each_block(kTilePixels, [&](Range pixels) {
        PixelTile<T>(p_, image, pixels).gather(taps, channels, samples_.data());
        add_tile(p_.grad_output.at<T>(image, pixels.begin), pixels.size(), taps.size(), channels);
      });
    }
    channels.for_each_group(sizes_.group_channels, [&](int64_t group, Range part) {
      for (int tap = taps.begin; tap < taps.end; ++tap) {
        copy_matrix<T>(
            sizes_.group_outputs, part.size(),
            sums_from((tap - taps.begin) * channels.size() + part.begin - channels.begin),
            weight_matrix<T>(p_, p_.grad_weight, group, tap, part.begin));
      }
    });
  }

 private:
  // The matrix of outputs × channels, from a channel of the block on.
  Strided<T> sums_from(int64_t channel) const {
    if (across_outputs_) return {&sums_[channel * sizes_.group_outputs], 1, sizes_.group_outputs};
    return {&sums_[channel], kTileStride, 1};
  }

  void add_tile(const T* gradient, int64_t pixels, int64_t taps, Range channels) const {
    const int64_t stride = p_.grad_output.stride[1], outputs = sizes_.group_outputs;
    if (sizes_.is_depthwise()) {
      return multiply_elements<T>(pixels, channels.size(), {gradient + channels.begin, stride, 1},
                                  {samples_.data(), kTileStride, 1}, {sums_.data(), 0, 1},
                                  /*accumulate=*/true);
    }
    channels.for_each_group(sizes_.group_channels, [&](int64_t group, Range part) {
      const T *of_group = gradient + group * outputs,
              *samples = &samples_[part.begin - channels.begin];
      T* sums = sums_from(part.begin - channels.begin).data;
      if (across_outputs_) {
        matmul<T>({taps * part.size(), outputs, pixels, samples, 1, kTileStride, of_group, stride,
                   sums, outputs, true});
      } else {
        matmul<T>({outputs, taps * part.size(), pixels, of_group, 1, stride, samples, kTileStride,
                   sums, kTileStride, true});
      }
    });
  }

  const BackwardParams& p_;
  const ConvSizes sizes_;
  const bool across_outputs_;  // Vectors run along the outputs, if the channels would not fill one.
  Scratch<T> samples_, sums_;
};

template <class T>
void weight_gradient(const BackwardParams& p, const Context& context) {
  const int64_t channels = p.input.size[2];
  // Several tasks for each thread, since a single extra one would leave the others waiting.
  const int64_t width = block_width(kMaxBlockChannels, channels, p.taps(), 4 * context.threads);
  const int64_t taps =
      std::min<int64_t>(ConvSizes(p).taps_at_once, ceil_div(p.taps(), context.threads));
  const int64_t runs = ceil_div(p.taps(), taps);
  parallel_workers(context, ceil_div(channels, width) * runs, [&] {
    return [&, worker = WeightGradientWorker<T>(p)](int64_t task) mutable {
      worker.compute(Range::block(task % runs, taps, p.taps()),
                     Range::block(task / runs, width, channels));
    };
  });
}

void backward(const BackwardParams& p, const Context& context) {
  with_real_type(p.input.dtype, [&]<class T>(T) {
    if (p.grad_input || p.grad_offset || p.grad_mask) DataGradients<T>(p, context).compute(context);
    if (p.grad_weight) weight_gradient<T>(p, context);
  });
}

const Kernel kBackward("deform_conv_backward", backward);

}  // namespace
}  // namespace unihead::cpu
