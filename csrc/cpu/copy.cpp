#include "cpu/copy.h"

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace unihead::cpu {
namespace {

template <class T>
__attribute__((flatten)) void transpose_square(const T* from, int64_t from_stride, T* to,
                                               int64_t to_stride) {
  Vec<T> rows[kLanes<T>];
  unroll<kLanes<T>>([&](auto row) { rows[row] = load(from + row * from_stride); });
  transpose(rows);
  unroll<kLanes<T>>([&](auto row) { store(to + row * to_stride, rows[row]); });
}

struct CopyParams {
  Tensor<3> source, destination;

  static CopyParams read(const Arguments& arguments) {
    return {.source = arguments["source"], .destination = arguments["destination"]};
  }
};

void copy_matrices(const CopyParams& p, const Context& context) {
  constexpr int64_t kRowsPerTask = 256;
  const int64_t rows = p.source.size[1], tasks_per_matrix = ceil_div(rows, kRowsPerTask);
  with_real_type(p.source.dtype, [&]<class T>(T) {
    parallel_for(context, p.source.size[0] * tasks_per_matrix, [&](int64_t task) {
      const int64_t matrix = task / tasks_per_matrix, row = task % tasks_per_matrix * kRowsPerTask;
      copy_matrix<T>(
          std::min(kRowsPerTask, rows - row), p.source.size[2],
          {p.source.at<T>(matrix, row), p.source.stride[1], p.source.stride[2]},
          {p.destination.at<T>(matrix, row), p.destination.stride[1], p.destination.stride[2]});
    });
  });
}

const Kernel kCopy("copy_matrices", copy_matrices);

}  // namespace

template <class T>
void copy_matrix(int64_t rows, int64_t columns, Strided<const T> from, Strided<T> to) {
  constexpr int64_t kSide = kLanes<T>;
  if (to.column_stride != 1 && to.row_stride == 1) {  // Write along the contiguous axis.
    std::swap(rows, columns);
    std::swap(from.row_stride, from.column_stride);
    std::swap(to.row_stride, to.column_stride);
  }
  if (to.column_stride == 1 && from.column_stride == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      for_each_vector<T>(columns, [&](int64_t column, auto lanes) {
        const Vec<T> vector = load(from.data + row * from.row_stride + column, lanes);
        store(to.data + row * to.row_stride + column, vector, lanes);
      });
    }
  } else if (to.column_stride == 1 && from.row_stride == 1 && std::min(rows, columns) >= kSide) {
    // The last square along an axis overlaps the one before, so there is no remainder.
    for (int64_t next_row = 0; next_row < rows; next_row += kSide) {
      const int64_t row = std::min(next_row, rows - kSide);
      for (int64_t next_column = 0; next_column < columns; next_column += kSide) {
        const int64_t column = std::min(next_column, columns - kSide);
        transpose_square(from.data + column * from.column_stride + row, from.column_stride,
                         to.data + row * to.row_stride + column, to.row_stride);
      }
    }
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        to.data[row * to.row_stride + column * to.column_stride] =
            from.data[row * from.row_stride + column * from.column_stride];
      }
    }
  }
}

template void copy_matrix(int64_t, int64_t, Strided<const float>, Strided<float>);
template void copy_matrix(int64_t, int64_t, Strided<const double>, Strided<double>);

}  // namespace unihead::cpu
