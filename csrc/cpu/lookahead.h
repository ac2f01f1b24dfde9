// Rows that a thread will need next. A matrix product leaves the memory idle, so its tiles ask for
// them a little at a time, and they have arrived when their turn comes.
#pragma once

#include <algorithm>
#include <cstdint>

namespace unihead::cpu {

class Lookahead {
 public:
  struct Run {
    const char* first;
    int64_t bytes;
  };

  // What is added last is taken first. It is only a hint, so there may be no room for it.
  template <class T>
  void add(const T* first, int64_t stride, int64_t rows, int64_t columns) {
    if (count_ == kCapacity || rows <= 0) return;
    constexpr int64_t kBytes = sizeof(T);
    pending_[count_++] = {reinterpret_cast<const char*>(first), stride * kBytes, rows,
                          columns * kBytes, 0};
  }

  bool empty() const { return count_ == 0; }

  // Up to `most` bytes of the next row.
  Run take(int64_t most) {
    Matrix& next = pending_[count_ - 1];
    const Run run{next.row + next.taken, std::min(most, next.row_bytes - next.taken)};
    next.taken += run.bytes;
    if (next.taken < next.row_bytes) return run;
    if (--next.rows == 0) {
      --count_;
    } else {
      next.row += next.stride_bytes, next.taken = 0;
    }
    return run;
  }

 private:
  struct Matrix {
    const char* row;
    int64_t stride_bytes, rows, row_bytes, taken;
  };

  static constexpr int kCapacity = 4;
  Matrix pending_[kCapacity];
  int count_ = 0;
};

}  // namespace unihead::cpu
