// The gradients of deformable convolution on the CPU.
//
// A task owns one plane, for one part of the output's tiles. For each tile and slab, it multiplies
// the incoming gradient by the weights, which gives the samples' gradient. It spreads that over the
// corners, and dots it with them. It also gathers the samples again, for the weights' gradient.
//
// Every task adds to sums of its own, which a second step adds up in a fixed order. So the result
// is the same on every run.
#include "cpu/packing.h"
#include "cpu/pairs.h"
#include "cpu/partial_sums.h"
#include "deform_conv/cpu_tile.h"
#include "deform_conv/cpu_weights.h"

namespace unihead::cpu {
namespace {

struct Params : DeformConvParams {
  UNIHEAD_KEYWORDS(
    PlaneParams cpu;
    Tensor<4> weight;
    Tensor<3> grad_output;
    OptionalTensor<3> grad_input, grad_offset, grad_mask;
    OptionalTensor<4> grad_weight;

    int64_t parts;
    // The tasks' sums, for the gradients that are wanted.
    // As `planes`, for each overlap of a part and an image. Both rise, so their sum names it.
    OptionalTensor<4> plane_sums;
    // (tiles, planes of an offset group, the offset's and then the mask's channels, a tile's pixels)
    OptionalTensor<4> slopes;
    OptionalTensor<3> weight_sums;  // (parts, all slabs' rows, a group's outputs)
  )

  int64_t tiles_per_image() const { return ceil_div(offset.size[1], kTilePixels); }
  int64_t tiles() const { return offset.size[0] * tiles_per_image(); }
  int64_t image_of(int64_t tile) const { return tile / tiles_per_image(); }
  Range pixels_of(int64_t tile) const {
    return Range::block(tile % tiles_per_image(), kTilePixels, offset.size[1]);
  }
};

// One vector of a sample's gradient, without any of the next sample's.
template <class Vectors, class V = typename Vectors::V>
UNIHEAD_INLINE V own_lanes(Vectors vectors, const Lane<V>* gradient, int64_t at) {
  return lane_numbers<V>() < Lane<V>(vectors.channels - at) ? load_as<V>(gradient + at) : V{};
}

// Dots each sample's gradient with its corners.
template <class T, class Vectors>
__attribute__((flatten, noinline)) void dot(const Strip<T>& strip, Vectors vectors, const T* plane,
                                            const T* gradients, T (*dots)[kCorners]) {
  using V = typename Vectors::V;
  strip.for_each_sample(gradients, vectors.channels, [&](int64_t sample, const T* gradient) {
    const auto from = strip.corners(sample, vectors, plane);
    V products[kCorners] = {};
    vectors.for_each([&](int64_t at) {
      const V factor = own_lanes(vectors, gradient, at);
      unroll<kCorners>([&](auto c) { products[c] += factor * load_as<V>(from[c] + at); });
    });
    reduce_sums(products, dots[sample]);
  });
}

// The pixels of a plane that samples on the map touch.
template <class T>
Range reach_of(const Strip<T>& strip) {
  using Ints = IntVec<T>;
  Ints first = Ints{} + std::numeric_limits<int32_t>::max(), last{};
  for (int at = 0; at < strip.taps * kStripPixels; at += kLanes<T>) {
    const Ints bottom = load(strip.bottom + at);
    first = bottom == 0 ? first : min(first, load(strip.top + at));
    last = max(last, bottom);
  }
  return {reduce_min(first), int64_t{reduce_max(last)} + 2};
}

// Adds each sample's gradient to its corners.
template <class T, class Vectors>
__attribute__((flatten, noinline)) void spread(const Strip<T>& strip, Vectors vectors,
                                               const T* gradients, PartialSums<T>& sums) {
  using V = typename Vectors::V;
  sums.reach(reach_of(strip));
  T* const plane = sums.pixel(0);
  strip.for_each_sample(gradients, vectors.channels, [&](int64_t sample, const T* gradient) {
    const auto to = strip.corners(sample, vectors, plane);
    const auto shares = strip.shares(sample);
    vectors.for_each([&](int64_t at) {
      const V factor = own_lanes(vectors, gradient, at);
      unroll<kCorners>(
          [&](auto c) { store_as(to[c] + at, load_as<V>(to[c] + at) + shares[c] * factor); });
    });
  });
}

template <class T>
class Task {
 public:
  // `sums` has one entry for each plane of `p.plane_sums`.
  Task(const Params& p, const Planes<T>& planes, int64_t plane, int64_t part, PartialSums<T>* sums)
      : p_(p),
        sizes_(p),
        planes_(planes),
        plane_(plane),
        part_(part),
        channels_(planes.channels_of(plane)),
        outputs_{channels_.begin / sizes_.group_channels * sizes_.group_outputs,
                 ceil_div(channels_.end, sizes_.group_channels) * sizes_.group_outputs},
        wants_samples_gradient_(p.plane_sums || p.slopes),
        sums_(sums),
        weights_(wants_samples_gradient_ ? channels_.size() * p.taps() * sizes_.group_outputs : 0),
        samples_(kTilePixels * kTileStride),
        grad_samples_(kTilePixels * kTileStride),
        gradient_(outputs_.size()),
        paired_gradient_(p.cpu.is_paired ? outputs_.size() : 0),
        tile_(p, planes) {
    std::fill_n(grad_samples_.data(), kTilePixels * kTileStride, T{});
  }

