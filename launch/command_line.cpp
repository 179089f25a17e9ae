#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <deque>
#include <numeric>

#include "launch/commands.h"
#include "launch/flags.h"
#include "launch/help.h"
#include "launch/messages.h"
#include "lockstep/error.h"

namespace launch {
namespace {

using lockstep::InputError;

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      diagonal =
          std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

std::string suggestion(const std::string& typed, const std::vector<std::string>& known) {
  const auto distance = [&](const std::string& name) {
    return name.starts_with(typed) && typed.size() > 3 ? 1 : edit_distance(typed, name);
  };
  const auto best = std::min_element(known.begin(), known.end(),
                                     [&](const auto& a, const auto& b) { return distance(a) < distance(b); });
  return distance(*best) <= 1 + typed.size() / 4 ? "did you mean " + *best + "?" : "see `launch --help`";
}

std::string with_dashes(std::string name) {
  std::replace(name.begin(), name.end(), '_', '-');
  return name;
}

/// `place` is empty on the command line.
void require_known(const std::string& flag, const std::vector<std::string>& known, const std::string& place) {
  if (std::find(known.begin(), known.end(), flag) != known.end()) return;
  if (flag.starts_with("--per-device-") || flag.starts_with("--per-gpu-") ||
      flag == "--gradient-accumulation-steps") {
    throw InputError(fmt::format(
        "{}{} would tie the result to the number of devices; use --batch-size, the samples of a step over "
        "all devices, and --micro-batch, those that a device computes at once",
        place, flag));
  }
  const std::string counterpart = counterpart_of(flag);
  throw InputError(fmt::format("{}there is no flag {}; {}", place, flag,
                               counterpart.empty() ? suggestion(flag, known) : "use " + counterpart));
}

/// TOML whose keys are flags. Tables only group them, and a list is its items with commas between.
class ConfigFile final : public CLI::ConfigTOML {
 public:
  ConfigFile(const std::vector<std::string>& known, const CLI::Option& option)
      : known_(known), option_(option) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    constexpr std::size_t kMaxBytes = 1 << 20;
    const std::string place = option_.as<std::string>() + ": ";
    std::string text(kMaxBytes + 1, '\0');
    text.resize(input.read(text.data(), kMaxBytes + 1).gcount());
    if (text.size() > kMaxBytes) throw InputError(place + "a config file is limited to 1 MiB");
    if (text.find('\0') != std::string::npos)
      throw InputError(place + "this is not UTF-8 text; save it as UTF-8");
    std::istringstream clean(tidy(text));
    std::vector<CLI::ConfigItem> flags;
    for (const CLI::ConfigItem& item : CLI::ConfigTOML::from_config(clean)) {
      if (item.name == "++" || item.name == "--") continue;  // a table's start and end
      require_known("--" + with_dashes(item.name), known_, place);
      flags.push_back({{}, with_dashes(item.name), {CLI::detail::join(item.inputs, ",")}});
    }
    if (flags.empty()) throw InputError(place + "it sets no flag; write lines such as lr = 0.001");
    return flags;
  }

 private:
  /// Drops a byte-order mark and comments, and puts a list on one line: older CLI11 reads none of these.
  static std::string tidy(std::string_view text) {
    if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
    std::string clean;
    char quote = 0;
    bool in_comment = false, in_list = false;
    for (const char c : text) {
      if (c == '\n' || c == '\r') {
        clean += in_list ? ' ' : '\n';
        quote = 0;
        in_comment = false;
        continue;
      }
      in_comment = in_comment || (c == '#' && quote == 0);
      if (in_comment) continue;
      if (quote == 0 && c == '\xA0' && clean.ends_with('\xC2')) {  // a no-break space, pasted from a web page
        clean.back() = ' ';
        continue;
      }
      if (quote == 0 && (c == '[' || c == ']')) {
        in_list = c == '[';
        while (!in_list && (clean.ends_with(' ') || clean.ends_with(','))) clean.pop_back();
      }
      if (c == quote || (quote == 0 && (c == '"' || c == '\''))) quote = c == quote ? '\0' : c;
      clean += c;
    }
    return clean;
  }

  const std::vector<std::string>& known_;
  const CLI::Option& option_;
};

struct Declared {
  const Flag& flag;
  std::string text{};
  bool on = false;
  CLI::Option* option = nullptr;
};

/// Prints the help if it is asked for, anywhere on the line.
bool print_help(const std::vector<std::string>& words) {
  const auto has = [&](std::string_view word) { return std::ranges::count(words, word, with_dashes) > 0; };
  if (!has("--help") && !has("-h") && !has("--help-all") && (words.empty() || words[0] != "help"))
    return false;
  const auto named = std::ranges::find_first_of(words, kCommands, {}, with_dashes, &Command::name);
  std::string command = named == words.end() ? "" : with_dashes(*named);
  if (command == "bench" && has("allreduce")) command = "bench-allreduce";
  fmt::print("{}", has("--help-all") ? full_help(command)
                   : command.empty() ? general_help()
                                     : command_help(command));
  return true;
}

void take_command(Arguments& arguments) {
  std::vector<std::string> names;
  for (const Command& command : kCommands) names.emplace_back(command.name);
  if (arguments.operands.empty())
    throw InputError("no command was given; try `launch train`, or see `launch --help`");
  arguments.command = with_dashes(arguments.operands.front());
  arguments.operands.erase(arguments.operands.begin());
  if (arguments.command == "bench" && !arguments.operands.empty() && arguments.operands[0] == "allreduce") {
    arguments.command = "bench-allreduce";
    arguments.operands.erase(arguments.operands.begin());
  }
  if (std::find(names.begin(), names.end(), arguments.command) == names.end()) {
    const bool is_number = std::isdigit(static_cast<unsigned char>(arguments.command[0])) != 0;
    throw InputError(fmt::format(
        "there is no command '{}'; {}", arguments.command,
        is_number ? "write a list with commas and no spaces" : suggestion(arguments.command, names)));
  }
  if (const std::size_t most = arguments.command == "verify" ? 2 : 0; arguments.operands.size() > most) {
    throw InputError(
        fmt::format("{} does not take '{}'; a value goes after its flag, and a list has commas and no spaces",
                    arguments.command, arguments.operands[most]));
  }
}

void apply(const Declared& declared, Arguments& arguments) {
  const Flag& flag = declared.flag;
  if (flag.value.empty() && !declared.on) return;
  const std::string name = split_list(flag.names)[0];
  try {
    flag.set(arguments, declared.text);
  } catch (const std::invalid_argument& expected) {
    throw InputError(fmt::format("{} needs {}, not '{}'", name, expected.what(), declared.text));
  }
  if (!flag.serves(arguments.command)) arguments.ignored_flags.push_back(name);
}

}  // namespace

