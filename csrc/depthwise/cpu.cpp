// One link of a depthwise chain: normalise, convolve, apply GELU, and sum for the next norm.
//
// A task takes a run of tokens of one image's level, with all their channels, so it reads and
// writes memory in order. Its sums go to a row of its own, which makes them repeatable. It
// takes neighbours in a row together, so that they share the loads of inputs, weights and sums.
#include "cpu/gelu.h"
#include "cpu/range.h"
#include "cpu/storage.h"
#include "depthwise/cpu_window.h"
#include "depthwise/params.h"

namespace unihead::cpu {
namespace {

template <class S, int Size>
class Task {
  using T = Real<S>;
  static constexpr int kTaps = Size * Size;

 public:
  Task(const DepthwiseParams& params, int64_t index)
      : params_(params),
        channels_(params.input.size[2]),
        part_(index % params.parts),
        image_(index / params.parts % params.input.size[0]),
        level_(index / params.parts / params.input.size[0]),
        height_(params.sizes.height[level_]),
        width_(params.sizes.width[level_]),
        tokens_(Range::share(part_, params.parts, height_ * width_)),
        scratch_(5 * channels_) {
    for (int64_t c = 0; c < channels_; ++c) {
      gain()[c] = inverse_deviation(c) * scale(c);
      offset()[c] = (params.shift ? *params.shift.at<T>(c) : 0) - mean(c) * gain()[c];
    }
  }

  void run(const DepthwiseForwardParams& pass) const {
    S* output = in_level(pass.output);
    T* sums = pass.sums ? zeroed_sums(pass.sums) : nullptr;
    T* pivot = spare(0);
    const bool activate = params_.gelu;
    if (sums) {
      // Every task of a level finds the same pivot: the first image's output at the centre.
      const Window<Size, 1> centre{height_ / 2, width_ / 2, height_, width_};
      convolve(0, centre, [&](int64_t c, auto lanes, const auto& conv) {
        store(pivot + c, activate ? gelu(conv[0]).value : conv[0], lanes);
      });
      if (image_ == 0 && part_ == 0) std::copy_n(pivot, channels_, pass.pivots.at<T>(level_));
    }
    const int64_t channels = channels_;
    for_each_window<Size>(tokens_, height_, width_, [&](auto window) {
      S* first = output + window.first() * channels;
      convolve(image_, window, [=](int64_t c, auto lanes, const auto& conv) {
        Vec<T> distances{}, squares{};
        const Vec<T> origin = sums ? load(pivot + c, lanes) : Vec<T>{};
        unroll<decltype(window)::kTokens>([&](auto token) {
          const Vec<T> value = rounded<S>(activate ? gelu(conv[token]).value : conv[token]);
          store(first + token * channels + c, value, lanes);
          distances += value - origin;
          squares += (value - origin) * (value - origin);
        });
        if (!sums) return;
        add_to(sums + c, distances, lanes);
        add_to(sums + channels + c, squares, lanes);
      });
    });
  }

  // From the gradients of the output and of its moments to that of the convolution.
  void run(const ActivationBackwardParams& pass) const {
    // Through the moments, an output's gradient gains `constant + linear · (output - mean)`.
    T *constant = spare(0), *linear = spare(1), *means = spare(2);
    std::fill_n(constant, 3 * channels_, T{});
    const int64_t count = params_.input.size[0] * height_ * width_;
    for (int64_t c = 0; pass.grad_output_moments && count > 1 && c < channels_; ++c) {
      const auto &moments = pass.output_moments, &grads = pass.grad_output_moments;
      const T inverse = *moments.at<T>(1, level_, c);
      linear[c] = -*grads.at<T>(1, level_, c) * inverse * inverse * inverse / count;
      constant[c] = *grads.at<T>(0, level_, c) / count;
      means[c] = *moments.at<T>(0, level_, c);
    }
    const int64_t channels = channels_;
    for_each_window<Size>(tokens_, height_, width_, [&](auto window) {
      const S* grad_output = in_level(pass.grad_output) + window.first() * channels;
      S* grad_conv = in_level(pass.grad_conv) + window.first() * channels;
      convolve(image_, window, [=](int64_t c, auto lanes, const auto& conv) {
        unroll<decltype(window)::kTokens>([&](auto token) {
          const auto [value, slope] = gelu(conv[token]);
          const Vec<T> distance = rounded<S>(value) - load(means + c, lanes);
          const Vec<T> extra = load(constant + c, lanes) + load(linear + c, lanes) * distance;
          const int64_t at = token * channels + c;
          store(grad_conv + at, (load(grad_output + at, lanes) + extra) * slope, lanes);
        });
      });
    });
  }

