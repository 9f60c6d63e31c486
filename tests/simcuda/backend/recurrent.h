// On CUDA without cuDNN, torch builds LSTMs and GRUs from fused cells, for which the CPU has no kernels.
//
// A cell gets the input and the hidden state already multiplied by their weights, with all gates side by side. It
// returns a workspace, in which it keeps what its backward needs.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include <optional>
#include <tuple>

namespace simcuda {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr int FEATURE_DIM = 1;
constexpr int LSTM_GATES = 4;
constexpr int GRU_GATES = 3;
// The three gates, the hidden state, and the hidden state's share of the candidate.
constexpr int GRU_WORKSPACE_PARTS = 5;

inline bool is_given(const OptionalTensor& tensor) {
  return tensor && tensor->defined();
}

inline Tensor plus_optional(const Tensor& tensor, const OptionalTensor& addend) {
  return is_given(addend) ? tensor + *addend : tensor;
}

inline Tensor bias_gradient(const Tensor& grad_gates, bool has_bias) {
  return has_bias ? grad_gates.sum(0) : Tensor();
}

// The derivatives of the two activations, in terms of their outputs.
inline Tensor sigmoid_slope(const Tensor& output) {
  return output * (1 - output);
}

inline Tensor tanh_slope(const Tensor& output) {
  return 1 - output * output;
}

// Returns the new hidden state, the new cell state and the workspace.
inline std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                                    const Tensor& cell, const OptionalTensor& input_bias,
                                                    const OptionalTensor& hidden_bias) {
  Tensor summed = plus_optional(input_gates, input_bias) + plus_optional(hidden_gates, hidden_bias);
  auto gates = summed.chunk(LSTM_GATES, FEATURE_DIM);
  Tensor input = gates[0].sigmoid();
  Tensor forget = gates[1].sigmoid();
  Tensor candidate = gates[2].tanh();
  Tensor output = gates[3].sigmoid();

  Tensor new_cell = forget * cell + input * candidate;
  Tensor new_hidden = output * new_cell.tanh();
  return {new_hidden, new_cell, at::cat({input, forget, candidate, output}, FEATURE_DIM)};
}

// Returns the gradients of the gates, the old cell state and the biases.
inline std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(const OptionalTensor& grad_new_hidden,
                                                             const OptionalTensor& grad_new_cell, const Tensor& cell,
                                                             const Tensor& new_cell, const Tensor& workspace,
                                                             bool has_bias) {
  auto saved = workspace.chunk(LSTM_GATES, FEATURE_DIM);
  const Tensor& input = saved[0];
  const Tensor& forget = saved[1];
  const Tensor& candidate = saved[2];
  const Tensor& output = saved[3];

  Tensor squashed_cell = new_cell.tanh();
  Tensor grad_hidden = is_given(grad_new_hidden) ? *grad_new_hidden : at::zeros_like(new_cell);
  Tensor grad_cell = plus_optional(grad_hidden * output * tanh_slope(squashed_cell), grad_new_cell);

  Tensor grad_input = grad_cell * candidate * sigmoid_slope(input);
  Tensor grad_forget = grad_cell * cell * sigmoid_slope(forget);
  Tensor grad_candidate = grad_cell * input * tanh_slope(candidate);
  Tensor grad_output = grad_hidden * squashed_cell * sigmoid_slope(output);
  Tensor grad_gates = at::cat({grad_input, grad_forget, grad_candidate, grad_output}, FEATURE_DIM);
  return {grad_gates, grad_cell * forget, bias_gradient(grad_gates, has_bias)};
}

// Returns the new hidden state and the workspace.
inline std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& hidden,
                                           const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  auto from_input = plus_optional(input_gates, input_bias).chunk(GRU_GATES, FEATURE_DIM);
  auto from_hidden = plus_optional(hidden_gates, hidden_bias).chunk(GRU_GATES, FEATURE_DIM);
  Tensor reset = (from_input[0] + from_hidden[0]).sigmoid();
  Tensor update = (from_input[1] + from_hidden[1]).sigmoid();
  Tensor candidate = (from_input[2] + reset * from_hidden[2]).tanh();

  Tensor new_hidden = candidate + update * (hidden - candidate);
  return {new_hidden, at::cat({reset, update, candidate, hidden, from_hidden[2]}, FEATURE_DIM)};
}

// Returns the gradients of the input's gates, the hidden state's gates, the hidden state and the two biases.
inline std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad_new_hidden,
                                                                            const Tensor& workspace, bool has_bias) {
  auto saved = workspace.chunk(GRU_WORKSPACE_PARTS, FEATURE_DIM);
  const Tensor& reset = saved[0];
  const Tensor& update = saved[1];
  const Tensor& candidate = saved[2];
  const Tensor& hidden = saved[3];
  const Tensor& hidden_share = saved[4];

  Tensor grad_update = grad_new_hidden * (hidden - candidate) * sigmoid_slope(update);
  Tensor grad_candidate = grad_new_hidden * (1 - update) * tanh_slope(candidate);
  Tensor grad_reset = grad_candidate * hidden_share * sigmoid_slope(reset);
  Tensor grad_input_gates = at::cat({grad_reset, grad_update, grad_candidate}, FEATURE_DIM);
  Tensor grad_hidden_gates = at::cat({grad_reset, grad_update, grad_candidate * reset}, FEATURE_DIM);
  return {grad_input_gates, grad_hidden_gates, grad_new_hidden * update, bias_gradient(grad_input_gates, has_bias),
          bias_gradient(grad_hidden_gates, has_bias)};
}

}  // namespace simcuda
