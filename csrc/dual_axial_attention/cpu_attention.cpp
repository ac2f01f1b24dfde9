// Dual-axial attention on the CPU, without the CAB.
//
// A thread takes one head of one group, and packs its rows densely. It then works through blocks
// of queries, holding a block's scores as (key, query), small enough for the first-level cache.
// With queries across the lanes, a softmax needs no sums across a vector, and any head size fills
// the vectors. Matrices named `…_t` are (channel, query).

#include "cpu/copy.h"
#include "cpu/matmul.h"
#include "dual_axial_attention/cpu_group.h"

namespace unihead::cpu {
namespace {

// The products and transposes of one block: `width` <= kBlock queries, against `keys` keys.
template <class T, int64_t kBlock>
struct Block {
  int64_t keys, width, head_size;

  void transpose_in(const T* rows, T* columns_t) const {
    copy_matrix<T>(width, head_size, {rows, head_size, 1}, {columns_t, 1, kBlock});
  }

  void transpose_out(const T* columns_t, T* rows) const {
    copy_matrix<T>(width, head_size, {columns_t, 1, kBlock}, {rows, head_size, 1});
  }

  // (key, channel) · (channel, query)
  void sum_over_channels(const T* key_rows, const T* columns_t, T* scores) const {
    matmul<T>(
        {keys, width, head_size, key_rows, head_size, 1, columns_t, kBlock, scores, kBlock, false});
  }

  // (key, channel)ᵀ · (key, query)
  void sum_over_keys(const T* key_rows, const T* scores, T* columns_t) const {
    matmul<T>(
        {head_size, width, keys, key_rows, 1, head_size, scores, kBlock, columns_t, kBlock, false});
  }

  // (key, query) · (query, channel)
  void sum_over_queries(const T* scores, const T* query_rows, T* key_rows, bool accumulate) const {
    matmul<T>({keys, head_size, width, scores, kBlock, 1, query_rows, head_size, key_rows,
               head_size, accumulate});
  }

  // Multiplies one vector of queries, in every channel.
  void scale(T* column_t, Vec<T> factor) const {
    for (T* end = column_t + head_size * kBlock; column_t < end; column_t += kBlock) {
      store(column_t, load(column_t) * factor);
    }
  }

  // Scores in base 2. Both passes get them here, so they agree to the last bit.
  void score(const T* key_rows, const T* query_rows, double factor, T* queries_t, T* scores) const {
    transpose_in(query_rows, queries_t);
    for (int64_t query = 0; query < width; query += kLanes<T>) {
      scale(queries_t + query, broadcast(T(factor * kLog2E)));
    }
    sum_over_channels(key_rows, queries_t, scores);
  }
};

template <class T>
class Forward {
 public:
  Forward(const AttentionForwardParams& p, int64_t longest)
      : p_(p),
        queries_(longest * p.head_size()),
        keys_(longest * p.head_size()),
        values_(longest * p.head_size()),
        columns_t_(p.head_size() * kBlock),
        scores_(longest * kBlock) {}

  void operator()(const Group<T>& group) const {
    group.gather(p_.q, queries_.data());
    group.gather(p_.k, keys_.data());
    group.gather(p_.v, values_.data());
    for (int64_t first = 0; first < group.length; first += kBlock) {
      const Block<T, kBlock> block{group.length, std::min(kBlock, group.padded_length() - first),
                                   group.head_size};
      T* rows = &queries_[first * group.head_size];  // The results replace the queries.
      block.score(keys_.data(), rows, p_.scale, columns_t_.data(), scores_.data());
      Vec<T> totals[kBlock / kLanes<T>];
      for (int64_t query = 0; query < block.width; query += kLanes<T>) {
        group.prefetch_next_heads(first + query, p_.q, p_.k, p_.out, p_.v);
        totals[query / kLanes<T>] = exponentiate(group, first + query, &scores_[query]);
      }
      block.sum_over_keys(values_.data(), scores_.data(), columns_t_.data());
      for (int64_t query = 0; query < block.width; query += kLanes<T>) {
        block.scale(&columns_t_[query], 1 / totals[query / kLanes<T>]);
      }
      block.transpose_out(columns_t_.data(), rows);
    }
    group.scatter(queries_.data(), p_.out);
  }

 private:
  // With AVX-512, three vectors of queries and eight keys or channels fill the registers.
  static constexpr int64_t kBlock = (kVectorBytes == 64 ? 192 : 128) / sizeof(T);

  // Turns one vector of queries' scores into weights, and returns what they sum to.
  Vec<T> exponentiate(const Group<T>& group, int64_t first, T* scores) const {
    T* const end = scores + group.length * kBlock;
    // Two maxima, one from each end, halve the chain of dependent steps.
    Vec<T> peak = load(scores), other_peak = peak;
    for (const T *low = scores, *high = end - kBlock; low <= high; low += kBlock, high -= kBlock) {
      peak = max(peak, load(low));
      other_peak = max(other_peak, load(high));
    }
    peak = max(peak, other_peak);
    Vec<T> total{};
    for (T* score = scores; score < end; score += kBlock) {
      const Vec<T> weight = exp2(load(score) - peak);
      store(score, weight);
      total += weight;
    }
    const Vec<T> logsumexp = peak + log2(total);
    for (int lane = 0; lane < std::min<int64_t>(kLanes<T>, group.length - first); ++lane) {
      group.statistic(p_.logsumexp, first + lane) = logsumexp[lane];
    }
    return total;
  }

