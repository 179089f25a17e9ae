#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "lockstep/models.h"
#include "runtime/core/json.h"

namespace lockstep::detail {

/// A config.json. Each getter refuses a value that makes no sense, by name, and takes null for absent.
class ConfigFile {
 public:
  static constexpr std::int64_t kMaxSize = std::int64_t{1} << 24, kMaxLayers = 1000;

  ConfigFile(const std::string& text, std::string origin);

  const std::string& origin() const { return origin_; }
  Json operator[](const char* key) const { return json_.value(key, Json()); }
  /// The last of these names for one option that the file has, or else the first.
  const char* any_of(std::initializer_list<const char*> keys) const;

  std::int64_t size(const char* key, std::int64_t usual, std::int64_t most = kMaxSize) const;
  std::int64_t checked_size(const char* name, const Json& value, std::int64_t least, std::int64_t most) const;
  /// From 0 to below 1.
  double fraction(const char* key, double usual) const;
  double positive(const char* key, double usual) const;
  bool flag(const char* key, bool usual) const;
  Activation activation(const char* key, Activation usual) const;
  /// From `id2label`, or timm's `label_names`, by label. Empty without either.
  std::vector<std::string> class_names() const;

  /// Refuses any value of the option but these.
  void allow_only(const char* key, const std::vector<Json>& values) const;
  void require_among(const char* key, const Json& value, const std::vector<Json>& values) const;
  /// Refuses other `architectures`, and options that no family has. Returns the first, or empty text.
  std::string architecture(const std::vector<Json>& supported) const;

  /// The options to write back with a trained model: all but those that describe the old files.
  Json lasting_options() const;

 private:
  Json json_;
  std::string origin_;
};

/// As config.json names it.
const char* name_of(Activation activation);

}  // namespace lockstep::detail
