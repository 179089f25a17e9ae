#include "formats/weights/safetensors.h"

#include <algorithm>

#include "runtime/core/elements.h"
#include "runtime/core/fail.h"
#include "runtime/core/file.h"
#include "runtime/core/hash.h"
#include "runtime/core/host_math.h"
#include "runtime/core/json.h"
#include "runtime/core/numbers.h"
#include "runtime/core/storage.h"
#include "runtime/core/text.h"

namespace lockstep {

using namespace detail;

namespace {

static_assert(std::endian::native == std::endian::little, "safetensors are written as they lie in memory");

constexpr std::uint64_t kMaxHeaderBytes = std::uint64_t{16} << 20;
constexpr std::size_t kMaxDimensions = 16;
constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 48;

constexpr std::pair<std::string_view, Element> kElements[] = {
    {"F32", Element::f32},     {"BF16", Element::bf16}, {"U8", Element::u8},   {"I32", Element::i32},
    {"I64", Element::i64},     {"F16", Element::f16},   {"F64", Element::f64}, {"I8", Element::i8},
    {"I16", Element::i16},     {"U16", Element::u16},   {"U32", Element::u32}, {"U64", Element::u64},
    {"BOOL", Element::boolean}};  // the first six in DType's order

struct Entry {
  std::string name;
  Element element;
  Shape shape;
  std::uint64_t begin, end;
};

bool is_list_of_sizes(const Json& json) {
  return json.is_array() &&
         std::all_of(json.begin(), json.end(), [](const Json& item) { return item.is_number_unsigned(); });
}

Entry parse_entry(const std::string& path, const std::string& name, const Json& json) {
  const std::string where = fmt::format("{}: the tensor {}", path, quote(name));
  const auto member = [&](const char* key) { return json.is_object() ? json.value(key, Json()) : Json(); };
  const Json dtype = member("dtype"), shape = member("shape"), offsets = member("data_offsets");
  if (!dtype.is_string() || !is_list_of_sizes(shape) || !is_list_of_sizes(offsets) || offsets.size() != 2) {
    reject("{} lacks a proper dtype, shape or data_offsets; write the file again", where);
  }
  const auto* const known = std::find_if(std::begin(kElements), std::end(kElements),
                                         [&](const auto& e) { return e.first == dtype.get<std::string>(); });
  if (known == std::end(kElements))
    reject("{} has the unsupported dtype {}; save it as float32", where, quote(dtype.get<std::string>()));
  if (shape.size() > kMaxDimensions)
    reject("{} has {} dimensions, over the limit of {}", where, shape.size(), kMaxDimensions);

  Entry entry{name, known->second, {}, offsets[0], offsets[1]};
  std::uint64_t extent = 1;  // with empty dimensions as 1, so that no part of the shape can overflow later
  for (const std::uint64_t size : shape) {
    if (__builtin_mul_overflow(extent, std::max<std::uint64_t>(size, 1), &extent) || extent > kMaxElements) {
      reject("{} has a shape over the limit of 2^48 elements", where);
    }
    entry.shape.push_back(static_cast<std::int64_t>(size));
  }
  const std::uint64_t bytes = count_elements(entry.shape) * size_of(entry.element);
  if (entry.end < entry.begin || entry.end - entry.begin != bytes) {
    reject("{} is {} {}, which takes {} bytes, but its offsets are {} to {}; write the file again", where,
           known->first, to_string(entry.shape), bytes, entry.begin, entry.end);
  }
  return entry;
}

std::string read_header(const File& file) {
  std::string start(std::min<std::uint64_t>(file.size(), 256), '\0');
  file.read(0, start.data(), start.size());
  if (start.size() < 10 || start[8] != '{') {
    const std::string what =
        start.starts_with("\x1f\x8b") ? "it is gzipped; unpack it first" : diagnose_foreign_file(start);
    reject("{} is not a safetensors file: {}", file.path(),
           what.empty() ? "it has no JSON header; save the tensors as safetensors" : what);
  }
  std::uint64_t length = 0;
  file.read(0, &length, sizeof length);
  if (length > kMaxHeaderBytes)
    reject("{}: its header of {} is over the limit of {}", file.path(), format_bytes(length),
           format_bytes(kMaxHeaderBytes));
  if (length > file.size() - sizeof length)
    reject("{}: the file ends inside its header; copy it again", file.path());
  std::string header(length, '\0');
  file.read(sizeof length, header.data(), header.size());
  return header;
}

void require_on_host(const std::string& name, const Tensor& tensor) {
  if (is_deferred(tensor)) return;
  if (!tensor.defined() || TensorAccess::storage(tensor).device != nullptr || data(tensor) == nullptr) {
    reject("the tensor {} is not on the host; call to_host() first", quote(name));
  }
}

}  // namespace

Tensors detail::open_safetensors(const std::string& path) {
  const auto file = std::make_shared<const File>(path, File::Mode::read);
  const File::Stamp stamp = file->stamp();
  const std::string header = read_header(*file);
  const Json json = parse_json_object(header, path);
  std::vector<Entry> entries;
  for (const auto& item : json.items()) {
    if (item.key() != "__metadata__") entries.push_back(parse_entry(path, item.key(), item.value()));
  }

  // The tensors tile the rest of the file, so nothing is allocated that the file does not back.
  std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  });
  const std::uint64_t start = sizeof(std::uint64_t) + header.size(), present = stamp.size - start;
  std::uint64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered)
      reject("{}: the tensor {} overlaps another or leaves a gap; write the file again", path,
             quote(entry.name));
    covered = entry.end;
  }
  if (covered != present) {
    reject("{}: its tensors take {} bytes, but the file has {} after its header; it is {}, so copy it again",
           path, covered, present, covered > present ? "cut short" : "damaged");
  }
  Tensors tensors;
  for (const Entry& entry : entries) {
    tensors[entry.name] = deferred(dtype_for(entry.element), entry.shape, [=] {
      const host_math::DefaultModes modes;
      return read_elements(
          entry.element, std::endian::little, entry.shape, [&](std::byte* into, std::size_t bytes) {
            file->read(start + entry.begin, into, bytes);
            if (file->stamp() != stamp)
              reject("{} has changed while it was in use; restore it, and run again", file->path());
          });
    });
  }
  return tensors;
}

