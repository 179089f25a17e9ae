#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "formats/tokenizers/unicode_gaps.h"

namespace lockstep::detail::tokenize {

inline constexpr char32_t kReplacementCharacter = 0xFFFD;

struct Character {
  char32_t code;
  std::size_t size;
};

Character read_wide_character(std::string_view text, std::size_t at);

/// The character that starts at this byte. A byte that is not UTF-8 reads as U+FFFD, of size 1.
inline Character read_character(std::string_view text, std::size_t at) {
  const auto byte = static_cast<unsigned char>(text[at]);
  return byte < 0x80 ? Character{byte, 1} : read_wide_character(text, at);
}

inline bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

void append_character(std::string& text, char32_t code);

/// The number of bytes before the first that is not UTF-8.
std::size_t valid_length(std::string_view text);

/// The ranges are in order.
bool is_among(std::span<const CodeRange> ranges, char32_t code);

/// Unicode's White_Space.
bool is_space(char32_t code);

std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

}  // namespace lockstep::detail::tokenize
