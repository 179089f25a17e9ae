#include "formats/weights/safetensors.h"
#include "models/classes.h"
#include "models/families.h"
#include "runtime/core/fail.h"
#include "runtime/core/hash.h"

namespace lockstep::detail {
namespace {

class BertArchitecture final : public Architecture {
 public:
  BertArchitecture(const BertConfig& config, Classes classes, Json other_options)
      : config_(config), classes_(std::move(classes)), other_options_(std::move(other_options)) {}

  ModelFactory factory() const override {
    BertConfig config = config_;
    config.classes = classes_.count;
    if (classifies()) return bert_classifier(config);
    return bert_masked_lm(config);
  }

  std::string describe() const override {
    return fmt::format("bert of {} layers, width {}, {} heads{}", config_.layers, config_.width,
                       config_.heads,
                       classifies() ? fmt::format(", {} classes", classes_.count) : ", masked LM");
  }

  std::string config() const override {
    Json all = other_options_;
    all.update(options());
    return dump(all) + "\n";
  }

  Facts facts() const override { return {{"config_digest", to_hex(hash(dump(options())))}}; }

  Facts defaults(bool pretrained) const override {
    Facts facts{{"epochs", 3.0},
                {"lr", pretrained ? 5e-5 : 1e-4},
                {"schedule", "linear"},
                {"warmup_fraction", 0.1},
                {"clip", 1.0}};
    if (!pretrained && config_.width > 256) {
      const std::int64_t micro_batch = config_.width <= 768 ? 32 : 16;
      facts.insert({{"batch_size", 12 * micro_batch}, {"micro_batch", micro_batch}});
    }
    facts.insert({{"batch_size", 48}, {"micro_batch", 4}});  // for a small data set
    return facts;
  }

  Precision best_precision() const override { return Precision::bf16; }

  void set_dropout(double rate) override {
    config_.hidden_dropout = config_.attention_dropout = config_.classifier_dropout = rate;
  }

  Objective objective() const override { return classifies() ? Objective::classify : Objective::masked_lm; }
  std::int64_t classes() const override { return classes_.count; }
  std::vector<std::string> class_names() const override { return classes_.names; }

  DataOptions data_options() const override {
    return {.without_classes = Objective::masked_lm,
            .seq_len = config_.positions,
            .vocabulary = config_.vocabulary};
  }

  void take_head(const Dataset& data, Tensors& weights) override {
    if (traits_of(data).objective != Objective::masked_lm) return classes_.adopt(data, weights, "classifier");
    classes_ = {};
  }

  std::int64_t token_types() const override { return config_.token_types; }

  void check_inputs(const Dataset& data, const std::string& name) const override {
    require_tokens(data, name, "BERT");
  }

  Tensors translate(Tensors tensors, const std::string& origin) override {
    Tensors named;
    for (auto& [key, tensor] : tensors) {
      std::string name = without_wrappers(key);
      if (name.ends_with("embeddings.position_ids") || name.ends_with("embeddings.token_type_ids")) continue;
      for (const char* part : {"embeddings.", "encoder.", "pooler."}) {
        if (name.starts_with(part)) name.insert(0, "bert.");
      }
      if (name.ends_with("LayerNorm.gamma")) name.replace(name.rfind('.'), std::string::npos, ".weight");
      if (name.ends_with("LayerNorm.beta")) name.replace(name.rfind('.'), std::string::npos, ".bias");
      if (!named.emplace(name, tensor).second) named.emplace(key + " (again)", tensor);
    }
    merge_tied(named, "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight", origin);
    merge_tied(named, "cls.predictions.bias", "cls.predictions.decoder.bias", origin);
    return named;
  }

  std::string first_tensor() const override { return "bert.embeddings.word_embeddings.weight"; }

  void take_sizes(Tensors& weights) override { classes_.take_size(weights, "classifier"); }

  bool is_head(const std::string& tensor) const override {
    return tensor.starts_with("classifier.") || tensor.starts_with("bert.pooler.") ||
           tensor.starts_with("cls.");
  }

