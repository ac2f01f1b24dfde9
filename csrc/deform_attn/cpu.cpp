// Deformable attention on the CPU.
//
// A task is one head of one image, so that the pixels that nearby queries share stay in its cache,
// and no two tasks add to the same gradient. It takes about 128 samples at a time: first it works
// out all their corners with vectors over the samples, then it visits the corners with vectors over
// the channels. With the addresses known beforehand, many cache misses overlap.
//
// A window keeps the samples near their query, so the cache needs no such help. A task then takes
// many heads, each in turn for the same few queries, and so passes over each tensor only once.
#include <numeric>

#include "cpu/range.h"
#include "deform_attn/cpu_samples.h"

namespace unihead::cpu {
namespace {

// The samples that may repay a dense copy of one head's pixels.
int64_t repaying_samples(const DeformAttnParams& p, const Window& window, int64_t queries) {
  return window ? 0 : queries * p.weights.size[3];
}

template <class T>
class ForwardWorker {
 public:
  ForwardWorker(const DeformAttnForwardParams& p, const Window& window, int64_t queries)
      : p_(p), block_(p, window), values_(p.value, repaying_samples(p, window, queries)) {}

  void attend(int64_t image, Range heads, Range queries) {
    for (int64_t first = queries.begin; first < queries.end; first += block_.max_queries) {
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        attend_block(image, head, first, std::min(block_.max_queries, queries.end - first));
      }
    }
  }

 private:
  void attend_block(int64_t image, int64_t head, int64_t first, int64_t queries) {
    const int64_t head_size = p_.value.size[3];
    values_.read(image, head);
    block_.place(image, head, first, queries);
    block_.aim_at(values_);
    for (int64_t query = 0; query < queries; ++query) {
      T* output = p_.output.at<T>(image, first + query, head);
      int64_t channel = 0;
      for (; channel + 4 * kLanes<T> <= head_size; channel += 4 * kLanes<T>) {
        sum_samples<4>(query, channel, kLanes<T>, output);
      }
      for (; channel + 2 * kLanes<T> <= head_size; channel += 2 * kLanes<T>) {
        sum_samples<2>(query, channel, kLanes<T>, output);
      }
      for_each_vector<T>(head_size - channel, [&](int64_t at, auto lanes) {
        sum_samples<1>(query, channel + at, lanes, output);
      });
    }
  }

  template <int Vectors>
  UNIHEAD_INLINE void sum_samples(int64_t query, int64_t channel, int lanes, T* output) const {
    // Up to eight sums keep the multiply-adds independent.
    constexpr int kSums = std::min(kCorners, 8 / Vectors);
    Vec<T> sums[Vectors][kSums];
    unroll<Vectors>([&](auto v) { unroll<kSums>([&](auto s) { sums[v][s] = Vec<T>{}; }); });
    const int64_t first = query * block_.per_query, last = first + block_.per_query;
    for (int64_t sample = first; sample < last; ++sample) {
      unroll<kCorners>([&](auto c) {
        const T* from = block_.corner(sample, c) + channel;
        const T share = block_.share(sample, c);
        unroll<Vectors>(
            [&](auto v) { sums[v][c % kSums] += share * load(from + v * kLanes<T>, lanes); });
      });
    }
    unroll<Vectors>([&](auto v) {
      Vec<T> total = sums[v][0] + sums[v][1];
      if constexpr (kSums == 4) total += sums[v][2] + sums[v][3];
      store(output + channel + v * kLanes<T>, total, lanes);
    });
  }

  const DeformAttnForwardParams& p_;
  SampleBlock<T> block_;
  HeadPixels<T> values_;
};

struct BackwardParams : DeformAttnBackwardParams {
  UNIHEAD_KEYWORDS(OptionalTensor<4> grad_value;)
};

template <class T>
class BackwardWorker {
 public:
  BackwardWorker(const BackwardParams& p, const Window& window)
      : p_(p),
        head_size_(p.value.size[3]),
        queries_(p.weights.size[1]),
        wants_slopes_(p.grad_locations || p.grad_weights),
        block_(p, window),
        values_(p.value, wants_slopes_ ? repaying_samples(p, window, queries_) : 0),
        grad_values_(p.grad_value, repaying_samples(p, window, queries_)),
        dots_(block_.capacity),
        grad_y_(block_.capacity),
        grad_x_(block_.capacity),
        grad_weight_(block_.capacity) {}

  // There are several heads only with a window, where nothing is copied.
  void differentiate(int64_t image, Range heads) {
    if (p_.grad_value) grad_values_.clear(image, heads.begin);
    for (int64_t first = 0; first < queries_; first += block_.max_queries) {
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        differentiate_block(image, head, first, std::min(block_.max_queries, queries_ - first));
      }
    }
    if (p_.grad_value) grad_values_.write_back();
  }

 private:
  struct Dots {
    T corner[kCorners];
  };

