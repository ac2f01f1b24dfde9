// DCNv3's sampling grid, which makes it one level of deformable attention.
//
// A query is an output pixel, a head is a group, and a sample is a tap, with x as the outer loop.
// With c = dilation · (kernel - 1) / 2, tap i of output column o samples at
//
//   x = (o · stride - padding + c) + (i · dilation - c + dx) · offset_scale
//
// and likewise for y. The first term is the query's centre, and i · dilation - c the tap's reach.
#pragma once

#include "common/kernel.h"

namespace unihead {

// A value-initialised window is false, and leaves the samples to DeformAttnParams.
struct Window {
  UNIHEAD_KEYWORDS(
    int kernel_h, kernel_w, stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w;
    int output_width;
    double offset_scale;
    bool remove_center;
  )

  struct Point {
    int x, y;
  };

  UNIHEAD_INLINE explicit operator bool() const { return kernel_h > 0; }

  UNIHEAD_INLINE Point centre(int row, int column) const {
    return {column * stride_w - padding_w + half_width(),
            row * stride_h - padding_h + half_height()};
  }

  UNIHEAD_INLINE Point reach(int tap) const {
    if (remove_center && tap >= kernel_h * kernel_w / 2) ++tap;
    return {tap / kernel_h * dilation_w - half_width(),
            tap % kernel_h * dilation_h - half_height()};
  }

  UNIHEAD_INLINE int half_width() const { return dilation_w * (kernel_w - 1) / 2; }
  UNIHEAD_INLINE int half_height() const { return dilation_h * (kernel_h - 1) / 2; }
};

// One pass as two kernels: deformable attention's, and DCNv3's, which also takes a window.
template <class Params, void (*kRun)(const Params&, const Window&, const Context&)>
struct AttentionKernels {
  struct Windowed {
    UNIHEAD_KEYWORDS(
      Params params;
      Window window;
    )
  };

  AttentionKernels(const char* attention_name, const char* dcnv3_name)
      : attention(attention_name, run), dcnv3(dcnv3_name, run_windowed) {}

  static void run(const Params& params, const Context& context) { kRun(params, {}, context); }
  static void run_windowed(const Windowed& all, const Context& context) {
    kRun(all.params, all.window, context);
  }

  const Kernel attention, dcnv3;
};

}  // namespace unihead
