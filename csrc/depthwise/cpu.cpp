// One link of a depthwise chain: normalise, convolve, apply GELU, and sum for the next norm.
//
// A task takes a run of tokens of one image's level, with all their channels, so it reads and
// writes memory in order. Its sums go to a row of its own, which makes them repeatable.
#include "cpu/gelu.h"
#include "cpu/storage.h"
#include "depthwise/params.h"

namespace unihead::cpu {
namespace {

template <class T, class Lanes>
UNIHEAD_INLINE void add_to(T* sums, Vec<T> term, Lanes lanes) {
  store(sums, load(sums, lanes) + term, lanes);
}

// The taps around one token that fall inside the map.
struct Taps {
  int count = 0;
  int64_t weight[9];  // Where the tap's channels start in `weight`,
  int64_t source[9];  // and where its token's start in the level.
};

template <class S>
class Task {
  using T = Real<S>;

 public:
  Task(const DepthwiseParams& params, int64_t index)
      : params_(params),
        channels_(params.input.size[2]),
        part_(index % params.parts),
        image_(index / params.parts % params.input.size[0]),
        level_(index / params.parts / params.input.size[0]),
        height_(params.sizes.height[level_]),
        width_(params.sizes.width[level_]),
        first_(height_ * width_ * part_ / params.parts),
        last_(height_ * width_ * (part_ + 1) / params.parts),
        scratch_(5 * channels_) {
    for (int64_t c = 0; c < channels_; ++c) {
      gain()[c] = inverse_deviation(c) * scale(c);
      offset()[c] = (params.shift ? *params.shift.at<T>(c) : 0) - mean(c) * gain()[c];
    }
  }

  void forward() const {
    S* output = in_level(params_.output);
    T* sums = params_.sums ? zeroed_sums() : nullptr;
    T* pivot = spare(0);
    const bool activate = params_.gelu;
    if (sums) {
      // Every task of a level finds the same pivot: the first image's output at the centre.
      convolve(0, height_ / 2 * width_ + width_ / 2, [&](int64_t c, auto lanes, Vec<T> conv) {
        store(pivot + c, activate ? gelu(conv).value : conv, lanes);
      });
      if (image_ == 0 && part_ == 0) std::copy_n(pivot, channels_, params_.pivots.at<T>(level_));
    }
    for (int64_t token = first_; token < last_; ++token) {
      S* row = output + token * channels_;
      T* squares = sums ? sums + channels_ : nullptr;
      convolve(image_, token, [=](int64_t c, auto lanes, Vec<T> conv) {
        const Vec<T> value = rounded<S>(activate ? gelu(conv).value : conv);
        store(row + c, value, lanes);
        if (!sums) return;
        const Vec<T> distance = value - load(pivot + c, lanes);
        add_to(sums + c, distance, lanes);
        add_to(squares + c, distance * distance, lanes);
      });
    }
  }

  // From the gradients of the output and of its moments to that of the convolution.
  void activation_backward() const {
    // Through the moments, an output's gradient gains `constant + linear · (output - mean)`.
    T *constant = spare(0), *linear = spare(1), *means = spare(2);
    std::fill_n(constant, 3 * channels_, T{});
    const int64_t count = params_.input.size[0] * height_ * width_;
    for (int64_t c = 0; params_.grad_output_moments && count > 1 && c < channels_; ++c) {
      const auto &moments = params_.output_moments, &grads = params_.grad_output_moments;
      const T inverse = *moments.at<T>(1, level_, c);
      linear[c] = -*grads.at<T>(1, level_, c) * inverse * inverse * inverse / count;
      constant[c] = *grads.at<T>(0, level_, c) / count;
      means[c] = *moments.at<T>(0, level_, c);
    }
    for (int64_t token = first_; token < last_; ++token) {
      const S* grad_output = in_level(params_.grad_output) + token * channels_;
      S* grad_conv = in_level(params_.grad_conv) + token * channels_;
      convolve(image_, token, [=](int64_t c, auto lanes, Vec<T> conv) {
        const auto [value, slope] = gelu(conv);
        const Vec<T> distance = rounded<S>(value) - load(means + c, lanes);
        const Vec<T> extra = load(constant + c, lanes) + load(linear + c, lanes) * distance;
        store(grad_conv + c, (load(grad_output + c, lanes) + extra) * slope, lanes);
      });
    }
  }

