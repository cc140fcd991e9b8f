// The causal convolution. A task walks a block of channels along the tokens, and keeps the last `width` rows
// in a ring, as floats. So each input is read once, and no sum is shared between threads.
#include "api/convolution.h"

#include <type_traits>

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/simd/math.h"

namespace pf::cpu::PF_TARGET {
namespace {

// A page of floats, so that the prefetcher has a run in each row. At width 4, the ring and the taps fill 32
// KiB.
constexpr int64_t kBlock = 1024;

PF_NOINLINE void read_row(Array from, int64_t size, float* to) { widen_or_fill(from, size, to, 0); }
PF_NOINLINE void write_row(const float* from, int64_t size, Array to) {
  if (to) narrow(from, size, to);
}

// Rows of kBlock floats, which are addressed modulo their count.
struct Ring {
  Scratch floats;
  int64_t rows;

  explicit Ring(int64_t rows) : floats(rows * kBlock), rows(rows) {}
  float* operator[](int64_t i) const { return floats + i % rows * kBlock; }
  void clear() const { std::fill_n(floats.data(), rows * kBlock, 0.f); }
};

// One block of channels. Position p of a sequence is its state's row p, or else its token p - (width - 1).
class Block {
 public:
  Block(const ConvolutionArgs& a, int64_t index)
      : first(index * kBlock),
        size(std::min(kBlock, a.channels - first)),
        taps(a.width),
        inputs(a.width),
        a_(a),
        bias_(kBlock) {
    read_row(a.weight + first * a.width, size * a.width, inputs[0]);
    const float* __restrict const weights = inputs[0];
    float* __restrict const turned = taps[0];
    const auto turn = [&](auto width) PF_LAMBDA {
      for (int64_t c = 0; c < size; ++c) {
        for (int64_t j = 0; j < width; ++j) turned[j * kBlock + c] = weights[c * width + j];
      }
    };
    a.width == 4 ? turn(std::integral_constant<int64_t, 4>{}) : turn(a.width);  // the usual one vectorises
    for (int64_t j = 0; j < a.width; ++j) std::fill(taps[j] + size, taps[j] + round_up(size, kLanes), 0.f);
    read_row(a.bias + first, size, bias_);
  }

  Array token_row(Array tokens, int64_t row) const { return tokens + (row * a_.channels + first); }
  Array state_row(Array states, int64_t sequence, int64_t i) const {
    return token_row(states, sequence * (a_.width - 1) + i);
  }

  // Calls body(t, row, sums) for each token of the sequence, with its values before the activation.
  template <class Body>
  PF_INLINE void walk(int64_t sequence, Body body) const {
    const int64_t width = a_.width, begin = a_.sequences.begin(sequence);
    const Scratch sums(kBlock);
    for (int64_t p = 0; p < width - 1; ++p) read_row(state_row(a_.state, sequence, p), size, inputs[p]);
    for (int64_t t = 0; t < a_.sequences.length(sequence); ++t) {
      read_row(token_row(a_.x, begin + t), size, inputs[t + width - 1]);
      for (int64_t j = 0; j < width; ++j) add_product(j ? sums : bias_, taps[j], inputs[t + j], sums);
      body(t, begin + t, sums.data());
    }
  }

  // to = from + x y
  PF_INLINE void add_product(const float* from, const float* x, const float* y, float* to) const {
    for (int64_t i = 0, end = size; i < end; i += kLanes)
      store(to + i, load(from + i) + load(x + i) * load(y + i));
  }

  const int64_t first, size;
  const Ring taps, inputs;

 private:
  const ConvolutionArgs& a_;
  const Scratch bias_;
};

void forward_task(const ConvolutionArgs& a, int64_t sequence, int64_t index) {
  const Block block(a, index);
  const int64_t size = block.size, length = a.sequences.length(sequence);
  block.walk(sequence, [&](int64_t, int64_t row, float* sums) PF_LAMBDA {
    for (int64_t i = 0; a.silu && i < size; i += kLanes)
      store(sums + i, activate<Activation::kSilu>(load(sums + i)).value);
    write_row(sums, size, block.token_row(a.out, row));
  });
  for (int64_t i = 0; i < a.width - 1; ++i)
    write_row(block.inputs[length + i], size, block.state_row(a.new_state, sequence, i));
}

// A position's gradient is whole once the last token that reads it has been passed.
void backward_task(const ConvolutionGradArgs& grad, int64_t index) {
  const ConvolutionArgs& a = grad.forward;
  const Block block(a, index);
  const int64_t size = block.size, width = a.width;
  const Ring input_grads(width), tap_grads(width), bias_grad(1), incoming(1);
  tap_grads.clear(), bias_grad.clear();
  for (int64_t sequence = 0; sequence < a.sequences.count; ++sequence) {
    const int64_t begin = a.sequences.begin(sequence), length = a.sequences.length(sequence);
    const auto finish = [&](int64_t p) {
      write_row(input_grads[p], size,
                p < width - 1 ? block.state_row(grad.state_grad, sequence, p)
                              : block.token_row(grad.x_grad, begin + p - (width - 1)));
      std::fill_n(input_grads[p], round_up(size, kLanes), 0.f);
    };
    input_grads.clear();
    block.walk(sequence, [&](int64_t t, int64_t row, const float* sums) PF_LAMBDA {
      float* const sum_grads = incoming[0];
      read_row(block.token_row(a.out, row), size, sum_grads);
      for (int64_t i = 0; a.silu && i < size; i += kLanes)
        store(sum_grads + i, load(sum_grads + i) * activate<Activation::kSilu>(load(sums + i)).slope);
      accumulate(sum_grads, size, bias_grad[0]);
      for (int64_t j = 0; j < width; ++j) {
        block.add_product(input_grads[t + j], block.taps[j], sum_grads, input_grads[t + j]);
        block.add_product(tap_grads[j], block.inputs[t + j], sum_grads, tap_grads[j]);
      }
      finish(t);
    });
    for (int64_t i = 0; i < width - 1; ++i) {
      read_row(block.state_row(a.new_state, sequence, i), size, incoming[0]);
      accumulate(incoming[0], size, input_grads[length + i]);
      finish(length + i);
    }
  }
  float* const weight_grad = input_grads[0];
  for (int64_t c = 0; c < size; ++c) {
    for (int64_t j = 0; j < width; ++j) weight_grad[c * width + j] = tap_grads[j][c];
  }
  write_row(weight_grad, size * width, grad.weight_grad + block.first * width);
  write_row(bias_grad[0], size, grad.bias_grad + block.first);
}

void zero_padding(const ConvolutionArgs& a, Array tokens) {
  const int64_t used = a.sequences.used_rows();
  fill_zeros(tokens + used * a.channels, (a.sequences.rows - used) * a.channels);
}

int threads_of(const ConvolutionArgs& a) {
  return threads_for(static_cast<double>(a.sequences.rows) * a.channels * (a.width + kExpWork));
}

}  // namespace

void convolution_forward(const ConvolutionArgs& a) {
  const int64_t blocks = ceil_div(a.channels, kBlock);
  parallel_for(a.sequences.count * blocks, threads_of(a),
               [&](int64_t task) { forward_task(a, task / blocks, task % blocks); });
  zero_padding(a, a.out);
}

void convolution_backward(const ConvolutionGradArgs& grad) {
  const ConvolutionArgs& a = grad.forward;
  parallel_for(ceil_div(a.channels, kBlock), threads_of(a),
               [&](int64_t block) { backward_task(grad, block); });
  zero_padding(a, grad.x_grad);
}

}  // namespace pf::cpu::PF_TARGET
