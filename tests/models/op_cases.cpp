#include "tests/models/op_cases.h"

#include <cmath>

#include "lockstep/images.h"
#include "lockstep/layers.h"

namespace lockstep::test {
namespace {

using In = const Operands&;
constexpr DType kNarrow = DType::bf16, kFp32 = DType::f32;

struct OpTable {
  std::vector<OpCase> rows;

  void add(const std::string& name, DType type, const OpCall& call, bool is_smooth = true) {
    rows.push_back({name, type, [call](const Scope&) { return call; }, is_smooth});
  }
  void unary(const std::string& name, DType type, Tensor (*op)(const Tensor&)) {
    add(name, type, [op](In x) { return op(x.a); });
  }
  void binary(const std::string& name, Tensor (*op)(const Tensor&, const Tensor&),
              std::initializer_list<const char*> variants) {
    for (const char* variant : variants) add(name + variant, kNarrow, [op](In x) { return op(x.a, x.b); });
  }
  void layer(const std::string& name, DType type, const std::function<OpCall(const Scope&)>& make) {
    rows.push_back({name, type, make});
  }
};

void add_arithmetic(OpTable& t) {
  const auto add = [&](const std::string& name, Tensor (*op)(const Tensor&, const Tensor&)) {
    t.binary(name, op, {"", "_row", "_both", "_scalar_tensor"});
    t.add(name + "_mixed", kFp32, [op](In x) { return op(x.a, cast(x.b, kFp32)); });
  };
  add("add", operator+);
  add("subtract", operator-);
  add("multiply", operator*);
  add("divide", operator/);
  t.add("numbers_right", kNarrow, [](In x) { return ((x.a + 2) * 3 - 0.5F) / 7; });
  t.add("numbers_left", kNarrow, [](In x) { return 2 + 3 * (0.5F - 7 / x.a); });
  t.unary("negate", kNarrow, operator-);
}

void add_elementwise(OpTable& t) {
  t.unary("relu", kNarrow, relu);
  t.unary("tanh", kNarrow, tanh);
  t.unary("sigmoid", kNarrow, sigmoid);
  t.unary("silu", kNarrow, silu);
  t.unary("abs", kNarrow, abs);
  t.unary("sqrt", kNarrow, sqrt);
  t.unary("exp", kFp32, exp);
  t.unary("log", kFp32, log);
  t.unary("softplus", kFp32, softplus);
  t.add("gelu", kNarrow, [](In x) { return gelu(x.a); });
  t.add("gelu_tanh", kNarrow, [](In x) { return gelu(x.a, Gelu::tanh); });
  t.add("leaky_relu", kNarrow, [](In x) { return leaky_relu(x.a) + leaky_relu(x.a, 0.3F); });
  t.add("pow_whole", kFp32, [](In x) { return pow(x.a, 3) + pow(x.a, -2) + pow(x.a, 0); });
  t.add("pow_fraction", kFp32, [](In x) { return pow(x.a, 1.7F) + pow(x.a, -0.5F); });
  t.add("clamp", kNarrow, [](In x) { return clamp(x.a, -0.7F, 1.2F) + clamp(x.a, 0, INFINITY); });
  t.add("cast", kFp32, [](In x) { return cast(x.a, kFp32); });
  t.add("recomputable", kNarrow,
        [](In x) { return recomputable(x.a, [](const Tensor& in) { return in * in; }); });
  t.add("full", kFp32, [](In x) { return x.a * full({2, 1, 7}, 1.5F); });
  t.add(
      "detach", kNarrow, [](In x) { return x.a * detach(x.a); }, /*is_smooth=*/false);
  t.add(
      "kinks", kFp32, [](In x) { return abs(x.a) + clamp(x.a, -1, 1) + leaky_relu(x.a) + pow(x.a, 2); },
      /*is_smooth=*/false);
}

void add_reductions(OpTable& t) {
  t.unary("sum", kFp32, sum);
  t.unary("mean", kFp32, mean);
  for (const int dim : {0, 1, -1}) {
    const std::string suffix = "_" + std::to_string(dim);
    t.add("sum" + suffix, kFp32, [=](In x) { return sum(x.a, dim, dim == 1); });
    t.add("mean" + suffix, kFp32, [=](In x) { return mean(x.a, dim, dim == 1); });
    t.add("max" + suffix, kNarrow, [=](In x) { return max(x.a, dim, dim == 1); });
    t.add("softmax" + suffix, kFp32, [=](In x) { return softmax(x.a, dim); });
    t.add("log_softmax" + suffix, kFp32, [=](In x) { return log_softmax(x.a, dim); });
  }
  t.add(
      "max_of_ties", kNarrow, [](In x) { return max(x.a, 1); }, /*is_smooth=*/false);
  t.add(
      "softmax_far", kFp32, [](In x) { return softmax(x.a, 1) + log_softmax(x.a, 1); }, /*is_smooth=*/false);
  t.add("softmax_masked", kFp32, [](In x) { return softmax(x.a + log(cast(x["mask"], kFp32)), -1); });
}

void add_rearrangements(OpTable& t) {
  t.add("reshape", kNarrow, [](In x) { return flatten(reshape(x.a, {2, -1, 5})); });
  t.add("transpose", kNarrow, [](In x) { return transpose(x.a, -1, 0); });
  t.add("permute", kNarrow, [](In x) { return permute(x.a, {2, 0, -1, 1}); });
  t.add("slice", kNarrow, [](In x) { return slice(slice(slice(x.a, 0, 1), 1, -4, -1), -1, 0, 99, 3); });
  t.add("slice_of_ids", kFp32, [](In x) { return embedding(transpose(slice(x["ids"], 1, 1), 0, 1), x.a); });
  t.add("concatenate", kNarrow, [](In x) { return concatenate({x.a, x.b, x.a}, -2); });
  t.add("concatenate_mixed", kFp32, [](In x) { return concatenate({x.a, cast(x.b, kFp32)}); });
  t.add("gather", kNarrow, [](In x) { return gather(x.a, 1, x["index"]); });
  t.add("gather_last", kNarrow, [](In x) { return gather(x.a, -1, x["index"]); });
  t.add("embedding", kFp32, [](In x) { return embedding(x["ids"], x.a); });
  t.add("add_positions", kFp32, [](In x) { return add_positions(x.a, x.b); });
  t.unary("first_position", kFp32, first_position);
}

void add_products(OpTable& t) {
  t.binary("matmul", matmul, {"", "_batched", "_one_right", "_one_left", "_broadcast"});
  t.add("linear", kNarrow, [](In x) { return linear(x.a, x.b, x.c); });
  t.add("affine", kNarrow, [](In x) { return affine(x.a, x.b, x.c); });
  t.add("attention", kNarrow, [](In x) { return attention(x.a, x.b, x.c, {.heads = 2}); });
  t.add("attention_packed", kNarrow, [](In x) { return attention(x.a, {.heads = 2, .causal = true}); });
  t.add("attention_grouped", kNarrow,
        [](In x) { return attention(x.a, x.b, x.b, {.heads = 2, .key_value_heads = 1}); });
  t.add("rotary", kNarrow, [](In x) { return rotary(x.a, full({2}, 0.75F), 2); });
  t.binary("swiglu", swiglu, {""});
}

void add_layers(OpTable& t) {
  using S = const Scope&;
  t.layer("Embedding", kFp32, [](S s) { return [f = Embedding(s, 6, 4)](In x) { return f(x["ids"]); }; });
  t.layer("Linear", kNarrow, [](S s) { return [f = Linear(s, 5, 4)](In x) { return f(x.a); }; });
  t.layer("LayerNorm", kFp32, [](S s) { return [f = LayerNorm(s, 8)](In x) { return f(x.a); }; });
  t.layer("RmsNorm", kFp32, [](S s) { return [f = RmsNorm(s, 8)](In x) { return f(x.a); }; });
  t.layer("LayerNorm_add", kFp32, [](S s) {
    return [f = LayerNorm(s, 8), dropout = Dropout(s, 0.3)](In x) {
      const LayerNorm::Added added = f.add(x.a, x.b, dropout);
      return added.sum + added.normalized;
    };
  });
  t.layer("Dropout", kNarrow, [](S s) { return [f = Dropout(s, 0.3)](In x) { return f(x.a); }; });
  t.layer("Dropout_add", kFp32, [](S s) { return [f = Dropout(s, 0.3)](In x) { return f.add(x.a, x.b); }; });
  t.layer("BatchNorm", kNarrow, [](S s) { return [f = BatchNorm(s, 8)](In x) { return f(x.a); }; });
  t.layer("BatchNorm_rectified", kNarrow,
          [](S s) { return [f = BatchNorm(s, 8)](In x) { return f.rectified(x.a, x.b); }; });
}

void add_images(OpTable& t) {
  t.unary("channels_last", kNarrow, channels_last);
  t.unary("channels_first", kNarrow, channels_first);
  t.add("conv2d", kNarrow, [](In x) { return conv2d(x.a, x.b, x.c, {2, 1}); });
  t.add("max_pool2d", kNarrow, [](In x) { return max_pool2d(x.a, 3, {2, 1}); });
  t.add("avg_pool2d", kNarrow, [](In x) { return avg_pool2d(x.a, 3, {2, 1}); });
  t.unary("global_avg_pool2d", kNarrow, global_avg_pool2d);
}

Tensor mean_of(const Loss& loss) { return loss.sum / static_cast<float>(loss.count); }

void add_losses(OpTable& t) {
  t.add("cross_entropy", kFp32, [](In x) { return mean_of(cross_entropy(x.a, x["labels"])); });
  t.add("linear_cross_entropy", kFp32,
        [](In x) { return mean_of(linear_cross_entropy(x.a, x.b, x.c, next_token_labels(x["labels"]))); });
  t.add("mse_loss", kFp32, [](In x) { return mean_of(mse_loss(x.a, x.b)); });
  t.add("binary_cross_entropy", kFp32,
        [](In x) { return mean_of(binary_cross_entropy_with_logits(x.a, x.b)); });
  t.add(
      "binary_cross_entropy_far", kFp32,
      [](In x) { return mean_of(binary_cross_entropy_with_logits(x.a, x["labels"])); }, /*is_smooth=*/false);
}

}  // namespace

std::vector<OpCase> op_cases() {
  OpTable table;
  for (const auto family : {add_arithmetic, add_elementwise, add_reductions, add_rearrangements, add_products,
                            add_layers, add_images, add_losses})
    family(table);
  return table.rows;
}

}  // namespace lockstep::test
