#include "engine/model_state.h"

#include <cmath>

#include "runtime/core/storage.h"

namespace lockstep::detail {
namespace {

/// Frozen weights are rounded on the device, this many at a time.
constexpr std::int64_t kRoundedAtOnce = 256 * kBlock;

double decay_of(const Optimizer& optimizer, const ParameterInfo& parameter) {
  const double usual = std::visit([](const auto& any) { return any.weight_decay; }, optimizer);
  return parameter.group.weight_decay.value_or(parameter.shape.size() >= 2 ? usual : 0);
}

}  // namespace

// In whole blocks of 32-bit words, as checksums take them.
std::size_t ModelState::replica_bytes(const Buckets& buckets, const ModelSize& size) {
  return round_up((size.frozen_elements + buckets.elements()) * size_of(size.type), float_bytes(kBlock));
}

std::size_t ModelState::arena_bytes(const Buckets& buckets, const ModelSize& size) {
  const std::size_t checksums = aligned(float_bytes((size.frozen_elements + buckets.elements()) / kBlock));
  const std::int64_t rounded = size.type == DType::f32 ? 0 : std::min(size.frozen_elements, kRoundedAtOnce);
  return std::max(checksums, float_bytes(rounded));
}

std::size_t ModelState::master_bytes(const Buckets& buckets, DType type) {
  return type == DType::f32 ? 0 : float_bytes(buckets.elements_per_device());
}

ModelState::ModelState(Rank& rank, Timeline& timeline, const Layout& layout, const Buckets& buckets,
                       const ModelSize& size)
    : rank_(rank),
      device_(rank.device()),
      layout_(layout),
      buckets_(buckets),
      type_(size.type),
      moments_(size.moments),
      weights_(device_.allocate(replica_bytes(buckets, size))),
      masters_(device_.allocate(master_bytes(buckets, type_))),
      optimizer_state_(device_.allocate(float_bytes(buckets.elements_per_device()) * moments_)),
      trained_(weights_.data() + size.frozen_elements * size_of(type_)),
      updates_(layout.size(), 0),
      gather_(rank, timeline, buckets, size_of(type_)) {
  for (std::int64_t bucket = 0; bucket < buckets.count(); ++bucket) {
    const Range shard = buckets.shard(bucket, rank.index());
    for (std::size_t parameter = 0; parameter < layout.size(); ++parameter) {
      const Range elements = layout[parameter].elements,
                  blocks = intersect(shard, layout[parameter].padded());
      if (blocks.empty()) continue;
      const Range values{blocks.begin - elements.begin, std::min(blocks.end, elements.end) - elements.begin};
      segments_.push_back(
          {parameter, bucket, blocks, values, buckets.owned_offset(bucket) + blocks.begin - shard.begin});
    }
  }
  for (const Buffer* buffer : {&weights_, &masters_, &optimizer_state_}) {
    if (buffer->size() > 0)
      device_.run(Fill{buffer->as<float>(), static_cast<std::int64_t>(buffer->size() / sizeof(float))});
  }
}

float* ModelState::master(const Segment& segment) const {
  return type_ == DType::f32 ? reinterpret_cast<float*>(trained_) + segment.blocks.begin
                             : masters_.as<float>() + segment.owned;
}

void* ModelState::rounded(const Segment& segment) const {
  return type_ == DType::f32 ? nullptr : trained_ + segment.blocks.begin * size_of(type_);
}

float* ModelState::moment(int index, const Segment& segment) const {
  return index < moments_
             ? optimizer_state_.as<float>() + index * buckets_.elements_per_device() + segment.owned
             : nullptr;
}

bool ModelState::are_updated_alike(const Optimizer& optimizer, std::size_t first, std::size_t second) const {
  const ParameterInfo &a = layout_[first], &b = layout_[second];
  const auto same = [](double x, double y) { return x == y && std::signbit(x) == std::signbit(y); };
  return !a.momentum && !b.momentum && updates_[first] == updates_[second] &&
         same(a.group.lr_scale, b.group.lr_scale) && same(decay_of(optimizer, a), decay_of(optimizer, b));
}

void ModelState::update(const Optimizer& optimizer, const float* gradient, double gradient_scale,
                        double learning_rate, const std::vector<std::int64_t>& uses) {
  for (std::size_t parameter = 0; parameter < uses.size(); ++parameter)
    updates_[parameter] += uses[parameter] > 0 ? 1 : 0;
  for (std::size_t next = 0; next < segments_.size();) {
    Segment segment = segments_[next++];
    if (uses[segment.parameter] == 0) continue;
    gather_.note_written_below(segment.bucket);
    // Padding is zero and stays so, and neighbours that are updated alike can share a kernel.
    for (; next < segments_.size() && segments_[next].blocks.begin == segment.blocks.end &&
           uses[segments_[next].parameter] > 0 &&
           are_updated_alike(optimizer, segment.parameter, segments_[next].parameter);
         ++next)
      segment.blocks.end = segments_[next].blocks.end;
    const ParameterInfo& parameter = layout_[segment.parameter];
    if (const auto& momentum = parameter.momentum) {
      // running += momentum * (mean - running), which is SGD on minus the mean, with a decay of 1.
      device_.run(SgdUpdate{
          master(segment), nullptr, gradient + segment.blocks.begin, segment.blocks.size() / kBlock,
          static_cast<float>(-1 / static_cast<double>(uses[segment.parameter])),
          static_cast<float>(*momentum), 0, 1, parameter.seen_as_root ? nullptr : rounded(segment), type_});
      if (parameter.seen_as_root) round_master(segment);
      continue;
    }
    device_.run(update_kernel(optimizer, {.weights = master(segment),
                                          .rounded = rounded(segment),
                                          .rounded_type = type_,
                                          .moments = {moment(0, segment), moment(1, segment)},
                                          .gradient = gradient + segment.blocks.begin,
                                          .blocks = segment.blocks.size() / kBlock,
                                          .gradient_scale = gradient_scale,
                                          .learning_rate = learning_rate * parameter.group.lr_scale,
                                          .count = updates_[segment.parameter],
                                          .weight_decay = decay_of(optimizer, parameter)}));
  }
}

void ModelState::round(void* out, const float* in, std::int64_t count, const ParameterInfo& parameter) {
  if (parameter.seen_as_root) {
    device_.run(BroadcastMap{BroadcastMap::Op::sqrt, out, in, nullptr, Walk::dense(count), type_});
  } else if (type_ != DType::f32) {
    device_.run(Cast{out, in, count, type_, DType::f32});
  }
}

void ModelState::round_master(const Segment& segment) {
  round(rounded(segment), master(segment), segment.blocks.size(), layout_[segment.parameter]);
}

void ModelState::upload_frozen(const std::vector<Tensor>& weights) {
  for (std::size_t i = 0; i < layout_.size(); ++i) {
    const Range place = layout_[i].frozen_elements;
    for (std::int64_t done = 0; weights[i].defined() && done < place.size(); done += kRoundedAtOnce) {
      const std::int64_t count = std::min(kRoundedAtOnce, place.size() - done);
      void* const out = weights_.data() + (place.begin + done) * size_of(type_);
      const Tensor wide = type_ == DType::f32 ? Tensor() : make_tensor(device_, DType::f32, {count});
      device_.copy(Copy::to_device, wide.defined() ? data(wide) : out, data(weights[i]) + done,
                   float_bytes(count), Queue::compute);
      round(out, data(wide), count, layout_[i]);
    }
  }
  rank_.wait_until_all_idle();
}

void ModelState::initialise(std::uint64_t seed) {
  std::vector<float> values;
  for (const Segment& segment : segments_) {
    values.resize(segment.values.size());
    initial_values(layout_[segment.parameter], seed, segment.values, values.data());
    device_.copy(Copy::to_device, master(segment), values.data(), float_bytes(segment.values.size()),
                 Queue::compute);
    rank_.wait_until([&] { return device_.idle(Queue::compute); });  // before `values` is reused
  }
}

void ModelState::transfer(Copy direction, const HostState& state) {
  rank_.wait_until_all_idle();
  for (const Segment& segment : segments_) {
    const auto copy = [&](const std::vector<Tensor>& tensors, float* on_device) {
      if (!tensors[segment.parameter].defined()) return;
      float* const on_host = data(tensors[segment.parameter]) + segment.values.begin;
      const bool up = direction == Copy::to_device;
      device_.copy(direction, up ? on_device : on_host, up ? on_host : on_device,
                   float_bytes(segment.values.size()), Queue::compute);
    };
    if (!state.weights.empty()) copy(state.weights, master(segment));
    for (int i = 0; i < std::min(moments_, static_cast<int>(state.moments.size())); ++i)
      copy(state.moments[i], moment(i, segment));
  }
  rank_.wait_until_all_idle();
}

void ModelState::upload(const HostState& state) {
  transfer(Copy::to_device, state);
  if (!state.weights.empty()) upload_frozen(state.weights);
}

void ModelState::finish_upload(const std::vector<std::int64_t>& updates) {
  if (!updates.empty()) updates_ = updates;
  for (const Segment& segment : segments_) round_master(segment);
  all_gather_weights();
}

void ModelState::download(const HostState& state) { transfer(Copy::to_host, state); }

void ModelState::download_shards(const float* flat, const std::vector<Tensor>& into) {
  rank_.wait_until_all_idle();
  for (const Segment& segment : segments_) {
    device_.copy(Copy::to_host, data(into[segment.parameter]) + segment.values.begin,
                 flat + segment.blocks.begin, float_bytes(segment.values.size()), Queue::compute);
  }
  rank_.wait_until_all_idle();
}

std::vector<std::uint32_t> ModelState::checksums() {
  await(buckets_.elements());
  return checksums_of(rank_, weights_.as<float>(),
                      static_cast<std::int64_t>(weights_.size() / float_bytes(kBlock)));
}

std::vector<std::uint32_t> checksums_of(Rank& rank, const float* values, std::int64_t blocks) {
  Device& device = rank.device();
  const Tensor on_device = make_tensor(device, DType::i32, {blocks});
  device.run(Checksums{data<std::uint32_t>(on_device), values, blocks});
  rank.wait_until_all_idle();
  std::vector<std::uint32_t> sums(blocks);
  device.read_now(sums.data(), data<void>(on_device), byte_size(on_device));
  return sums;
}

}  // namespace lockstep::detail