  void run() {
    if (wants_samples_gradient_) planes_.for_each_slab(plane_, [&](Slab slab) { pack(slab); });
    const Range tiles = Range::share(part_, p_.parts, p_.tiles());
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const int64_t image = p_.image_of(tile);
      const Range pixels = p_.pixels_of(tile);
      PartialSums<T>* sums =
          p_.plane_sums ? &sums_[(part_ + image) * planes_.count + plane_] : nullptr;
      if (sums && (tile == tiles.begin || pixels.begin == 0)) {
        *sums = {p_.plane_sums.at<T>(part_ + image, plane_), planes_.width};
        std::fill(sums->pixel(0), sums->pixel(2), T{});  // What is off the map is lost there.
      }
      tile_.move_to(image, pixels);
      read_gradient(image, pixels);
      planes_.for_each_slab(plane_, [&](const Slab& slab) {
        if (wants_samples_gradient_) differentiate_samples(slab, pixels.size());
        visit_samples(slab, tile, sums);
        if (p_.weight_sums) add_weight_gradient(slab, pixels.size(), tile > tiles.begin);
      });
    }
  }

 private:
  // A slab's weights, as (a group's outputs, its rows).
  Strided<T> weights_of(const Slab& slab) const {
    return {&weights_[slab.taps.begin * channels_.size() * sizes_.group_outputs], slab.depth(), 1};
  }

  void pack(const Slab& slab) const {
    const Strided<T> matrix = weights_of(slab);
    WeightBlock<T>(p_.weight, channels_, slab.taps, {0, sizes_.group_outputs}, matrix.transposed())
        .pack(sizes_);
    if (p_.cpu.is_paired) pair_rows(sizes_.group_outputs, slab.depth(), matrix, matrix);
  }

  // One multiplication sums over its outputs, and the other over its pixels.
  void read_gradient(int64_t image, Range pixels) const {
    TokenWindow{p_.grad_output, image, pixels, outputs_}.read(gradient_.view());
    if (!p_.cpu.is_paired) return;
    pair_rows(pixels.size(), outputs_.size(), gradient_.view(), paired_gradient_.view());
    pair_columns(pixels.size(), outputs_.size(), gradient_.view());
  }

  int64_t depth(int64_t steps) const { return p_.cpu.is_paired ? paired_depth(steps) : steps; }

  void differentiate_samples(const Slab& slab, int64_t pixels) const {
    const Strided<T> weights = weights_of(slab);
    if (sizes_.is_depthwise()) {
      return multiply_elements<T>(pixels, slab.depth(), gradient_.view(), {weights.data, 0, 1},
                                  {grad_samples_.data(), kTileStride, 1}, /*accumulate=*/false);
    }
    sizes_.for_each_group(slab, [&](int64_t group, Range rows) {
      matmul<T>({.rows = pixels,
                 .columns = rows.size(),
                 .depth = depth(sizes_.group_outputs),
                 .a = gradient_.row(0) + (group * sizes_.group_outputs - outputs_.begin),
                 .a_row_stride = gradient_.stride,
                 .a_depth_stride = 1,
                 .b = weights.data + rows.begin,
                 .b_stride = weights.row_stride,
                 .c = &grad_samples_[rows.begin],
                 .c_stride = kTileStride,
                 .accumulate = false,
                 .is_paired = p_.cpu.is_paired});
    });
  }

