#include "cpu/copy.h"

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace unihead::cpu {
namespace {

// `rows` and `columns` are those of `to`, and at most a vector's lanes.
template <class T, class Count>
__attribute__((flatten)) void transpose_square(Count rows, Count columns, const T* from,
                                               int64_t from_stride, T* to, int64_t to_stride) {
  Vec<T> lines[kLanes<T>];
  unroll<kLanes<T>>([&](auto line) {
    lines[line] = line < columns ? load(from + line * from_stride, rows) : Vec<T>{};
  });
  transpose(lines);
  unroll<kLanes<T>>([&](auto line) {
    if (line < rows) store(to + line * to_stride, lines[line], columns);
  });
}

struct CopyParams {
  UNIHEAD_KEYWORDS(Tensor<3> source, destination;)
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
  const int tall = std::min(rows, kSide), wide = std::min(columns, kSide);
  // Only AVX-512 loads and stores part of a vector as cheaply as all of it.
  constexpr int kWorthASquare = kSide * kSide / (kVectorBytes == 64 ? 4 : 1);
  if (to.column_stride == 1 && from.column_stride == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      for_each_vector<T>(columns, [&](int64_t column, auto lanes) {
        const Vec<T> vector = load(from.data + row * from.row_stride + column, lanes);
        store(to.data + row * to.row_stride + column, vector, lanes);
      });
    }
  } else if (to.column_stride == 1 && from.row_stride == 1 && tall * wide >= kWorthASquare) {
    // The last square along an axis overlaps the one before, so there is no remainder.
    const auto cover = [&](auto square_rows, auto square_columns) {
      for (int64_t next_row = 0; next_row < rows; next_row += kSide) {
        const int64_t row = std::min(next_row, rows - tall);
        for (int64_t next_column = 0; next_column < columns; next_column += kSide) {
          const int64_t column = std::min(next_column, columns - wide);
          transpose_square(square_rows, square_columns, from.from(row, column).data,
                           from.column_stride, to.from(row, column).data, to.row_stride);
        }
      }
    };
    constexpr std::integral_constant<int, kSide> kWhole;
    if (tall * wide == kSide * kSide) return cover(kWhole, kWhole);
    cover(tall, wide);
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
