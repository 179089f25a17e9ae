#include "formats/tokenizers/bert_text.h"

#include <utf8proc.h>

#include <algorithm>
#include <span>

#include "formats/tokenizers/unicode.h"
#include "formats/tokenizers/unicode_gaps.h"

namespace lockstep::detail::tokenize {
namespace {

constexpr CodeRange kChinese[] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},
                                  {0x20000, 0x2A6DF}, {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF},
                                  {0x2F800, 0x2FA1F}};

const utf8proc_property_t& properties(char32_t code) {
  return *utf8proc_get_property(static_cast<utf8proc_int32_t>(code));
}

bool is_removed_by_cleaning(char32_t code) {
  if (code < 0x80) return (code < ' ' && code != '\t' && code != '\n' && code != '\r') || code == 0x7F;
  const int category = properties(code).category;
  return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CO ||
         code == kReplacementCharacter ||
         (category == UTF8PROC_CATEGORY_CF && !is_among(kUncategorized, code));
}

// The characters that are named here and in the next function have changed category since Unicode 8.
bool is_accent(char32_t code) {
  if (code == 0x1734 || code == 0x1171E) return true;
  return properties(code).category == UTF8PROC_CATEGORY_MN && code != 0x111C9 &&
         !is_among(kUncategorized, code);
}

bool is_punctuation(char32_t code) {
  if (code < 0x80) {
    const bool is_letter = (code | 0x20) >= 'a' && (code | 0x20) <= 'z';
    return code > ' ' && code < 0x7F && !is_letter && (code < '0' || code > '9');
  }
  if (code == 0x166D || code == 0x111C9) return true;
  const int category = properties(code).category;
  return category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO &&
         !is_among(kUncategorized, code);
}

/// Decomposes, drops the accents and lowers the case of the characters that it is given, as asked.
class CaseAndAccentFolder {
 public:
  CaseAndAccentFolder(const BertNormalizer& options, std::string& out)
      : lowercase_(options.lowercase), strip_(options.strip_accents.value_or(options.lowercase)), out_(out) {}

  void add(char32_t code) {
    if (code < 0x80) {
      flush();
      out_ += static_cast<char>(lowercase_ && code >= 'A' && code <= 'Z' ? code | 0x20 : code);
    } else if (!strip_) {
      write(code);
    } else if (is_among(kNeverDecomposedOrReordered, code)) {
      add_decomposed(code, 0);
    } else {
      utf8proc_int32_t parts[4];  // no canonical decomposition is longer
      const utf8proc_ssize_t count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts,
                                                             std::size(parts), UTF8PROC_DECOMPOSE, nullptr);
      for (const char32_t part : std::span(parts, std::clamp<utf8proc_ssize_t>(count, 0, std::size(parts))))
        add_decomposed(part, properties(part).combining_class);
    }
  }

  /// Writes the waiting marks, in canonical order.
  void flush() {
    if (marks_.empty()) return;
    std::stable_sort(marks_.begin(), marks_.end(), [](Mark a, Mark b) { return a.order < b.order; });
    for (const Mark mark : marks_) write(mark.code);
    marks_.clear();
  }

 private:
  struct Mark {
    char32_t code;
    int order;
  };

  void add_decomposed(char32_t code, int combining_class) {
    if (combining_class == 0) flush();
    if (is_accent(code)) return;
    if (combining_class == 0) return write(code);
    marks_.push_back({code, combining_class});
  }

  void write(char32_t code) {
    if (!lowercase_) return append_character(out_, code);
    if (code == U'İ') {  // the one letter that becomes two
      out_ += "i\u0307";
      return;
    }
    for (const NewCapitals& capitals : kNewCapitals) {
      if (code >= capitals.first && code <= capitals.last)
        return append_character(out_, capitals.first_lowered + (code - capitals.first));
    }
    append_character(out_, utf8proc_tolower(static_cast<utf8proc_int32_t>(code)));
  }

  bool lowercase_, strip_;
  std::string& out_;
  std::vector<Mark> marks_;
};

}  // namespace

std::string normalize(const BertNormalizer& options, std::string_view text) {
  std::string out;
  out.reserve(text.size());
  CaseAndAccentFolder folder(options, out);
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, size] = read_character(text, at);
    at += size;
    if (options.clean && is_removed_by_cleaning(code)) continue;
    const bool stands_alone = options.space_chinese && code >= kChinese[0].first && is_among(kChinese, code);
    if (stands_alone) folder.add(' ');
    folder.add(options.clean && is_space(code) ? ' ' : code);
    if (stands_alone) folder.add(' ');
  }
  folder.flush();
  return out;
}

std::string_view take_bert_word(std::string_view& text) {
  text = without_leading_space(text);
  std::size_t end = 0;
  while (end < text.size()) {
    const auto [code, size] = read_character(text, end);
    if (is_space(code)) break;
    if (is_punctuation(code)) {
      if (end == 0) end = size;
      break;
    }
    end += size;
  }
  const std::string_view word = text.substr(0, end);
  text.remove_prefix(end);
  return word;
}

}  // namespace lockstep::detail::tokenize
