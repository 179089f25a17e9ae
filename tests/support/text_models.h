#pragma once

#include <random>
#include <string>

#include "tests/support/files.h"

// Folders with a config.json alone, for models small enough for the simulator, and text to train them on.
namespace lockstep::test {

/// Over raw bytes.
inline void write_small_gpt2(const std::string& folder) {
  write_bytes(
      folder + "/config.json",
      R"({"model_type": "gpt2", "vocab_size": 256, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2})");
}

/// `type` is llama, qwen2 or qwen3.
inline void write_small_llama(const std::string& folder, const std::string& type = "llama") {
  write_bytes(folder + "/config.json",
              R"({"model_type": ")" + type + R"(", "vocab_size": 256, "max_position_embeddings": 32,
      "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
      "intermediate_size": 24, "attention_dropout": 0.1})");
}

inline void write_small_bert(const std::string& folder) {
  write_bytes(folder + "/config.json",
              R"({"model_type": "bert", "vocab_size": 33, "max_position_embeddings": 32, "hidden_size": 16,
                  "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24})");
  std::string vocabulary = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\nbad\n";
  for (char letter = 'a'; letter <= 'z'; ++letter) vocabulary += {letter, '\n'};
  write_bytes(folder + "/vocab.txt", vocabulary);
}

/// A CSV of texts of unequal lengths, whose first word tells the label.
inline std::string reviews(int rows, const std::string& good = "positive",
                           const std::string& bad = "negative") {
  std::mt19937 random(rows);
  std::string table = "text,label\n";
  for (int row = 0; row < rows; ++row) {
    table += row % 2 == 0 ? "good" : "bad";
    for (auto words = random() % (row % 5 == 0 ? 28 : 9); words > 0; --words)
      table += {' ', static_cast<char>('a' + random() % 26)};
    table += "," + (row % 2 == 0 ? good : bad) + "\n";
  }
  return table;
}

}  // namespace lockstep::test