  // From the convolution's gradient to the input's, and to this task's share of the gradients of
  // each tap, the bias, the scale, the shift, the mean and the inverse deviation.
  void run(const DepthwiseBackwardParams& pass) const {
    const int64_t channels = channels_;
    T* of_taps = zeroed_sums(pass.sums);
    T* of_bias = of_taps + kTaps * channels;
    T *of_scale = of_bias + channels, *of_shift = of_scale + channels;
    T *of_mean = of_shift + channels, *of_inverse = of_mean + channels;
    const S* grad_conv = in_level(pass.grad_conv);
    const T *weight = params_.weight.at<T>(), *gains = gain(), *offsets = offset();
    T* means = spare(0);
    for (int64_t c = 0; c < channels; ++c) means[c] = mean(c);

    for_each_window<Size>(tokens_, height_, width_, [&](auto window) __attribute__((flatten)) {
      constexpr int kTokens = decltype(window)::kTokens;
      const int64_t first = window.first() * channels;
      const S* input = in_level(params_.input) + first;
      S* grad_input = in_level(pass.grad_input) + first;
      for_each_vector<T>(channels, [=](int64_t c, auto lanes) {
        const Vec<T> factor = load(gains + c, lanes), term = load(offsets + c, lanes);
        Vec<T> normal[kTokens], grad_normal[kTokens] = {}, tap_sums[kTaps] = {};
        unroll<kTokens>(
            [&](auto t) { normal[t] = load(input + t * channels + c, lanes) * factor + term; });
        window.for_each_tap(
            [&](int64_t source) { return load(grad_conv + source * channels + c, lanes); },
            [&](auto t, auto mirrored, Vec<T> grad) {
              constexpr int kTap = kTaps - 1 - mirrored;  // By which that neighbour read token t.
              grad_normal[t] += grad * load(weight + kTap * channels + c, lanes);
              tap_sums[kTap] += grad * normal[t];
            });
        unroll<kTaps>(
            [&](auto tap) { add_to(of_taps + tap * channels + c, tap_sums[tap], lanes); });

        Vec<T> bias_sum{}, scale_sum{}, shift_sum{};
        unroll<kTokens>([&](auto t) {
          const int64_t at = t * channels + c;
          bias_sum += load(grad_conv + first + at, lanes);
          scale_sum += grad_normal[t] * (load(input + at, lanes) - load(means + c, lanes));
          shift_sum += grad_normal[t];
          store(grad_input + at, grad_normal[t] * factor, lanes);
        });
        add_to(of_bias + c, bias_sum, lanes);
        add_to(of_scale + c, scale_sum, lanes);
        add_to(of_shift + c, shift_sum, lanes);
      });
    });
    for (int64_t c = 0; c < channels; ++c) {
      of_mean[c] = -of_shift[c] * gains[c];
      of_inverse[c] = of_scale[c] * scale(c);
      of_scale[c] *= inverse_deviation(c);
    }
  }

 private:
  T mean(int64_t c) const { return params_.moments ? *params_.moments.at<T>(0, level_, c) : 0; }
  T inverse_deviation(int64_t c) const {
    return params_.moments ? *params_.moments.at<T>(1, level_, c) : 1;
  }
  T scale(int64_t c) const { return params_.scale ? *params_.scale.at<T>(c) : 1; }

