// A group is the tokens that attend to one another: `stripe` columns or rows of one level. This
// file hands groups to threads, and moves one head of a group between a tensor and dense rows.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "dual_axial_attention/params.h"

namespace unihead::cpu {

// One head of one group.
template <class T>
struct Group {
  int64_t image, axis, head, head_size;
  const int64_t* tokens;
  int64_t length;
  bool has_next_head;  // Whether this thread takes it next.

  // Queries lie across a vector's lanes, so their number is rounded up.
  int64_t padded_length() const { return round_up(length, kLanes<T>); }

  T* row(const Tensor<5>& tensor, int64_t position) const {
    return tensor.at<T>(image, tokens[position], axis, head);
  }

  T* row(const Tensor<4>& values, int64_t position) const {
    return values.at<T>(image, tokens[position], head);
  }

  T& statistic(const Tensor<4>& tensor, int64_t position) const {
    return *tensor.at<T>(image, tokens[position], axis, head);
  }

  // Fills `padded_length` rows, the extra ones with zeros.
  template <int Rank>
  void gather(const Tensor<Rank>& tensor, T* rows) const {
    for_each_vector_of(tensor, rows, [](const T* token, T* dense, auto lanes) {
      store(dense, load(token, lanes), lanes);
    });
    std::fill_n(rows + length * head_size, (padded_length() - length) * head_size, T{});
  }

  template <int Rank>
  void scatter(T* rows, const Tensor<Rank>& tensor, bool accumulate = false) const {
    for_each_vector_of(tensor, rows, [=](T* token, const T* dense, auto lanes) {
      const Vec<T> vector = load(dense, lanes);
      store(token, accumulate ? vector + load(token, lanes) : vector, lanes);
    });
  }

  // Calls body(a vector's place in the tensor, its place in the dense rows, lanes).
  template <int Rank, class Body>
  UNIHEAD_INLINE void for_each_vector_of(const Tensor<Rank>& tensor, T* rows, Body body) const {
    const Group self = *this;  // A copy, which the stores cannot be thought to change.
    const int64_t stride = tensor.stride[1];
    T* const first = row(tensor, 0) - tokens[0] * stride;
    const auto cover = [&](auto channels) {
      for (int64_t position = 0; position < self.length; ++position, rows += channels) {
        T* token = first + self.tokens[position] * stride;
        for_each_vector<T>(channels,
                           [&](int64_t at, auto lanes) { body(token + at, rows + at, lanes); });
      }
    };
    // UniHead's heads are too short to pay for a loop.
    head_size == 16 ? cover(std::integral_constant<int64_t, 16>{}) : cover(self.head_size);
  }

  // Starts to fetch the next head's rows at one vector of positions. A head has about one cache
  // line in each token, too far apart for the processor to foresee.
  template <int Rank>
  UNIHEAD_INLINE void prefetch_next_head(const Tensor<Rank>& tensor, int64_t first) const {
    if (!has_next_head || !tensor) return;
    for (int64_t position = first; position < std::min(first + kLanes<T>, length); ++position) {
      prefetch(row(tensor, position) + tensor.stride[Rank - 2]);
    }
  }

  UNIHEAD_INLINE void prefetch_next_heads(int64_t first, const auto&... tensors) const {
    (prefetch_next_head(tensors, first), ...);
  }
};

// Calls a Worker for each head of each group. All columns are finished before any row starts, so
// rows may add to what columns wrote. Each thread makes one Worker(p, longest padded length).
template <class T, class Worker, class Params>
void for_each_group(const Params& p, const Context& context) {
  struct Lines {
    int64_t first_token, count, line_step, length, token_step;
  };
  for (const int64_t axis : {0, 1}) {
    std::vector<Lines> groups;
    int64_t longest = 0;
    for (int level = 0; level < p.sizes.count; ++level) {
      const int64_t height = p.sizes.height[level], width = p.sizes.width[level];
      const Lines all = axis == 0 ? Lines{p.sizes.start[level], width, 1, height, width}
                                  : Lines{p.sizes.start[level], height, width, width, 1};
      for (int64_t line = 0; line < all.count; line += p.stripe) {
        Lines& group = groups.emplace_back(all);
        group.first_token += line * all.line_step;
        group.count = std::min(p.stripe, all.count - line);
        longest = std::max(longest, group.count * group.length);
      }
    }
    // A group's heads share memory pages, so they stay together unless threads would go idle.
    const int64_t count = p.batch() * std::ssize(groups);
    const int64_t heads_per_task = count >= 4 * context.threads ? p.heads() : 1;
    const int64_t tasks_per_group = p.heads() / heads_per_task;

    parallel_workers(context, count * tasks_per_group, [&] {
      return [&, worker = Worker(p, round_up(longest, kLanes<T>)),
              tokens = Scratch<int64_t>(longest)](int64_t task) {
        const int64_t index = task / tasks_per_group, image = index / std::ssize(groups);
        const Lines& lines = groups[index % std::ssize(groups)];
        int64_t length = 0;
        for (int64_t line = 0; line < lines.count; ++line) {
          for (int64_t along = 0; along < lines.length; ++along) {
            tokens[length++] =
                lines.first_token + line * lines.line_step + along * lines.token_step;
          }
        }
        const int64_t first = task % tasks_per_group * heads_per_task, end = first + heads_per_task;
        for (int64_t head = first; head < end; ++head) {
          worker(Group<T>{image, axis, head, p.head_size(), tokens.data(), length, head + 1 < end});
        }
      };
    });
  }
}

}  // namespace unihead::cpu
