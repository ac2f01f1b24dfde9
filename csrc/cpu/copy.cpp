#include "cpu/copy.h"

#include "cpu/storage.h"

namespace unihead::cpu {
namespace {

// `rows` and `columns` are those of `to`, and at most a vector's lanes.
template <class From, class To, class Rows, class Columns>
__attribute__((flatten)) void transpose_square(Rows rows, Columns columns, const From* from,
                                               int64_t from_stride, To* to, int64_t to_stride) {
  using T = Real<From>;
  Vec<T> lines[kLanes<T>];
  unroll<kLanes<T>>([&](auto line) {
    lines[line] = line < columns ? load(from + line * from_stride, rows) : Vec<T>{};
  });
  transpose(lines);
  unroll<kLanes<T>>([&](auto line) {
    if (line < rows) store(to + line * to_stride, lines[line], columns);
  });
}

template <class S>
Strided<S> matrix_of(const TokenWindow& window) {
  const Tensor<3>& tensor = window.tensor;
  return {tensor.at<S>(window.image, window.tokens.begin, window.channels.begin), tensor.stride[1],
          tensor.stride[2]};
}

// Calls body(S{}) with the type that the window's tensor holds.
template <class T, class Body>
void with_stored_type(const TokenWindow& window, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (window.tensor.dtype == DType::bfloat16) return body(Bfloat16{});
  }
  body(T{});
}

}  // namespace

template <class From, class To>
void copy_matrix(int64_t rows, int64_t columns, Strided<const From> from, Strided<To> to) {
  using T = Real<From>;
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
    if (tall == kSide) return cover(kWhole, wide);
    if (wide == kSide) return cover(tall, kWhole);
    cover(tall, wide);
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        const From* source = from.from(row, column).data;
        if constexpr (std::is_same_v<From, To>) {
          *to.from(row, column).data = *source;
        } else {
          store(to.from(row, column).data, load(source, 1), 1);
        }
      }
    }
  }
}

template <class T>
void TokenWindow::read(Strided<T> to) const {
  with_stored_type<T>(*this, [&]<class S>(S) {
    copy_matrix<S, T>(tokens.size(), channels.size(), matrix_of<S>(*this), to);
  });
}

template <class T>
void TokenWindow::write(Strided<const T> from) const {
  with_stored_type<T>(*this, [&]<class S>(S) {
    copy_matrix<T, S>(tokens.size(), channels.size(), from, matrix_of<S>(*this));
  });
}

void TokenWindow::prefetch() const {
  const int64_t bytes = tensor.dtype == DType::bfloat16  ? 2
                        : tensor.dtype == DType::float32 ? 4
                                                         : 8;
  const bool is_channels_last = tensor.stride[2] == 1;
  const int64_t runs = (is_channels_last ? tokens : channels).size();
  const int64_t length = (is_channels_last ? channels : tokens).size() * bytes;
  auto run = reinterpret_cast<uintptr_t>(tensor.data) +
             tensor.offset(image, tokens.begin, channels.begin) * bytes;
  for (int64_t index = 0; index < runs; ++index) {
    for (int64_t at = 0; at < length; at += 64) cpu::prefetch(reinterpret_cast<void*>(run + at));
    run += tensor.stride[is_channels_last ? 1 : 2] * bytes;
  }
}

template void copy_matrix(int64_t, int64_t, Strided<const float>, Strided<float>);
template void copy_matrix(int64_t, int64_t, Strided<const double>, Strided<double>);
template void TokenWindow::read(Strided<float>) const;
template void TokenWindow::read(Strided<double>) const;
template void TokenWindow::write(Strided<const float>) const;
template void TokenWindow::write(Strided<const double>) const;

}  // namespace unihead::cpu