std::optional<Arguments> parse_command_line(int argc, const char* const* argv) {
  if (print_help({argv + 1, argv + argc})) return std::nullopt;
  Arguments arguments;
  CLI::App app;
  app.option_defaults()->take_last();
  app.set_version_flag("--version", "Lockstep " + lockstep::version());
  app.add_option("command", arguments.operands)->take_all();

  std::vector<std::string> known{"--help", "--help-all", "--version", "--config"};
  const std::vector<FlagGroup> groups = flag_groups();
  std::deque<Declared> flags;
  for (const FlagGroup& group : groups) {
    for (const Flag& flag : group.flags) {
      Declared& declared = flags.emplace_back(Declared{flag});
      declared.option = flag.value.empty() ? app.add_flag(flag.names, declared.on)
                                           : app.add_option(flag.names, declared.text);
      if (flag.names == "--freeze" || flag.names.starts_with("--lora-targets"))
        declared.option->join(',');  // each use adds patterns
      for (const std::string& name : split_list(flag.names)) known.push_back(name);
    }
  }
  CLI::Option* const config = app.set_config("--config");
  app.config_formatter(std::make_shared<ConfigFile>(known, *config));

  std::vector<std::string> words;  // last first, as CLI11 wants them
  const auto typed = [&](std::string_view flag) {
    return std::find(words.begin(), words.end(), flag) != words.end();
  };
  for (int i = 1; i < argc; ++i) {
    const std::string word = argv[i];
    if (!word.starts_with("--") || word == "--") {
      if (word.size() > 2 && word[0] == '-' && std::isalpha(static_cast<unsigned char>(word[1])) != 0 &&
          word != "-inf") {
        throw InputError(fmt::format("there is no flag {}; {}", word, suggestion("-" + word, known)));
      }
      words.insert(words.begin(), word);
      continue;
    }
    const std::size_t equals = std::min(word.find('='), word.size());
    const std::string name = with_dashes(word.substr(0, equals));
    require_known(name, known, "");
    if (name.starts_with("--help")) throw InputError(name + " takes no value");
    const bool takes_value = app.get_option(name)->get_items_expected_max() > 0;
    if (takes_value && equals == word.size() &&
        (i + 1 == argc || std::string_view(argv[i + 1]).starts_with("--"))) {
      throw InputError(fmt::format("{} needs a value; see `launch --help`", name));
    }
    words.insert(words.begin(), takes_value ? name : name + word.substr(equals));
    if (takes_value && equals < word.size()) words.insert(words.begin(), word.substr(equals + 1));
  }

  // Of two flags that exclude each other, one on the command line beats one in the file.
  std::vector<const CLI::Option*> beaten;
  for (const auto& [a, b] : {std::pair{"--gpus", "--cpus"},
                             {"--cpus", "--gpus"},
                             {"--cards", "--gpus"},
                             {"--cards", "--cpus"},
                             {"--gpus", "--cards"},
                             {"--cpus", "--cards"},
                             {"--steps", "--epochs"},
                             {"--epochs", "--steps"}}) {
    const auto on_line = [&](const char* flag) {
      const auto& names = app.get_option(flag)->get_lnames();
      return std::any_of(names.begin(), names.end(),
                         [&](const std::string& name) { return typed("--" + name); });
    };
    if (on_line(a) && !on_line(b)) beaten.push_back(app.get_option(b));
  }
  try {
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw InputError(fmt::format("{}; see `launch --help`", error.what()));
  }
  const auto stands = [&](const CLI::Option* option) {
    return option->count() > 0 && std::find(beaten.begin(), beaten.end(), option) == beaten.end();
  };
  if (stands(app.get_option("--gpus")) && stands(app.get_option("--cpus")))
    throw InputError("--gpus and --cpus cannot be mixed; give one");
  if (stands(app.get_option("--cards")) &&
      (stands(app.get_option("--gpus")) || stands(app.get_option("--cpus"))))
    throw InputError("--cards takes the place of --gpus and --cpus; give one");
  if (stands(app.get_option("--json")) && stands(app.get_option("--csv")))
    throw InputError("--json and --csv cannot be mixed; give one");
  take_command(arguments);
  for (const Declared& declared : flags) {
    if (stands(declared.option)) apply(declared, arguments);
  }
  return arguments;
}

}  // namespace launch
