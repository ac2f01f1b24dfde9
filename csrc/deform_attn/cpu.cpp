// Deformable attention on the CPU.
//
// A task is one head of one image, for some of the queries, so that the pixels that nearby queries
// share stay in its cache. It takes about 128 samples at a time: first it works out all their
// corners with vectors over the samples, then it visits the corners with vectors over the channels.
// With the addresses known beforehand, many cache misses overlap.
//
// A window keeps the samples near their query, so the cache needs no such help. A task may then
// take many heads, each in turn for the same few queries, and so pass over each tensor only once.
#include "cpu/partial_sums.h"
#include "deform_attn/cpu_samples.h"

namespace unihead::cpu {
namespace {

struct Task {
  int64_t image, query_part;
  Range heads, queries;

  // Calls body(head, queries).
  template <class Body>
  void for_each_block(int64_t most_queries, Body body) const {
    queries.for_each_block(most_queries, [&](Range block) {
      for (int64_t head = heads.begin; head < heads.end; ++head) body(head, block);
    });
  }
};

struct Split {
  UNIHEAD_KEYWORDS(int64_t head_parts, query_parts;)

  // The samples that may repay a task's dense copy of one head's pixels.
  int64_t repaying_samples(const DeformAttnParams& p, const Window& window) const {
    return window ? 0 : p.weights.size[1] / query_parts * p.weights.size[3];
  }

  // Calls make_worker()(task) for each.
  template <class MakeWorker>
  void run(const DeformAttnParams& p, const Context& context, MakeWorker make_worker) const {
    parallel_workers(context, p.value.size[0] * head_parts * query_parts, [&] {
      return [&, worker = make_worker()](int64_t index) mutable {
        const int64_t rest = index / query_parts, part = index % query_parts;
        worker(Task{rest / head_parts, part,
                    Range::share(rest % head_parts, head_parts, p.value.size[2]),
                    Range::share(part, query_parts, p.weights.size[1])});
      };
    });
  }
};

struct ForwardParams : DeformAttnForwardParams {
  UNIHEAD_KEYWORDS(Split split;)
};

template <class T>
class ForwardWorker {
 public:
  ForwardWorker(const ForwardParams& p, const Window& window)
      : p_(p), block_(p, window), values_(p.value, p.split.repaying_samples(p, window)) {}

  void operator()(const Task& task) {
    task.for_each_block(block_.max_queries, [&](int64_t head, Range queries) {
      block_.place(task.image, head, queries.begin, queries.size());
      attend(values_.pixels_of(task.image, head),
             {p_.output.at<T>(task.image, queries.begin, head), p_.output.stride[1], 1},
             queries.size());
    });
  }

 private:
  __attribute__((flatten, noinline)) void attend(HeadPixels<T> values, Strided<T> output,
                                                 int64_t queries) const {
    const int64_t head_size = p_.value.size[3];
    for (int64_t query = 0; query < queries; ++query) {
      prefetch_run(output.row(query + queries), head_size);
      for_each_channel_run<T>(head_size, [&](int64_t channel, auto vectors, auto lanes) {
        sum_samples<vectors>(values, query, channel, lanes, output.row(query));
      });
    }
  }

  template <int Vectors>
  UNIHEAD_INLINE void sum_samples(HeadPixels<T> values, int64_t query, int64_t channel, auto lanes,
                                  T* output) const {
    // Up to eight sums keep the multiply-adds independent.
    constexpr int kSums = std::min(kCorners, 8 / Vectors);
    Vec<T> sums[Vectors][kSums];
    unroll<Vectors>([&](auto v) { unroll<kSums>([&](auto s) { sums[v][s] = Vec<T>{}; }); });
    block_.for_each_sample(query, [&](int64_t, auto corners) {
      unroll<kCorners>([&](auto c) {
        const T* from = values[corners.pixel(c)] + channel;
        const T share = corners.share(c);
        unroll<Vectors>(
            [&](auto v) { sums[v][c % kSums] += share * load(from + v * kLanes<T>, lanes); });
      });
    });
    unroll<Vectors>([&](auto v) {
      Vec<T> total = sums[v][0] + sums[v][1];
      if constexpr (kSums == 4) total += sums[v][2] + sums[v][3];
      store(output + channel + v * kLanes<T>, total, lanes);
    });
  }

  const ForwardParams& p_;
  SampleBlock<T> block_;
  ValueReader<T> values_;
};

struct BackwardParams : DeformAttnBackwardParams {
  UNIHEAD_KEYWORDS(
    Split split;
    OptionalTensor<4> grad_value;  // Contiguous.
    // (batch, heads, query parts, pixels, head size): the tasks' own sums. Without it, there is one
    // part, which adds straight to `grad_value`.
    OptionalTensor<5> value_sums;
  )