  const AttentionForwardParams& p_;
  Scratch<T> queries_, keys_, values_, columns_t_, scores_;
};

template <class T>
class Backward {
 public:
  Backward(const AttentionBackwardParams& p, int64_t longest)
      : p_(p),
        queries_(longest * p.head_size()),
        keys_(longest * p.head_size()),
        values_(longest * p.head_size()),
        grads_(longest * p.head_size()),
        key_grads_(longest * p.head_size()),
        value_grads_(longest * p.head_size()),
        columns_t_(p.head_size() * kBlock),
        weights_(longest * kBlock),
        score_grads_(longest * kBlock) {}

  void operator()(const Group<T>& group) const {
    const bool needs_scores = p_.grad_q || p_.grad_k;
    group.gather(p_.q, queries_.data());
    group.gather(p_.k, keys_.data());
    group.gather(p_.v, values_.data());
    group.gather(p_.grad_out, grads_.data());
    for (int64_t first = 0; first < group.length; first += kBlock) {
      const Block<T, kBlock> block{group.length, std::min(kBlock, group.padded_length() - first),
                                   group.head_size};
      T* query_rows = &queries_[first * group.head_size];  // Their gradients replace them.
      const T* grad_rows = &grads_[first * group.head_size];
      block.score(keys_.data(), query_rows, p_.scale, columns_t_.data(), weights_.data());
      if (needs_scores) {
        block.transpose_in(grad_rows, columns_t_.data());
        block.sum_over_channels(values_.data(), columns_t_.data(), score_grads_.data());
      }
      for (int64_t query = 0; query < block.width; query += kLanes<T>) {
        group.prefetch_next_heads(first + query, p_.q, p_.k, p_.grad_out, p_.grad_q, p_.grad_k,
                                  p_.v, p_.grad_v);
        const Vec<T> total = restore_weights(group, first + query, &weights_[query]);
        if (needs_scores)
          differentiate(group.length, &weights_[query], total, &score_grads_[query]);
      }
      if (p_.grad_v) {
        block.sum_over_queries(weights_.data(), grad_rows, value_grads_.data(), first > 0);
      }
      if (p_.grad_k) {
        block.sum_over_queries(score_grads_.data(), query_rows, key_grads_.data(), first > 0);
      }
      if (p_.grad_q) {
        block.sum_over_keys(keys_.data(), score_grads_.data(), columns_t_.data());
        block.transpose_out(columns_t_.data(), query_rows);
      }
    }
    if (p_.grad_q) group.scatter(queries_.data(), p_.grad_q);
    if (p_.grad_k) group.scatter(key_grads_.data(), p_.grad_k);
    if (p_.grad_v) group.scatter(value_grads_.data(), p_.grad_v, group.axis == 1);
  }

 private:
  static constexpr int64_t kBlock = 128 / sizeof(T);

  // Returns what the weights sum to: 1, but for the rounding of a large log-sum-exp.
  Vec<T> restore_weights(const Group<T>& group, int64_t first, T* scores) const {
    Vec<T> logsumexp{};
    for (int lane = 0; lane < std::min<int64_t>(kLanes<T>, group.length - first); ++lane) {
      logsumexp[lane] = group.statistic(p_.logsumexp, first + lane);
    }
    Vec<T> total{};
    for (T* end = scores + group.length * kBlock; scores < end; scores += kBlock) {
      const Vec<T> weight = exp2(load(scores) - logsumexp);
      store(scores, weight);
      total += weight;
    }
    return total;
  }

  // From the gradients of the weights to those of q · k, in place.
  void differentiate(int64_t keys, const T* weights, Vec<T> total, T* grads) const {
    const int64_t end = keys * kBlock;
    Vec<T> mean{}, other_mean{};
    int64_t key = 0;
    for (; key + kBlock < end; key += 2 * kBlock) {
      mean += load(weights + key) * load(grads + key);
      other_mean += load(weights + key + kBlock) * load(grads + key + kBlock);
    }
    if (key < end) mean += load(weights + key) * load(grads + key);
    mean = (mean + other_mean) / total;
    const Vec<T> scale = T(p_.scale) / total;
    for (key = 0; key < end; key += kBlock) {
      store(grads + key, (load(grads + key) - mean) * load(weights + key) * scale);
    }
  }

  const AttentionBackwardParams& p_;
  Scratch<T> queries_, keys_, values_, grads_, key_grads_, value_grads_;
  Scratch<T> columns_t_, weights_, score_grads_;
};

template <template <class> class Worker, class Params>
void run(const Params& p, const Context& context) {
  with_real_type(p.v.dtype, [&]<class T>(T) { for_each_group<T, Worker<T>>(p, context); });
}

const Kernel kForward("dual_axial_forward", run<Forward, AttentionForwardParams>);
const Kernel kBackward("dual_axial_backward", run<Backward, AttentionBackwardParams>);

}  // namespace
}  // namespace unihead::cpu