Tensors detail::read_all(Tensors tensors) {
  std::map<std::shared_ptr<Storage>, Tensor> known;
  for (auto& [name, tensor] : tensors) {
    Tensor& read = known[TensorAccess::shared_storage(tensor)];
    if (!read.defined()) read = tensor.to_host();
    tensor = read;
  }
  return tensors;
}

Tensors load_safetensors(const std::string& path) { return read_all(open_safetensors(path)); }

void detail::serialize_safetensors(const Tensors& tensors,
                                   const std::function<void(const void*, std::size_t)>& write) {
  // Widest elements first, so that every tensor is aligned for a reader that maps the file.
  std::vector<std::pair<std::string, Tensor>> ordered(tensors.begin(), tensors.end());
  std::stable_sort(ordered.begin(), ordered.end(), [](const auto& a, const auto& b) {
    return size_of(a.second.dtype()) > size_of(b.second.dtype());
  });
  Json json = {{"__metadata__", {{"format", "pt"}}}};
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    require_on_host(name, tensor);
    if (json.contains(name)) reject("safetensors reserves the name {}", quote(name));
    json[name] = {{"dtype", kElements[static_cast<int>(tensor.dtype())].first},
                  {"shape", tensor.shape()},
                  {"data_offsets", {offset, offset + byte_size(tensor)}}};
    offset += byte_size(tensor);
  }
  std::string header = dump(json, -1);
  header.resize(round_up(header.size(), sizeof(std::uint64_t)), ' ');
  const std::uint64_t length = header.size();
  write(&length, sizeof length);
  write(header.data(), header.size());
  for (const auto& entry : ordered) write(data(entry.second.to_host()), byte_size(entry.second));
}

void save_safetensors(const std::string& path, const Tensors& tensors) {
  replace_file(path, [&](File& file) {
    serialize_safetensors(tensors, [&](const void* bytes, std::size_t count) { file.write(bytes, count); });
  });
}

std::string fingerprint(const Tensors& tensors) {
  Hasher hasher;
  serialize_safetensors(tensors, [&](const void* bytes, std::size_t count) { hasher.add(bytes, count); });
  return hasher.hex();
}

std::string detail::without_wrappers(std::string_view name) {
  while (name.starts_with("module.") || name.starts_with("_orig_mod."))
    name.remove_prefix(name.find('.') + 1);
  return std::string(name);
}

}  // namespace lockstep