  int64_t sums_index(int64_t image, int64_t head, int64_t part) const {
    return (image * value.size[2] + head) * split.query_parts + part;
  }
};

template <class T>
class BackwardWorker {
 public:
  BackwardWorker(const BackwardParams& p, const Window& window, PartialSums<T>* sums)
      : p_(p),
        head_size_(p.value.size[3]),
        wants_slopes_(p.grad_locations || p.grad_weights),
        sums_(sums),
        block_(p, window),
        values_(p.value, wants_slopes_ ? p.split.repaying_samples(p, window) : 0),
        lost_(head_size_),
        dots_(block_.capacity),
        grad_y_(block_.capacity),
        grad_x_(block_.capacity),
        grad_weight_(block_.capacity) {}

  void operator()(const Task& task) {
    task.for_each_block(block_.max_queries, [&](int64_t head, Range queries) {
      block_.place(task.image, head, queries.begin, queries.size());
      const Strided<const T> gradients{p_.grad_output.at<T>(task.image, queries.begin, head),
                                       p_.grad_output.stride[1], 1};
      for (int64_t query = 0; query < queries.size(); ++query) {
        prefetch_run(gradients.row(query + queries.size()), head_size_);
      }
      if (p_.grad_value) spread(gradients, queries.size(), grad_pixels(task, head));
      if (!wants_slopes_) return;
      dot(gradients, queries.size(), values_.pixels_of(task.image, head));
      find_slopes();
      for (int64_t query = 0; query < queries.size(); ++query) {
        write_slopes(task.image, queries.begin + query, head, query * block_.per_query);
      }
    });
  }

 private:
  struct Dots {
    T corner[kCorners];
  };

  // Ready for the block's corners.
  HeadPixels<T> grad_pixels(const Task& task, int64_t head) {
    if (!p_.value_sums) {
      return {p_.grad_value.at<T>(task.image, 0, head), p_.grad_value.stride[1], lost_.data()};
    }
    PartialSums<T>& sums = sums_[p_.sums_index(task.image, head, task.query_part)];
    sums.reach(block_.reach());
    return {sums.pixel(0), head_size_, lost_.data()};
  }

  // Calls body(sample, its Corners, first channel, vectors of its query's gradient, their lanes).
  template <class Body>
  UNIHEAD_INLINE void for_each_run(Strided<const T> gradients, int64_t queries, Body body) const {
    for (int64_t query = 0; query < queries; ++query) {
      for_each_channel_run<T>(head_size_, [&](int64_t channel, auto vectors, auto lanes) {
        Vec<T> factors[vectors];
        unroll<vectors>([&](auto v) {
          factors[v] = load(gradients.row(query) + channel + v * kLanes<T>, lanes);
        });
        block_.for_each_sample(query, [&](int64_t sample, auto corners) {
          body(sample, corners, channel, factors, lanes);
        });
      });
    }
  }

  // Adds each query's incoming gradient to its corners.
  __attribute__((flatten, noinline)) void spread(Strided<const T> gradients, int64_t queries,
                                                 HeadPixels<T> pixels) const {
    for_each_run(
        gradients, queries,
        [&]<int Vectors>(int64_t, auto corners, int64_t channel, Vec<T>(&factors)[Vectors],
                         auto lanes) {
          unroll<kCorners>([&](auto c) {
            T* to = pixels[corners.pixel(c)] + channel;
            const T share = corners.share(c);
            unroll<Vectors>([&](auto v) { add_to(to + v * kLanes<T>, share * factors[v], lanes); });
          });
        });
  }

  // Dots it with each of them.
  __attribute__((flatten, noinline)) void dot(Strided<const T> gradients, int64_t queries,
                                              HeadPixels<T> pixels) {
    Dots* const dots = dots_.data();
    for_each_run(gradients, queries,
                 [&]<int Vectors>(int64_t sample, auto corners, int64_t channel,
                                  Vec<T>(&factors)[Vectors], auto lanes) {
                   Vec<T> products[kCorners];
                   unroll<kCorners>([&](auto c) {
                     const T* from = pixels[corners.pixel(c)] + channel;
                     products[c] = factors[0] * load(from, lanes);
                     unroll<Vectors - 1>([&](auto v) {
                       products[c] += factors[v + 1] * load(from + (v + 1) * kLanes<T>);
                     });
                   });
                   if (channel == 0) return reduce_sums(products, dots[sample].corner);
                   T more[kCorners];
                   reduce_sums(products, more);
                   unroll<kCorners>([&](auto c) { dots[sample].corner[c] += more[c]; });
                 });
  }

