// The weights as the CPU kernels multiply by them: a matrix with a row for each sample of a slab,
// and a column for each output of that sample's group.
#pragma once

#include "deform_conv/cpu_planes.h"

namespace unihead::cpu {

struct ConvSizes {
  template <class Params>  // Of either pass.
  explicit ConvSizes(const Params& p)
      : batch(p.input.size[0]),
        pixels(p.offset.size[1]),
        channels(p.input.size[2]),
        group_channels(channels / p.groups),
        outputs(p.weight.size[0]),
        group_outputs(outputs / p.groups) {}

  // Then the weights are applied channel by channel, with no matrix multiplication.
  bool is_depthwise() const { return group_channels == 1 && group_outputs == 1; }

  // Calls body(group, the slab's rows that belong to it, counted from its first).
  template <class Body>
  void for_each_group(const Slab& slab, Body body) const {
    slab.channels.for_each_group(group_channels, [&](int64_t group, Range part) {
      const int64_t first = part.begin - slab.channels.begin;
      body(group, Range{first, first + slab.taps.size() * part.size()});
    });
  }

  int64_t batch, pixels, channels, group_channels, outputs, group_outputs;
};

// Some channels, taps and outputs of a group, in a weight tensor and in such a matrix.
template <class T>
class WeightBlock {
 public:
  // The tensor is contiguous or channels-last. The matrix starts at the block's first number.
  WeightBlock(const Tensor<4>& tensor, Range channels, Range taps, Range outputs, Strided<T> matrix)
      : tensor_(tensor), channels_(channels), taps_(taps), outputs_(outputs), matrix_(matrix) {}

  void pack(const ConvSizes& sizes) const {
    for_each_matrix(sizes, [](int64_t rows, int64_t columns, Strided<T> tensor, Strided<T> matrix) {
      copy_matrix<T>(rows, columns, tensor, matrix);
    });
  }

  void unpack(const ConvSizes& sizes) const {
    for_each_matrix(sizes, [](int64_t rows, int64_t columns, Strided<T> tensor, Strided<T> matrix) {
      copy_matrix<T>(rows, columns, matrix, tensor);
    });
  }

 private:
  struct Axis {
    int64_t size, tensor_stride, matrix_stride;

    // A copy is vectorised if its two axes include each side's contiguous one.
    int64_t worth() const { return tensor_stride == 1 || matrix_stride == 1 ? size : 0; }
  };

  template <class Body>
  void for_each_matrix(const ConvSizes& sizes, Body body) const {
    const bool is_depthwise = sizes.is_depthwise(), is_channels_last = tensor_.stride[1] == 1;
    const int64_t all_taps = tensor_.size[2] * tensor_.size[3];
    const int64_t output_step = all_taps * sizes.group_channels;
    const int64_t tap_step = is_channels_last ? sizes.group_channels : 1;
    const int64_t channel_step = is_channels_last && !is_depthwise ? 1 : all_taps;
    const int64_t run = is_depthwise ? sizes.channels : sizes.group_channels;
    channels_.for_each_group(run, [&](int64_t group, Range part) {
      Axis axes[] = {{taps_.size(), tap_step, channels_.size() * matrix_.row_stride},
                     {part.size(), channel_step, matrix_.row_stride},
                     {outputs_.size(), output_step, matrix_.column_stride}};
      std::ranges::sort(axes, {}, [](Axis axis) { return std::pair(axis.worth(), axis.size); });
      const auto [outer, rows, columns] = axes;
      T* tensor = tensor_.at<T>() + (group * sizes.group_outputs + outputs_.begin) * output_step +
                  (part.begin - group * run) * channel_step + taps_.begin * tap_step;
      T* matrix = matrix_.row(part.begin - channels_.begin);
      for (int64_t index = 0; index < outer.size; ++index) {
        body(rows.size, columns.size,
             {tensor + index * outer.tensor_stride, rows.tensor_stride, columns.tensor_stride},
             {matrix + index * outer.matrix_stride, rows.matrix_stride, columns.matrix_stride});
      }
    });
  }

  const Tensor<4>& tensor_;
  const Range channels_, taps_, outputs_;
  const Strided<T> matrix_;
};

// c = a · b element by element, added to c if `accumulate`. Rows are contiguous. With a row stride
// of zero, one row of b serves all, or one row of c takes the sum.
template <class T>
void multiply_elements(int64_t rows, int64_t columns, Strided<const T> a, Strided<const T> b,
                       Strided<T> c, bool accumulate) {
  for (int64_t row = 0; row < rows; ++row) {
    T* to = c.data + row * c.row_stride;
    for_each_vector<T>(columns, [&](int64_t at, auto lanes) {
      const Vec<T> product = load(a.data + row * a.row_stride + at, lanes) *
                             load(b.data + row * b.row_stride + at, lanes);
      store(to + at, accumulate ? load(to + at, lanes) + product : product, lanes);
    });
  }
}

}  // namespace unihead::cpu
