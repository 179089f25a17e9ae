#include "formats/tokenizers/unicode.h"

#include <utf8proc.h>

#include <algorithm>

namespace lockstep::detail::tokenize {

Character read_wide_character(std::string_view text, std::size_t at) {
  utf8proc_int32_t code = 0;
  const utf8proc_ssize_t size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data() + at),
                                                 static_cast<utf8proc_ssize_t>(text.size() - at), &code);
  if (size <= 0) return {kReplacementCharacter, 1};
  return {static_cast<char32_t>(code), static_cast<std::size_t>(size)};
}

void append_character(std::string& text, char32_t code) {
  utf8proc_uint8_t bytes[4];
  const utf8proc_ssize_t size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes);
  text.append(reinterpret_cast<const char*>(bytes), size);
}

std::size_t valid_length(std::string_view text) {
  std::size_t at = 0;
  while (at < text.size()) {
    const Character character = read_character(text, at);
    if (character.code == kReplacementCharacter && character.size == 1) break;
    at += character.size;
  }
  return at;
}

bool is_among(std::span<const CodeRange> ranges, char32_t code) {
  const auto range =
      std::partition_point(ranges.begin(), ranges.end(), [&](const CodeRange& r) { return r.last < code; });
  return range != ranges.end() && range->first <= code;
}

bool is_space(char32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  return code == 0x85 || code == 0xA0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200A) ||
         code == 0x2028 || code == 0x2029 || code == 0x202F || code == 0x205F || code == 0x3000;
}

std::string_view without_leading_space(std::string_view text) {
  while (!text.empty()) {
    const Character first = read_character(text, 0);
    if (!is_space(first.code)) break;
    text.remove_prefix(first.size);
  }
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty()) {
    std::size_t at = text.size() - 1;
    while (at > 0 && text.size() - at < 4 && is_continuation_byte(text[at])) --at;
    const Character last = read_character(text, at);
    if (!is_space(last.code) || at + last.size != text.size()) break;
    text.remove_suffix(last.size);
  }
  return text;
}

}  // namespace lockstep::detail::tokenize
