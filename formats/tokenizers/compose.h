#pragma once

#include <string>
#include <string_view>

namespace lockstep::detail::tokenize {

/// Unicode's NFC, as Hugging Face's tokenizers have it. Bytes that are not UTF-8 stay.
std::string compose(std::string_view text);

}  // namespace lockstep::detail::tokenize