  void find_slopes() const {
    for (int64_t at = 0; at < block_.count; at += kLanes<T>) {
      Vec<T> dots[kCorners];
      std::memcpy(dots, &dots_[at], sizeof dots);
      transpose(dots);
      const BilinearWeights<Vec<T>> samples{load(&block_.down[at]), load(&block_.right[at])};
      const Vec<T> weight = load(&block_.weight[at]);
      store(&grad_y_[at], weight * load(&block_.scale_y[at]) * samples.slope_y(dots));
      store(&grad_x_[at], weight * load(&block_.scale_x[at]) * samples.slope_x(dots));
      store(&grad_weight_[at], samples.blend(dots));
    }
  }

  void write_slopes(int64_t image, int64_t query, int64_t head, int64_t first) const {
    const int64_t samples = block_.per_query;
    if (p_.grad_locations) {
      T* to = p_.grad_locations.at<T>(image, query, head);
      prefetch_run(to + block_.max_queries * p_.grad_locations.stride[1], 2 * samples);
#pragma omp simd
      for (int64_t sample = 0; sample < samples; ++sample) {
        to[2 * sample] = grad_x_[first + sample];
        to[2 * sample + 1] = grad_y_[first + sample];
      }
    }
    if (!p_.grad_weights) return;
    const T *weights = &block_.weight[first], *gradients = &grad_weight_[first];
    T* to = p_.grad_weights.at<T>(image, query, head);
    prefetch_run(to + block_.max_queries * p_.grad_weights.stride[1], samples);
    Vec<T> products{};
    for_each_vector<T>(p_.reference ? samples : 0, [&](int64_t at, auto lanes) {
      products += load(weights + at, lanes) * load(gradients + at, lanes);
    });
    const T mean = reduce_sum(products);
    for_each_vector<T>(samples, [&](int64_t at, auto lanes) {
      const Vec<T> gradient = load(gradients + at, lanes);
      const Vec<T> through_softmax = load(weights + at, lanes) * (gradient - mean);
      store(to + at, p_.reference ? through_softmax : gradient, lanes);
    });
  }

  const BackwardParams& p_;
  const int64_t head_size_;
  const bool wants_slopes_;
  PartialSums<T>* const sums_;
  SampleBlock<T> block_;
  ValueReader<T> values_;
  std::vector<T> lost_;
  std::vector<Dots> dots_;
  Scratch<T> grad_y_, grad_x_, grad_weight_;
};

void forward(const ForwardParams& p, const Window& window, const Context& context) {
  with_real_type(p.value.dtype, [&]<class T>(T) {
    p.split.run(p, context, [&] { return ForwardWorker<T>(p, window); });
  });
}

template <class T>
void add_up(const BackwardParams& p, const PartialSums<T>* sums, const Context& context) {
  constexpr int64_t kPixels = 32;
  const int64_t pixels = p.value.size[1], head_size = p.value.size[3];
  const int64_t blocks = ceil_div(pixels, kPixels);
  parallel_shares(context, p.value.size[0] * blocks, [&](Range items) {
    const Scratch<T> totals(kPixels * head_size);
    for (int64_t item = items.begin; item < items.end; ++item) {
      const int64_t image = item / blocks;
      const Range block = Range::block(item % blocks, kPixels, pixels);
      for (int64_t head = 0; head < p.value.size[2]; ++head) {
        std::fill_n(totals.data(), block.size() * head_size, T{});
        for (int64_t part = 0; part < p.split.query_parts; ++part) {
          sums[p.sums_index(image, head, part)].add_to_totals(block, totals.data());
        }
        copy_matrix<T>(block.size(), head_size, {totals.data(), head_size, 1},
                       {p.grad_value.at<T>(image, block.begin, head), p.grad_value.stride[1], 1});
      }
    }
  });
}

void backward(const BackwardParams& p, const Window& window, const Context& context) {
  with_real_type(p.value.dtype, [&]<class T>(T) {
    const auto [batch, pixels, heads, head_size] = p.value.size;
    std::vector<PartialSums<T>> sums;
    if (p.value_sums) {
      for (int64_t index = 0; index < batch * heads * p.split.query_parts; ++index) {
        sums.emplace_back(p.value_sums.at<T>() + index * pixels * head_size, head_size);
      }
    } else if (p.grad_value) {  // Head by head, threads would share cache lines.
      parallel_shares(context, batch * pixels * heads * head_size, [&](Range share) {
        std::fill_n(p.grad_value.at<T>() + share.begin, share.size(), T{});
      });
    }
    p.split.run(p, context, [&] { return BackwardWorker<T>(p, window, sums.data()); });
    if (p.value_sums) add_up(p, sums.data(), context);
  });
}

const AttentionKernels<ForwardParams, forward> kForward("deform_attn_forward", "dcnv3_forward");
const AttentionKernels<BackwardParams, backward> kBackward("deform_attn_backward",
                                                           "dcnv3_backward");

}  // namespace
}  // namespace unihead::cpu
