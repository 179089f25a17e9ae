#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/model.h"

namespace lockstep {

struct MlpConfig {
  std::int64_t inputs = 784;
  std::vector<std::int64_t> hidden = {512, 256};
  std::int64_t classes = 10;
  double dropout = 0;  ///< After each ReLU.
};

/// A classifier of linear layers and ReLUs over the flattened `inputs`. Its tensors are named as in a
/// `torch.nn.Sequential`: 0.weight, 0.bias, 2.weight and so on.
ModelFactory mlp(const MlpConfig& config = {});

// The convolutional networks read `inputs` [samples, channels, height, width] and one class a sample in
// `labels`.

struct CnnConfig {
  std::int64_t channels = 1, height = 28, width = 28;
  std::int64_t classes = 10;
  double dropout = 0.3;  ///< Before the hidden layer.
};

/// For images of about 28 to 32 pixels. `conv1` to `conv4` are 3 x 3, with 32, 32, 64 and 64 filters and no
/// bias. Each has batch norm (`bn1` to `bn4`) and ReLU, and each pair a max pool of 2. Then come `fc1` of
/// 128, ReLU and `fc2`.
ModelFactory cnn(const CnnConfig& config = {});

/// The defaults are those of ResNet-18.
struct ResNetConfig {
  struct Stage {
    std::int64_t blocks = 0, width = 0;
    bool operator==(const Stage&) const = default;
  };
  std::vector<Stage> stages = {{2, 64}, {2, 128}, {2, 256}, {2, 512}};
  bool bottleneck = false;  ///< A block then has three convolutions, and puts out four times its width.
  std::int64_t channels = 3, stem_width = 64;
  std::int64_t classes = 1000;
  double dropout = 0;  ///< Before the classifier.
};

/// torchvision's ResNet, with its tensor names and initial distributions.
ModelFactory resnet(const ResNetConfig& config = {});

// The transformers have Hugging Face's tensor names and shapes, and its initial distributions. They read the
// int64 fields `input_ids` [samples, length] and optionally `attention_mask` and `token_type_ids`.

enum class Activation : std::uint8_t { gelu, gelu_tanh, relu };

/// The defaults are those of the 124M model.
struct Gpt2Config {
  std::int64_t vocabulary = 50257, positions = 1024;
  std::int64_t width = 768, layers = 12, heads = 12;
  std::int64_t inner_width = 0;  ///< 0 is four times the width.
  Activation activation = Activation::gelu_tanh;
  double embedding_dropout = 0.1, attention_dropout = 0.1, residual_dropout = 0.1;
  double norm_eps = 1e-5, initial_deviation = 0.02;
  bool scale_by_head_size = true, scale_by_layer = false;  ///< What divides attention's scores.
  bool tied = true;                                        ///< The output layer is the token embedding.
  std::int64_t cached_positions = 0;  ///< For generating: the length of its `KeyValueCache`s.
};

/// `GPT2LMHeadModel`. Its loss shifts `labels`, or `input_ids` if there are none. Its output is every
/// position's logits, or with the field `output_rows` only those of the positions that it names, counted
/// through the micro-batch. With `cached_positions`, the field `first_position` says where the input starts.
ModelFactory gpt2(const Gpt2Config& config = {});

/// The defaults are those of `transformers`.
struct LlamaConfig {
  /// Llama 3's longer context: waves that are long beside `positions` turn `factor` times as slowly.
  struct RopeScaling {
    double factor = 1, low_frequency_factor = 1, high_frequency_factor = 4;
    std::int64_t positions = 8192;
  };

  std::int64_t vocabulary = 32000, positions = 2048;
  std::int64_t width = 4096, layers = 32, heads = 32, inner_width = 11008;
  std::int64_t key_value_heads = 0;  ///< 0 is `heads`.
  std::int64_t head_size = 0;        ///< 0 is the width over `heads`.
  double rope_theta = 10000;
  RopeScaling rope_scaling{};
  bool qkv_bias = false, output_bias = false, mlp_bias = false;  ///< Qwen2 has the first.
  bool qk_norm = false;  ///< Qwen3 normalises each head's queries and keys.
  double attention_dropout = 0, norm_eps = 1e-6, initial_deviation = 0.02;
  std::int64_t padding_id = -1;  ///< Its embedding is not trained. -1 is none.
  bool tied = false;
  std::int64_t cached_positions = 0;
};

/// `LlamaForCausalLM`, and by its options `Qwen2ForCausalLM` and `Qwen3ForCausalLM`. It reads the fields that
/// `gpt2` does, but for `token_type_ids`.
ModelFactory llama(const LlamaConfig& config = {});

/// The defaults are those of the base model.
struct BertConfig {
  std::int64_t vocabulary = 30522, positions = 512, token_types = 2;
  std::int64_t width = 768, layers = 12, heads = 12, inner_width = 3072;
  Activation activation = Activation::gelu;
  double hidden_dropout = 0.1, attention_dropout = 0.1, classifier_dropout = 0.1;
  double norm_eps = 1e-12, initial_deviation = 0.02;
  std::int64_t padding_id = 0;  ///< Its embedding is not trained. -1 is none.
  std::int64_t classes = 2;
};

/// `BertForSequenceClassification`, with one class a sample in `labels`.
ModelFactory bert_classifier(const BertConfig& config = {});

/// `BertForMaskedLM`, with `labels` [samples, length]. Its output layer is the token embedding.
ModelFactory bert_masked_lm(const BertConfig& config = {});

}  // namespace lockstep
