#include "formats/tokenizers/compose.h"

#include <utf8proc.h>

#include <algorithm>
#include <vector>

#include "formats/tokenizers/unicode.h"

namespace lockstep::detail::tokenize {
namespace {

using Codes = std::vector<utf8proc_int32_t>;

int combining_class_of(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// Moves decomposed characters to the text. utf8proc's own sort would take quadratic time over many marks.
void append_composed(Codes& codes, std::string& text) {
  const auto is_mark = [](utf8proc_int32_t code) { return combining_class_of(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto marks = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(marks, codes.end(), is_mark);
    std::ranges::stable_sort(marks, end, {}, combining_class_of);
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes),
                                        utf8proc_option_t(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  for (const utf8proc_int32_t code : codes) append_character(text, code);
  codes.clear();
}

}  // namespace

std::string compose(std::string_view text) {
  constexpr unsigned char kFirstByteOfMarks = 0xCC;
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < kFirstByteOfMarks; }))
    return std::string(text);
  std::string composed;
  Codes codes;
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, size] = read_character(text, at);
    if (code == kReplacementCharacter || is_among(kNeverDecomposedOrReordered, code)) {
      append_composed(codes, composed);
      composed += text.substr(at, size);
    } else {
      utf8proc_int32_t parts[4];  // no canonical decomposition is longer
      const utf8proc_ssize_t count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts,
                                                             std::size(parts), UTF8PROC_DECOMPOSE, nullptr);
      codes.insert(codes.end(), parts, parts + count);
    }
    at += size;
  }
  append_composed(codes, composed);
  return composed;
}

}  // namespace lockstep::detail::tokenize