  // From the convolution's gradient to the input's, and to this task's share of the gradients of
  // each tap, the bias, the scale, the shift, the mean and the inverse deviation.
  void backward() const {
    const int64_t channels = channels_;
    T* of_taps = zeroed_sums();
    T* of_bias = of_taps + params_.weight.size[0] * channels;
    T *of_scale = of_bias + channels, *of_shift = of_scale + channels;
    T *of_mean = of_shift + channels, *of_inverse = of_mean + channels;
    const S* grad_conv = in_level(params_.grad_conv);
    const T *weight = params_.weight.at<T>(), *gains = gain(), *offsets = offset();
    T* means = spare(0);
    for (int64_t c = 0; c < channels; ++c) means[c] = mean(c);

    for (int64_t token = first_; token < last_; ++token) {
      const Taps taps = taps_around(token, /*direction=*/-1);
      const S* input = in_level(params_.input) + token * channels;
      S* grad_input = in_level(params_.grad_input) + token * channels;
      for_each_vector<T>(channels, [=, &taps](int64_t c, auto lanes) {
        const Vec<T> x = load(input + c, lanes), factor = load(gains + c, lanes);
        const Vec<T> normal = x * factor + load(offsets + c, lanes);
        Vec<T> grad_normal{};
        for (int tap = 0; tap < taps.count; ++tap) {
          const Vec<T> grad = load(grad_conv + taps.source[tap] + c, lanes);
          grad_normal += grad * load(weight + taps.weight[tap] + c, lanes);
          add_to(of_taps + taps.weight[tap] + c, grad * normal, lanes);
        }
        store(grad_input + c, grad_normal * factor, lanes);
        add_to(of_bias + c, load(grad_conv + token * channels + c, lanes), lanes);
        add_to(of_scale + c, grad_normal * (x - load(means + c, lanes)), lanes);
        add_to(of_shift + c, grad_normal, lanes);
      });
    }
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

  T* zeroed_sums() const {
    T* sums = params_.sums.at<T>(level_, image_, part_);
    std::fill_n(sums, params_.sums.size[3] * channels_, T{});
    return sums;
  }

  // With `direction` 1, the tokens that `token` reads. With -1, those that read it.
  Taps taps_around(int64_t token, int direction) const {
    const int reach = params_.weight.size[0] == 9;
    const int64_t row = token / width_, column = token % width_;
    Taps taps;
    for (int dy = -reach, tap = 0; dy <= reach; ++dy) {
      for (int dx = -reach; dx <= reach; ++dx, ++tap) {
        const int64_t y = row + direction * dy, x = column + direction * dx;
        if (y < 0 || y >= height_ || x < 0 || x >= width_) continue;
        taps.weight[taps.count] = tap * channels_;
        taps.source[taps.count++] = (y * width_ + x) * channels_;
      }
    }
    return taps;
  }

  // Calls body(first channel, lanes, the convolution there) across one token.
  template <class Body>
  UNIHEAD_INLINE void convolve(int64_t image, int64_t token, Body body) const {
    const Taps taps = taps_around(token, /*direction=*/1);
    const S* input = params_.input.at<S>(image, params_.sizes.start[level_]);
    const T *weight = params_.weight.at<T>(), *bias = params_.bias.at<T>();
    const T *gains = gain(), *offsets = offset();
    for_each_vector<T>(channels_, [=, &taps](int64_t c, auto lanes) {
      const Vec<T> factor = load(gains + c, lanes), term = load(offsets + c, lanes);
      Vec<T> conv = load(bias + c, lanes);
      for (int tap = 0; tap < taps.count; ++tap) {
        const Vec<T> normal = load(input + taps.source[tap] + c, lanes) * factor + term;
        conv += normal * load(weight + taps.weight[tap] + c, lanes);
      }
      body(c, lanes, conv);
    });
  }

  const DepthwiseParams& params_;
  const int64_t channels_, part_, image_, level_, height_, width_, first_, last_;
  const Scratch<T> scratch_;
};

template <class Step>
void for_each_task(const DepthwiseParams& params, const Context& context, Step step) {
  with_storage_type(params.input.dtype, [&]<class S>(S) {
    parallel_for(context, params.sizes.count * params.input.size[0] * params.parts,
                 [&](int64_t index) { step(Task<S>(params, index)); });
  });
}

void forward(const DepthwiseParams& params, const Context& context) {
  for_each_task(params, context, [](const auto& task) { task.forward(); });
}

void activation_backward(const DepthwiseParams& params, const Context& context) {
  for_each_task(params, context, [](const auto& task) { task.activation_backward(); });
}

void backward(const DepthwiseParams& params, const Context& context) {
  for_each_task(params, context, [](const auto& task) { task.backward(); });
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

const Kernel kForward("depthwise_forward", forward);
const Kernel kFinishMoments("depthwise_finish_moments", finish_moments);
const Kernel kActivationBackward("depthwise_activation_backward", activation_backward);
const Kernel kBackward("depthwise_backward", backward);

}  // namespace
}  // namespace unihead::cpu
