#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "lockstep/layers.h"

namespace lockstep::detail {

/// What the blocks of a causal language model know of a micro-batch, beside their input.
struct DecoderContext {
  Tensor mask;
  std::int64_t first_position = 0;

  explicit DecoderContext(const Batch& batch) : mask(batch.optional("attention_mask")) {
    if (batch.contains("first_position"))
      first_position = batch["first_position"].to_host().values<std::int64_t>()[0];
  }
};

/// A stack of blocks that each add to a stream twice, a last norm, and a vocabulary head. A `Block` goes from
/// the stream and its `first_norm()` to the same for the next norm, so that every addition to the stream
/// shares a kernel with the norm after it.
template <class Block>
class Decoder : public Model {
 public:
  Tensor forward(const Batch& batch) const final {
    Tensor x = features(batch);
    if (batch.contains("output_rows"))
      x = embedding(batch["output_rows"], reshape(x, {-1, x.shape().back()}));
    return linear(x, head_);
  }

  Loss loss(const Batch& batch) const final {
    const Tensor& labels = batch[batch.contains("labels") ? "labels" : "input_ids"];
    const Tensor targets = next_token_labels(labels, batch.optional("attention_mask"));
    return linear_cross_entropy(features(batch), head_, {}, targets);
  }

 protected:
  virtual Tensor embed(const Batch& batch, const DecoderContext& context) const = 0;

  std::vector<Block> blocks_;
  std::optional<LayerNorm> last_norm_;
  Tensor head_;

 private:
  Tensor features(const Batch& batch) const {
    const DecoderContext context(batch);
    const Tensor x = embed(batch, context);
    std::vector<Tensor> state{x, norm_before(0)(x)};
    // When memory is short, a span keeps two tensors, and one span at a time gets back its 16 a layer.
    const auto span = static_cast<std::size_t>(
        std::max(1L, std::lround(std::sqrt(static_cast<double>(blocks_.size()) / 8))));
    for (std::size_t first = 0; first < blocks_.size(); first += span) {
      state = recomputable(state, [=, this](std::vector<Tensor> in) {
        for (std::size_t layer = first; layer < std::min(first + span, blocks_.size()); ++layer) {
          const LayerNorm::Added out = blocks_[layer](in[0], in[1], context, norm_before(layer + 1));
          in = {out.sum, out.normalized};
        }
        return in;
      });
    }
    return state[1];
  }

  const LayerNorm& norm_before(std::size_t layer) const {
    return layer < blocks_.size() ? blocks_[layer].first_norm() : *last_norm_;
  }
};

}  // namespace lockstep::detail