  void differentiate_block(int64_t image, int64_t head, int64_t first, int64_t queries) {
    const auto for_each_query = [&](auto body) {
      for (int64_t query = 0; query < queries; ++query)
        body(first + query, query * block_.per_query);
    };
    block_.place(image, head, first, queries);
    if (p_.grad_value) {
      grad_values_.select(image, head);
      block_.aim_at(grad_values_);
      for_each_query([&](int64_t query, int64_t sample) {
        spread(p_.grad_output.at<T>(image, query, head), sample);
      });
    }
    if (wants_slopes_) {
      values_.read(image, head);
      block_.aim_at(values_);
      for_each_query([&](int64_t query, int64_t sample) {
        dot(p_.grad_output.at<T>(image, query, head), sample);
      });
      find_slopes();
      for_each_query(
          [&](int64_t query, int64_t sample) { write_slopes(image, query, head, sample); });
    }
  }

  // Adds one query's incoming gradient to its corners.
  void spread(const T* gradient, int64_t first) const {
    const int64_t last = first + block_.per_query;
    for_each_vector<T>(head_size_, [&](int64_t at, auto lanes) {
      const Vec<T> factor = load(gradient + at, lanes);
      for (int64_t sample = first; sample < last; ++sample) {
        unroll<kCorners>([&](auto c) {
          add_to(block_.corner(sample, c) + at, block_.share(sample, c) * factor, lanes);
        });
      }
    });
  }

  // Dots one query's incoming gradient with each of its corners.
  void dot(const T* gradient, int64_t first) {
    for (int64_t sample = first; sample < first + block_.per_query; ++sample) {
      Vec<T> products[kCorners] = {};
      for_each_vector<T>(head_size_, [&](int64_t at, auto lanes) {
        const Vec<T> factor = load(gradient + at, lanes);
        unroll<kCorners>(
            [&](auto c) { products[c] += factor * load(block_.corner(sample, c) + at, lanes); });
      });
      reduce_sums(products, dots_[sample].corner);
    }
  }

  void find_slopes() const {
    for (int64_t at = 0; at < block_.count; at += kLanes<T>) {
      Vec<T> dots[kCorners];
      std::memcpy(dots, &dots_[at], sizeof dots);
      transpose(dots);
      const auto& samples = block_.bilinear[at / kLanes<T>];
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
#pragma omp simd
      for (int64_t sample = 0; sample < samples; ++sample) {
        to[2 * sample] = grad_x_[first + sample];
        to[2 * sample + 1] = grad_y_[first + sample];
      }
    }
    if (!p_.grad_weights) return;
    const T *weights = &block_.weight[first], *gradients = &grad_weight_[first];
    T* to = p_.grad_weights.at<T>(image, query, head);
    Vec<T> products{};
    for_each_vector<T>(samples, [&](int64_t at, auto lanes) {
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
  const int64_t head_size_, queries_;
  const bool wants_slopes_;
  SampleBlock<T> block_;
  HeadPixels<T> values_, grad_values_;
  std::vector<Dots> dots_;
  Scratch<T> grad_y_, grad_x_, grad_weight_;
};

void forward(const DeformAttnForwardParams& p, const Window& window, const Context& context) {
  const int64_t heads = p.value.size[2], queries = p.weights.size[1];
  // The forward pass adds to nothing shared, so spare threads can split a head's queries.
  const int64_t head_parts = window ? 1 : heads;
  const int64_t parts = ceil_div(int64_t{context.threads}, p.value.size[0] * head_parts);
  const int64_t part_queries = ceil_div(queries, parts);
  with_real_type(p.value.dtype, [&]<class T>(T) {
    parallel_workers(context, p.value.size[0] * head_parts * parts, [&] {
      return [&, worker = ForwardWorker<T>(p, window, part_queries)](int64_t task) mutable {
        worker.attend(task / parts / head_parts,
                      Range::share(task / parts % head_parts, head_parts, heads),
                      Range::share(task % parts, parts, queries));
      };
    });
  });
}

void backward(const BackwardParams& p, const Window& window, const Context& context) {
  const int64_t heads = p.value.size[2];
  // The fewest parts that give every thread as many tasks as any other.
  const int64_t even_parts = context.threads / std::gcd<int64_t>(context.threads, p.value.size[0]);
  const int64_t parts = window ? std::min(heads, even_parts) : heads;
  with_real_type(p.value.dtype, [&]<class T>(T) {
    const int64_t samples = repaying_samples(p, window, p.weights.size[1]);
    if (p.grad_value && !HeadPixels<T>::copies(p.grad_value, samples)) {
      constexpr int64_t kPiece = 1 << 16;  // Head by head, threads would share cache lines.
      const int64_t count = p.value.size[0] * p.value.size[1] * heads * p.value.size[3];
      parallel_for(context, ceil_div(count, kPiece), [&](int64_t piece) {
        std::fill_n(p.grad_value.at<T>() + piece * kPiece, std::min(kPiece, count - piece * kPiece),
                    T(0));
      });
    }
    parallel_workers(context, p.value.size[0] * parts, [&] {
      return [&, worker = BackwardWorker<T>(p, window)](int64_t task) mutable {
        worker.differentiate(task / parts, Range::share(task % parts, parts, heads));
      };
    });
  });
}

const AttentionKernels<DeformAttnForwardParams, forward> kForward("deform_attn_forward",
                                                                  "dcnv3_forward");
const AttentionKernels<BackwardParams, backward> kBackward("deform_attn_backward",
                                                           "dcnv3_backward");

}  // namespace
}  // namespace unihead::cpu