  void visit_samples(const Slab& slab, int64_t tile, PartialSums<T>* sums) {
    const T* plane = planes_.data(p_.image_of(tile), plane_);
    tile_.for_each_strip(slab, [&](const Strip<T>& strip, auto vectors) {
      if (slab.taps.end == p_.taps()) tile_.prefetch_next(p_.grad_output, outputs_);
      if (p_.weight_sums) strip.gather(vectors, plane, samples_.data());
      if (p_.slopes) {
        dot(strip, vectors, plane, grad_samples_.data(), dots_);
        write_slopes(strip, slab, tile);
      }
      if (sums) spread(strip, vectors, grad_samples_.data(), *sums);
    });
  }

  void write_slopes(const Strip<T>& strip, const Slab& slab, int64_t tile) const {
    const int64_t first = plane_ / planes_.per_offset_group * p_.taps() + slab.taps.begin;
    const Strided<T> rows{p_.slopes.at<T>(tile, plane_ % planes_.per_offset_group, 0, strip.first),
                          p_.slopes.stride[2], 1};
    const Strided<T> of_offset = rows.from(2 * first, 0);
    const Strided<T> of_mask = rows.from(p_.offset.size[2] + first, 0);
    for (int tap = 0; tap < strip.taps; ++tap) {
      for_each_vector<T>(strip.pixels, [&](int64_t pixel, auto lanes) {
        const int64_t at = tap * kStripPixels + pixel;
        Vec<T> dots[kCorners];
        std::memcpy(dots, &dots_[at], sizeof dots);
        transpose(dots);
        const BilinearWeights<Vec<T>> position{load(strip.down + at), load(strip.right + at)};
        const Vec<T> gain = load(strip.gain + at);
        store(of_offset.row(2 * tap) + pixel, gain * position.slope_y(dots), lanes);
        store(of_offset.row(2 * tap + 1) + pixel, gain * position.slope_x(dots), lanes);
        store(of_mask.row(tap) + pixel, position.blend(dots), lanes);
        for (T* row : {of_offset.row(2 * tap), of_offset.row(2 * tap + 1), of_mask.row(tap)}) {
          prefetch(row + pixel + p_.slopes.stride[0]);  // The next tile's.
        }
      });
    }
  }

  void add_weight_gradient(const Slab& slab, int64_t pixels, bool accumulate) const {
    const Strided<T> samples{samples_.data(), kTileStride, 1};
    T* sums = p_.weight_sums.at<T>(part_, slab.first_row);
    if (sizes_.is_depthwise()) {
      if (!accumulate) std::fill_n(sums, slab.depth(), T{});
      return multiply_elements<T>(pixels, slab.depth(), gradient_.view(), samples, {sums, 0, 1},
                                  /*accumulate=*/true);
    }
    const Rows<T>& gradient = p_.cpu.is_paired ? paired_gradient_ : gradient_;
    if (p_.cpu.is_paired) pair_rows(pixels, slab.depth(), samples, samples);
    sizes_.for_each_group(slab, [&](int64_t group, Range rows) {
      matmul<T>({.rows = rows.size(),
                 .columns = sizes_.group_outputs,
                 .depth = depth(pixels),
                 .a = samples.data + rows.begin,
                 .a_row_stride = 1,
                 .a_depth_stride = kTileStride,
                 .b = gradient.row(0) + (group * sizes_.group_outputs - outputs_.begin),
                 .b_stride = gradient.stride,
                 .c = sums + rows.begin * sizes_.group_outputs,
                 .c_stride = sizes_.group_outputs,
                 .accumulate = accumulate,
                 .is_paired = p_.cpu.is_paired});
    });
  }

