#include "formats/tokenizers/byte_level.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <memory>
#include <span>

#include "formats/tokenizers/unicode.h"
#include "formats/tokenizers/unicode_gaps.h"
#include "runtime/core/fail.h"

namespace lockstep::detail::tokenize {
namespace {

// A byte that Latin-1 prints stands for itself. The other 68 take the characters from U+0100 on.
struct Alphabet {
  std::array<char32_t, 256> character_of{};
  std::array<int, 256 + 68> byte_of{};
};

constexpr Alphabet kAlphabet = [] {
  Alphabet alphabet;
  alphabet.byte_of.fill(-1);
  char32_t spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool prints = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet.character_of[byte] = prints ? byte : spare++;
    alphabet.byte_of[alphabet.character_of[byte]] = byte;
  }
  return alphabet;
}();

std::string class_items(std::string items, std::span<const CodeRange> ranges) {
  for (const CodeRange range : ranges)
    items += fmt::format(R"(\x{{{:X}}}-\x{{{:X}}})", std::uint32_t{range.first}, std::uint32_t{range.last});
  return items;
}

std::string pcre2_reason(int code) {
  PCRE2_UCHAR words[256] = {};
  pcre2_get_error_message(code, words, std::size(words));
  return reinterpret_cast<const char*>(words);
}

/// {L}, {N}, {D} and {S} stand for letters, numbers, digits and white space, inside a class.
const pcre2_code* compile(std::string_view outline) {
  const std::string numbers = class_items(R"(\p{N})", kNewNumbers);
  // White space is spelt out, since PCRE2's \s also holds U+180E.
  const std::string pattern = fmt::format(
      fmt::runtime(outline), fmt::arg("L", class_items(R"(\p{L})", kNewLetters)), fmt::arg("N", numbers),
      fmt::arg("D", class_items(numbers, kNewestNumbers)), fmt::arg("S", R"(\t-\r\x85\p{Z})"));
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* const code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                         PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, nullptr);
  if (code == nullptr) fail("PCRE2 cannot compile a word pattern: {}", pcre2_reason(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // where this is forbidden, PCRE2 interprets the pattern
  return code;
}

/// Llama 3's and Qwen2's differ only in the most digits of a word.
const pcre2_code* compile_with_line_breaks(const std::string& digits) {
  return compile(R"('(?i:[stmd]|re|ve|ll)|[^\r\n{L}{N}]?[{L}]++|[{N}]{{1,)" + digits +
                 R"(}}| ?[^{S}{L}{N}]++[\r\n]*+|[{S}]*[\r\n]|[{S}]+(?![^{S}])|[{S}])");
}

const pcre2_code* code_for(WordPattern pattern) {
  static const pcre2_code* const codes[] = {
      compile("'(?:[stmd]|re|ve|ll)| ?[{L}]++| ?[{N}]++| ?[^{S}{L}{N}]++|[{S}]+(?![^{S}])|[{S}]"),
      compile_with_line_breaks("3"), compile_with_line_breaks("1")};
  return codes[static_cast<int>(pattern)];
}

const pcre2_code* code_for(Digits digits) {
  static const pcre2_code* const codes[] = {nullptr, compile("[{D}]++|[^{D}]++"), compile("[{D}]|[^{D}]++")};
  return codes[static_cast<int>(digits)];
}

/// Without a pattern, the text is one match.
template <class Visit>
void for_each_match(const pcre2_code* pattern, std::string_view valid_text, const Visit& visit) {
  if (pattern == nullptr) return visit(valid_text);
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  while (!valid_text.empty()) {
    const int result = pcre2_match(pattern, reinterpret_cast<PCRE2_SPTR>(valid_text.data()),
                                   valid_text.size(), 0, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (result < 0) fail("PCRE2 cannot split the text into words: {}", pcre2_reason(result));
    const std::size_t length = pcre2_get_ovector_pointer(match.get())[1];
    visit(valid_text.substr(0, length));
    valid_text.remove_prefix(length);
  }
}

}  // namespace

std::string spell_byte(unsigned char byte) {
  std::string spelling;
  append_character(spelling, kAlphabet.character_of[byte]);
  return spelling;
}

std::optional<std::string> unspell(std::string_view token) {
  std::string bytes;
  for (std::size_t at = 0; at < token.size();) {
    const auto [code, size] = read_character(token, at);
    if (code >= kAlphabet.byte_of.size() || kAlphabet.byte_of[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kAlphabet.byte_of[code]);
    at += size;
  }
  return bytes;
}

std::string_view regex_of(WordPattern pattern) {
  constexpr std::string_view kRegexes[] = {
      R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)",
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"};
  return kRegexes[static_cast<int>(pattern)];
}

void for_each_word(std::string_view text, WordPattern pattern, Digits digits,
                   const std::function<void(std::string_view)>& visit) {
  while (!text.empty()) {
    const std::string_view valid = text.substr(0, valid_length(text));
    if (valid.empty()) visit(text.substr(0, 1));
    text.remove_prefix(valid.empty() ? 1 : valid.size());
    for_each_match(code_for(digits), valid,
                   [&](std::string_view part) { for_each_match(code_for(pattern), part, visit); });
  }
}

}  // namespace lockstep::detail::tokenize