  std::vector<std::string> trained_whole() const override {
    if (!classifies()) return {};
    return {"bert.pooler.dense", "classifier"};
  }

 private:
  bool classifies() const { return classes_.count > 0; }

  Json options() const {
    const BertConfig& c = config_;
    Json json = {{"model_type", "bert"},
                 {"architectures", {classifies() ? "BertForSequenceClassification" : "BertForMaskedLM"}},
                 {"dtype", "float32"},
                 {"vocab_size", c.vocabulary},
                 {"max_position_embeddings", c.positions},
                 {"type_vocab_size", c.token_types},
                 {"hidden_size", c.width},
                 {"num_hidden_layers", c.layers},
                 {"num_attention_heads", c.heads},
                 {"intermediate_size", c.inner_width},
                 {"hidden_act", name_of(c.activation)},
                 {"hidden_dropout_prob", c.hidden_dropout},
                 {"attention_probs_dropout_prob", c.attention_dropout},
                 {"classifier_dropout", c.classifier_dropout},
                 {"layer_norm_eps", c.norm_eps},
                 {"initializer_range", c.initial_deviation},
                 {"pad_token_id", c.padding_id >= 0 ? Json(c.padding_id) : Json()}};
    if (!classifies()) return json;
    json["problem_type"] = "single_label_classification";
    classes_.write(json);
    return json;
  }

  BertConfig config_;
  Classes classes_;
  Json other_options_;
};

std::unique_ptr<Architecture> bert_preset(const BertConfig& config) {
  return std::make_unique<BertArchitecture>(config, Classes(), Json::object());
}

std::unique_ptr<Architecture> read_bert(const ConfigFile& file) {
  const bool classifies =
      file.architecture({"BertForSequenceClassification", "BertForMaskedLM", "BertForPreTraining",
                         "BertModel"}) == "BertForSequenceClassification";
  file.allow_only("position_embedding_type", {"absolute"});
  file.allow_only("is_decoder", {false});
  file.allow_only("tie_word_embeddings", {true});
  file.allow_only("problem_type", {"single_label_classification"});

  BertConfig c;
  c.vocabulary = file.size("vocab_size", c.vocabulary);
  c.positions = file.size("max_position_embeddings", c.positions);
  c.token_types = file.size("type_vocab_size", c.token_types);
  c.width = file.size("hidden_size", c.width);
  c.layers = file.size("num_hidden_layers", c.layers, ConfigFile::kMaxLayers);
  c.heads = file.size("num_attention_heads", c.heads);
  c.inner_width = file.size("intermediate_size", c.inner_width);
  c.activation = file.activation("hidden_act", c.activation);
  c.hidden_dropout = file.fraction("hidden_dropout_prob", c.hidden_dropout);
  c.attention_dropout = file.fraction("attention_probs_dropout_prob", c.attention_dropout);
  c.classifier_dropout = file.fraction("classifier_dropout", c.hidden_dropout);
  c.norm_eps = file.positive("layer_norm_eps", c.norm_eps);
  c.initial_deviation = file.positive("initializer_range", c.initial_deviation);
  check_heads(file, c.width, c.heads);

  const Json other_options = file.lasting_options(),
             padding = other_options.value("pad_token_id", Json(c.padding_id));
  c.padding_id = padding.is_null() ? -1 : file.checked_size("pad_token_id", padding, 0, c.vocabulary - 1);

  const Classes classes = classifies ? Classes::of_transformers(file, c.classes) : Classes();
  return std::make_unique<BertArchitecture>(c, classes, other_options);
}

}  // namespace

Family bert_family() {
  constexpr const char* kTokenizer = "google-bert/bert-base-uncased";
  static constexpr BertConfig kLarge{.width = 1024, .layers = 24, .heads = 16, .inner_width = 4096};
  return {"bert",
          read_bert,
          {{"bert-base", [] { return bert_preset({}); }, kTokenizer},
           {"bert-large", [] { return bert_preset(kLarge); }, kTokenizer}}};
}

}  // namespace lockstep::detail