  const Params& p_;
  const ConvSizes sizes_;
  const Planes<T>& planes_;
  const int64_t plane_, part_;
  const Range channels_, outputs_;  // The plane's, and those of its channels' groups.
  const bool wants_samples_gradient_;
  PartialSums<T>* const sums_;
  const Scratch<T> weights_, samples_, grad_samples_;
  const Rows<T> gradient_, paired_gradient_;
  PixelTile<T> tile_;
  alignas(64) T dots_[kMaxStripSamples][kCorners] = {};
};

template <class T>
void finish_input(const Params& p, const Planes<T>& planes, const PartialSums<T>* sums,
                  const Context& context) {
  constexpr int64_t kTotalsPerBlock = 2048;
  const auto part_of = [&](int64_t tile) { return ((tile + 1) * p.parts - 1) / p.tiles(); };
  planes.for_each_line(context, [&](const typename Planes<T>::Line& line) {
    const int64_t first = part_of(line.image * p.tiles_per_image());
    const int64_t last = part_of((line.image + 1) * p.tiles_per_image() - 1);
    line.pixels.for_each_block(kTotalsPerBlock / planes.width, [&](Range pixels) {
      alignas(64) T totals[kTotalsPerBlock];
      std::fill_n(totals, pixels.size() * planes.width, T{});
      for (int64_t part = first; part <= last; ++part) {
        sums[(part + line.image) * planes.count + line.plane].add_to_totals(pixels, totals);
      }
      const int64_t token = line.tokens.begin + pixels.begin - line.pixels.begin;
      TokenWindow{
          p.grad_input, line.image, {token, token + pixels.size()}, planes.channels_of(line.plane)}
          .write<T>({totals, planes.width, 1});
    });
  });
}

template <class T>
void finish_slopes(const Params& p, const Context& context) {
  parallel_for(context, p.tiles(), [&](int64_t tile) {
    const Range pixels = p.pixels_of(tile);
    const Strided<T> totals{p.slopes.at<T>(tile), p.slopes.stride[2], 1};
    for (int64_t plane = 1; plane < p.slopes.size[1]; ++plane) {
      for (int64_t row = 0; row < p.slopes.size[2]; ++row) {
        add_run(totals.row(row), p.slopes.at<T>(tile, plane, row), pixels.size());
      }
    }
    const int64_t image = p.image_of(tile), offsets = p.offset.size[2];
    if (p.grad_offset) {
      TokenWindow{p.grad_offset, image, pixels, {0, offsets}}.write<T>(totals.transposed());
    }
    if (p.grad_mask) {
      TokenWindow{p.grad_mask, image, pixels, {0, offsets / 2}}.write<T>(
          totals.from(offsets, 0).transposed());
    }
  });
}

template <class T>
void finish_weight(const Params& p, const Planes<T>& planes, const Context& context) {
  const ConvSizes sizes(p);
  const int64_t blocks = ceil_div(sizes.group_outputs, 16);
  parallel_shares(context, planes.count * blocks, [&](Range items) {
    for (int64_t item = items.begin; item < items.end; ++item) {
      const Range channels = planes.channels_of(item / blocks);
      const Range outputs = Range::block(item % blocks, 16, sizes.group_outputs);
      const auto sums_of = [&](int64_t part) {
        return Strided<T>{p.weight_sums.at<T>(part, channels.begin * p.taps(), outputs.begin),
                          sizes.group_outputs, 1};
      };
      for (int64_t part = 1; part < p.parts; ++part) {
        for (int64_t row = 0; row < channels.size() * p.taps(); ++row) {
          add_run(sums_of(0).row(row), sums_of(part).row(row), outputs.size());
        }
      }
      WeightBlock<T>(p.grad_weight, channels, {0, p.taps()}, outputs, sums_of(0)).unpack(sizes);
    }
  });
}

void backward(const Params& p, const Context& context) {
  with_real_type(p.cpu.planes.dtype, [&]<class T>(T) {
    const Planes<T> planes(p, p.cpu.planes);
    if (p.slopes || p.weight_sums) planes.fill(context);
    std::vector<PartialSums<T>> sums(p.plane_sums.size[0] * planes.count);
    parallel_for(context, planes.count * p.parts, [&](int64_t task) {
      Task<T>(p, planes, task / p.parts, task % p.parts, sums.data()).run();
    });
    if (p.grad_input) finish_input(p, planes, sums.data(), context);
    if (p.slopes) finish_slopes<T>(p, context);
    if (p.grad_weight) finish_weight(p, planes, context);
  });
}

const Kernel kBackward("deform_conv_backward", backward);

}  // namespace
}  // namespace unihead::cpu
