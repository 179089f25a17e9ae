#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/traits.h"
#include "lockstep/model.h"
#include "lockstep/recipe.h"

namespace lockstep::detail {

/// What a run needs to know of one family of built-in models: its config.json, its files' tensor names, the
/// data that it takes and the recipe that suits it.
class Architecture {
 public:
  virtual ~Architecture() = default;

  virtual ModelFactory factory() const = 0;
  /// Such as "mlp 784-512-256-10".
  virtual std::string describe() const = 0;
  /// The text of config.json.
  virtual std::string config() const = 0;
  /// What a resume must find unchanged of it, beside its description.
  virtual Facts facts() const = 0;
  /// Recipe options, `warmup_fraction` of the steps, and for batch norm a `least_micro_batch`.
  virtual Facts defaults(bool pretrained) const = 0;
  /// What `auto` stands for where the devices have it: bf16 if its time goes to products that tensor cores
  /// speed up and it is commonly trained that way, or portable if that costs it nothing.
  virtual Precision best_precision() const { return Precision::fp32; }
  virtual void set_dropout(double rate) = 0;
  /// For a causal language model, which then keeps the keys and values of so many positions.
  virtual void set_cached_positions(std::int64_t /*positions*/) {}

  virtual Objective objective() const = 0;
  virtual std::int64_t classes() const { return 0; }
  /// By label. Empty if the classes have only numbers.
  virtual std::vector<std::string> class_names() const { return {}; }
  /// One more than the largest value of `token_type_ids` that a text classifier takes.
  virtual std::int64_t token_types() const { return 0; }
  /// Its vocabulary and longest sequence or its images, and its objective if it has only one.
  virtual DataOptions data_options() const = 0;
  /// Takes the sizes that a preset leaves open.
  virtual void take_input_size(const Dataset& /*data*/) {}
  /// Takes the head that this training data calls for. One that no longer fits is taken out of `weights`.
  virtual void take_head(const Dataset& /*data*/, Tensors& /*weights*/) {}
  /// Throws unless the model can take these inputs. `name` is the data's.
  virtual void check_inputs(const Dataset& data, const std::string& name) const = 0;

  /// A file's tensors under this model's names and layout, without stored masks and copies of tied ones.
  /// The weights come first, and then each part of their optimizer's state.
  virtual Tensors translate(Tensors tensors, const std::string& /*origin*/) { return tensors; }
  /// The translated name of the first tensor, by which the model is found inside a wrapper.
  virtual std::string first_tensor() const = 0;
  /// Takes the sizes that trained weights settle, such as the number of classes, and adds what they imply.
  virtual void take_sizes(Tensors& /*translated*/) {}
  /// Whether this tensor belongs to one of the family's heads, which may be new or left unused.
  virtual bool is_head(const std::string& /*tensor*/) const { return false; }
  /// The layers that LoRA trains in full, since they may be new.
  virtual std::vector<std::string> trained_whole() const { return {}; }
};

struct Preset {
  const char* name;
  std::unique_ptr<Architecture> (*make)();
  const char* tokenizer = nullptr;  ///< As `--tokenizer` takes it.
};

/// Null if there is none of this name.
const Preset* find_preset(const std::string& name);
std::string preset_names();

/// From the text of a config.json. An architecture or an option that this version lacks is refused by name.
std::unique_ptr<Architecture> parse_config(const std::string& text, const std::string& origin);

/// As one sample has it.
std::optional<Field> field_named(const Dataset& data, std::string_view name);

/// One tensor a field.
std::vector<Tensor> read_sample(const Dataset& data, std::int64_t sample);

}  // namespace lockstep::detail