  // The convolution reads input · gain + offset.
  T* gain() const { return scratch_.data(); }
  T* offset() const { return scratch_.data() + channels_; }
  T* spare(int index) const { return scratch_.data() + (2 + index) * channels_; }

  S* in_level(const Tensor<3>& tokens) const {
    return tokens.at<S>(image_, params_.sizes.start[level_]);
  }

  T* zeroed_sums(const Tensor<5>& of_all_tasks) const {
    T* sums = of_all_tasks.at<T>(level_, image_, part_);
    std::fill_n(sums, of_all_tasks.size[3] * channels_, T{});
    return sums;
  }

  // Calls body(first channel, lanes, the convolution there of each of the window's tokens).
  template <int Tokens, class Body>
  __attribute__((flatten)) void convolve(int64_t image, Window<Size, Tokens> window,
                                         Body body) const {
    const int64_t channels = channels_;
    const S* input = params_.input.at<S>(image, params_.sizes.start[level_]);
    const T *weight = params_.weight.at<T>(), *bias = params_.bias.at<T>();
    const T *gains = gain(), *offsets = offset();
    for_each_vector<T>(channels, [=](int64_t c, auto lanes) {
      const Vec<T> factor = load(gains + c, lanes), term = load(offsets + c, lanes);
      Vec<T> conv[Tokens];
      unroll<Tokens>([&](auto token) { conv[token] = load(bias + c, lanes); });
      window.for_each_tap(
          [&](int64_t source) {
            return load(input + source * channels + c, lanes) * factor + term;
          },
          [&](auto token, auto tap, Vec<T> normal) {
            conv[token] += normal * load(weight + tap * channels + c, lanes);
          });
      body(c, lanes, conv);
    });
  }

  const DepthwiseParams& params_;
  const int64_t channels_, part_, image_, level_, height_, width_;
  const Range tokens_;
  const Scratch<T> scratch_;
};

template <class Params>
void run(const Params& params, const Context& context) {
  with_storage_type(params.input.dtype, [&]<class S>(S) {
    parallel_for(context, params.sizes.count * params.input.size[0] * params.parts,
                 [&](int64_t index) {
                   params.weight.size[0] == 1 ? Task<S, 1>(params, index).run(params)
                                              : Task<S, 3>(params, index).run(params);
                 });
  });
}

// Turns the sums into each level's moments, and moves the running values once for each level.
void finish_moments(const MomentsParams& params, const Context&) {
  with_real_type(params.sums.dtype, [&]<class T>(T) {
    for (int64_t c = 0; c < params.sums.size[2]; ++c) {
      double running_mean = *params.running.at<T>(0, c);
      double running_variance = *params.running.at<T>(1, c);
      for (int level = 0; level < params.sizes.count; ++level) {
        const double count = params.images * params.sizes.height[level] * params.sizes.width[level];
        double mean = running_mean, variance = running_variance;  // For a lone value.
        if (count > 1) {
          const double distance = *params.sums.at<T>(level, 0, c) / count;
          mean = *params.pivots.at<T>(level, c) + distance;
          variance = *params.sums.at<T>(level, 1, c) / count - distance * distance;
          if (variance < 0) variance = 0;
          running_mean += params.momentum * (mean - running_mean);
          running_variance += params.momentum * (variance * count / (count - 1) - running_variance);
        }
        *params.moments.at<T>(0, level, c) = mean;
        *params.moments.at<T>(1, level, c) = 1 / std::sqrt(variance + params.eps);
      }
      *params.new_running.at<T>(0, c) = running_mean;
      *params.new_running.at<T>(1, c) = running_variance;
    }
  });
}

const Kernel kForward("depthwise_forward", run<DepthwiseForwardParams>);
const Kernel kFinishMoments("depthwise_finish_moments", finish_moments);
const Kernel kActivationBackward("depthwise_activation_backward", run<ActivationBackwardParams>);
const Kernel kBackward("depthwise_backward", run<DepthwiseBackwardParams>);

}  // namespace
}  // namespace unihead::cpu
