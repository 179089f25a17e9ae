#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "formats/tokenizers/spec.h"

namespace lockstep::detail::tokenize {

/// The printable character by which GPT-2's vocabulary writes this byte.
std::string spell_byte(unsigned char byte);

/// The bytes that a token so written stands for. None if it holds another character.
std::optional<std::string> unspell(std::string_view token);

/// As tokenizer.json writes it.
std::string_view regex_of(WordPattern pattern);

/// A byte that is not UTF-8 is a word of its own, so the words add up to the text.
void for_each_word(std::string_view text, WordPattern pattern, Digits digits,
                   const std::function<void(std::string_view)>& visit);

}  // namespace lockstep::detail::tokenize
