// Deformable convolution on the CPU, as an implicit matrix multiplication.
//
// A task owns a few tiles of 96 output pixels. For each slab, it gathers a tile's samples, and
// multiplies them by the weights into sums for all output channels, which stay in cache. There is
// no column buffer. The weights are first packed into panels as wide as the register tile.
#include "cpu/pairs.h"
#include "deform_conv/cpu_few_pixels.h"
#include "deform_conv/cpu_tile.h"
#include "deform_conv/cpu_weights.h"

namespace unihead::cpu {
namespace {

struct Params : DeformConvForwardParams {
  UNIHEAD_KEYWORDS(PlaneParams cpu;)
};

template <class T>
class WeightPanels {
 public:
  WeightPanels(const Params& p, const Planes<T>& planes, const Context& context)
      : width(std::min<int64_t>(kTileColumns<T>, ConvSizes(p).group_outputs)),
        count(ceil_div(ConvSizes(p).group_outputs, width)),
        depth_(p.input.size[2] * p.taps()),
        data_(count * depth_ * width) {
    const ConvSizes sizes(p);
    parallel_shares(context, count * planes.count, [&](Range items) {
      for (int64_t item = items.begin; item < items.end; ++item) {
        const int64_t panel = item / planes.count, plane = item % planes.count;
        const Range outputs = Range::block(panel, width, sizes.group_outputs);
        const Range channels = planes.channels_of(plane);
        WeightBlock<T>(p.weight, channels, {0, p.taps()}, outputs,
                       rows(panel, channels.begin * p.taps()))
            .pack(sizes);
        if (!p.cpu.is_paired) continue;
        planes.for_each_slab(plane, [&](const Slab& slab) {
          const Strided<T> matrix = rows(panel, slab.first_row);
          pair_rows(slab.depth(), outputs.size(), matrix, matrix);
        });
      }
    });
  }

  Strided<T> rows(int64_t panel, int64_t first) const {
    return {&data_[(panel * depth_ + first) * width], width, 1};
  }

  const int64_t width, count;

 private:
  const int64_t depth_;
  Scratch<T> data_;
};

template <class T>
class ForwardWorker {
 public:
  ForwardWorker(const Params& p, const Planes<T>& planes, const WeightPanels<T>& panels,
                int64_t most_pixels)
      : p_(p),
        sizes_(p),
        planes_(planes),
        panels_(panels),
        sums_stride_(round_up(sizes_.outputs, 32) + 16),
        samples_(kTilePixels * kTileStride),
        sums_(most_pixels * sums_stride_),
        tile_(p, planes) {}

  void convolve(int64_t image, Range pixels) {
    for (int64_t index = 0; index < pixels.size(); ++index) {
      T* sums = &sums_[index * sums_stride_];
      if (p_.bias) {
        std::copy_n(p_.bias.at<T>(), sizes_.outputs, sums);
      } else {
        std::fill_n(sums, sizes_.outputs, T(0));
      }
    }
    // Planes are the outer loop, since neighbouring tiles read much the same pixels.
    for (int64_t plane = 0; plane < planes_.count; ++plane) {
      pixels.for_each_block(kTilePixels, [&](Range part) {
        tile_.move_to(image, part);
        planes_.for_each_slab(plane, [&](const Slab& slab) {
          tile_.gather(slab, samples_.data());
          multiply(slab, part.size(), &sums_[(part.begin - pixels.begin) * sums_stride_]);
        });
      });
    }
    TokenWindow{p_.output, image, pixels, {0, sizes_.outputs}}.write<T>(
        {sums_.data(), sums_stride_, 1});
  }

 private:
  void multiply(const Slab& slab, int64_t pixels, T* sums) {
    const Strided<T> samples{samples_.data(), kTileStride, 1};
    if (sizes_.is_depthwise()) {
      return multiply_elements<T>(
          pixels, slab.depth(), samples, {panels_.rows(0, slab.first_row).data, 0, 1},
          {sums + slab.channels.begin, sums_stride_, 1}, /*accumulate=*/true);
    }
    const bool is_paired = p_.cpu.is_paired;
    if (is_paired) pair_columns(pixels, slab.depth(), samples);
    sizes_.for_each_group(slab, [&](int64_t group, Range rows) {
      for (int64_t panel = 0; panel < panels_.count; ++panel) {
        const Range outputs = Range::block(panel, panels_.width, sizes_.group_outputs);
        matmul<T>({.rows = pixels,
                   .columns = outputs.size(),
                   .depth = is_paired ? paired_depth(rows.size()) : rows.size(),
                   .a = samples.data + rows.begin,
                   .a_row_stride = kTileStride,
                   .a_depth_stride = 1,
                   .b = panels_.rows(panel, slab.first_row + rows.begin).data,
                   .b_stride = panels_.width,
                   .c = sums + group * sizes_.group_outputs + outputs.begin,
                   .c_stride = sums_stride_,
                   .accumulate = true,
                   .is_paired = is_paired});
      }
    });
  }

  const Params& p_;
  const ConvSizes sizes_;
  const Planes<T>& planes_;
  const WeightPanels<T>& panels_;
  const int64_t sums_stride_;
  Scratch<T> samples_, sums_;
  PixelTile<T> tile_;
};

void forward(const Params& p, const Context& context) {
  const ConvSizes sizes(p);
  // Equal tasks, in a number that the threads divide, whose sums fill 256 KiB at most.
  const int64_t most = std::clamp<int64_t>((1 << 16) / sizes.outputs, kTilePixels, 8 * kTilePixels);
  const int64_t wanted = round_up(sizes.batch * ceil_div(sizes.pixels, most), context.threads);
  // They start on whole strips, and so mostly on the cache lines of NCHW maps.
  const int64_t strips = ceil_div(sizes.pixels, kStripPixels);
  const int64_t per_image = std::min(strips, ceil_div(wanted, sizes.batch));
  const int64_t step = ceil_div(strips, per_image) * kStripPixels;

  with_real_type(p.cpu.planes.dtype, [&]<class T>(T) {
    const Planes<T> planes(p, p.cpu.planes);
    planes.fill(context);
    if (FewPixels<T>::suits(sizes, p.taps())) return FewPixels<T>(p, planes).convolve(context);
    const WeightPanels<T> panels(p, planes, context);
    parallel_workers(context, sizes.batch * per_image, [&] {
      return [&, worker = ForwardWorker<T>(p, planes, panels, step)](int64_t task) mutable {
        const Range own = Range::share(task % per_image, per_image, strips);
        worker.convolve(task / per_image,
                        {own.begin * kStripPixels, std::min(own.end * kStripPixels, sizes.pixels)});
      };
    });
  });
}

const Kernel kForward("deform_conv_forward", forward);

}  // namespace
}  // namespace unihead::cpu
