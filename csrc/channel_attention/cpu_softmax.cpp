// Channel attention's steps on its D×D matrices on the CPU, which are all its work when tokens are
// few. A task takes one head's matrix, a row at a time.
#include <limits>

#include "channel_attention/params.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace unihead::cpu {
namespace {

template <class T>
class Head {
 public:
  Head(const SoftmaxParams& p, int64_t task)
      : p_(p),
        image_(task / p.weights.size[2] / p.weights.size[1]),
        level_(task / p.weights.size[2] % p.weights.size[1]),
        head_(task % p.weights.size[2]),
        size_(p.weights.size[3]),
        is_normalised_(p.statistics.size[3] > size_),
        temperature_(*p.temperature.at<T>(head_)),
        least_square_(p.norm_floor * p.norm_floor),
        inverse_norms_(2 * size_),
        row_(round_up(size_, kLanes<T>)) {
    for (int64_t index = 0; index < 2 * size_; ++index) {
      inverse_norms_[index] =
          is_normalised_ ? 1 / std::sqrt(std::max(squares()[index], least_square_)) : 1;
    }
  }

  void run(const SoftmaxParams&) const {
    // Taking the peak off before scaling keeps the small differences that matter exact.
    const T sign = std::copysign(T(1), temperature_), gain = std::abs(temperature_) * kLog2E;
    const int64_t padded = round_up(size_, kLanes<T>);
    T* row = row_.data();
    std::fill(row + size_, row + padded, -std::numeric_limits<T>::infinity());
    for (int64_t query = 0; query < size_; ++query) {
      for_each_cosine(query, [&](int64_t key, auto lanes, Vec<T> cosine) {
        store(row + key, cosine * sign, lanes);
      });
      Vec<T> peaks = load(row), totals{};
      for (int64_t key = 0; key < padded; key += kLanes<T>) peaks = max(peaks, load(row + key));
      const T peak = reduce_max(peaks);
      for_each_vector<T>(size_, [&](int64_t key, auto lanes) {
        store(row + key, exp2((load(row + key) - peak) * gain), lanes);
        totals += load(row + key, lanes);
      });
      const T inverse = 1 / reduce_sum(totals);
      T* weights = row_of(p_.weights, query);
      for_each_vector<T>(size_, [&](int64_t key, auto lanes) {
        store(weights + key, load(row + key, lanes) * inverse, lanes);
      });
    }
  }

  void run(const SoftmaxBackwardParams& p) const {
    T* pulls = row_of(p.pulls, 0);  // The queries', and then the keys'.
    std::fill_n(pulls, 2 * size_, T{});
    double grad_temperature = 0;  // Its terms mostly cancel.
    for (int64_t query = 0; query < size_; ++query) {
      const T* weights = row_of(p_.weights, query);
      T* grads = row_of(p.grads, query);
      Vec<T> grad_sums{}, cosine_sums{}, pull{};
      for_each_cosine(query, [&](int64_t key, auto lanes, Vec<T> cosine) {
        grad_sums += load(weights + key, lanes) * load(grads + key, lanes);
        cosine_sums += load(weights + key, lanes) * cosine;
      });
      const T mean_grad = reduce_sum(grad_sums), mean_cosine = reduce_sum(cosine_sums);
      const T factor = temperature_ * inverse_norms_[query];
      Vec<T> row_share{};
      for_each_cosine(query, [&](int64_t key, auto lanes, Vec<T> cosine) {
        const Vec<T> grad_logit =
            load(weights + key, lanes) * (load(grads + key, lanes) - mean_grad);
        // A row of those sums to zero but for rounding, which centred cosines do not magnify.
        row_share += grad_logit * (cosine - mean_cosine);
        pull += grad_logit * cosine;
        add_to(pulls + size_ + key, grad_logit * cosine, lanes);
        store(grads + key, grad_logit * factor * load(&inverse_norms_[size_ + key], lanes), lanes);
      });
      grad_temperature += reduce_sum(row_share);
      pulls[query] = reduce_sum(pull);
    }
    *p.grad_temperature.at<T>(image_, level_, head_) = grad_temperature;
    for (int64_t index = 0; is_normalised_ && index < 2 * size_; ++index) {
      const T square = squares()[index];  // The floor has no gradient.
      pulls[index] = square < least_square_ ? 0 : pulls[index] * -temperature_ / square;
    }
  }

 private:
  T* row_of(const Tensor<5>& matrices, int64_t row) const {
    return matrices.at<T>(image_, level_, head_, row);
  }

  const T* squares() const { return row_of(p_.statistics, size_); }

  // Calls body(first key, lanes, their cosines with one query).
  template <class Body>
  UNIHEAD_INLINE void for_each_cosine(int64_t query, Body body) const {
    const T *products = row_of(p_.statistics, query), *of_keys = &inverse_norms_[size_];
    const T of_query = inverse_norms_[query];
    for_each_vector<T>(size_, [&](int64_t key, auto lanes) {
      body(key, lanes, load(products + key, lanes) * of_query * load(of_keys + key, lanes));
    });
  }

  const SoftmaxParams& p_;
  const int64_t image_, level_, head_, size_;
  const bool is_normalised_;
  const T temperature_, least_square_;
  const Scratch<T> inverse_norms_, row_;
};

template <class Params>
void run(const Params& p, const Context& context) {
  with_real_type(p.weights.dtype, [&]<class T>(T) {
    const int64_t heads = p.weights.size[0] * p.weights.size[1] * p.weights.size[2];
    parallel_for(context, heads, [&](int64_t task) { Head<T>(p, task).run(p); });
  });
}

const Kernel kForward("channel_softmax", run<SoftmaxParams>);
const Kernel kBackward("channel_softmax_backward", run<SoftmaxBackwardParams>);

}  // namespace
}  // namespace unihead::cpu
