#pragma once

#include "engine/optimizer.h"
#include "engine/reservation.h"
#include "engine/weight_gather.h"
#include "runtime/ops/parameters.h"

namespace lockstep::detail {

/// Weights and optimizer state as host tensors or deferred ones, one a parameter, free of any placement.
struct HostState {
  std::vector<Tensor> weights;
  std::vector<std::vector<Tensor>> moments;  ///< By moment, then by parameter. A frozen one's is undefined.
  std::vector<std::int64_t> updates;         ///< How often each parameter has been updated.
};

/// What a device keeps from step to step: all the weights, and for its own shards the optimizer's state and,
/// if the weights have 16 bits, their fp32 masters. Of a frozen tensor it has only the weights.
class ModelState {
 public:
  /// Weights and state start at zero.
  ModelState(Rank& rank, Timeline& timeline, const Layout& layout, const Buckets& buckets,
             const ModelSize& size);

  static std::size_t replica_bytes(const Buckets& buckets, const ModelSize& size);
  static std::size_t master_bytes(const Buckets& buckets, DType type);
  /// What it borrows from the arena between steps.
  static std::size_t arena_bytes(const Buckets& buckets, const ModelSize& size);

  /// The frozen tensors, and then the trained ones.
  std::byte* weights() const { return weights_.data(); }
  /// Has the compute queue wait for the trained weights below `end`.
  void await(std::int64_t end) { gather_.await(end); }
  double take_waiting_seconds() { return gather_.take_waiting_seconds(); }

  /// Updates this rank's shards of the parameters that were used. It only queues the work.
  void update(const Optimizer& optimizer, const float* gradient, double gradient_scale, double learning_rate,
              const std::vector<std::int64_t>& uses);

  // All ranks call these together, each for its own shards.
  /// Queues the gathering of everyone's shards.
  void all_gather_weights() { gather_.all_gather(trained_); }
  /// Draws the trained weights.
  void initialise(std::uint64_t seed);
  /// Takes the tensors that `state` has, which are fp32 and on the host.
  void upload(const HostState& state);
  /// After those two, has every rank's model see the new weights. `updates` may be empty.
  void finish_upload(const std::vector<std::int64_t>& updates);
  /// Fills the trained tensors that `state` has.
  void download(const HostState& state);
  /// The same from another flat buffer, into one tensor a parameter.
  void download_shards(const float* flat, const std::vector<Tensor>& into);

  const std::vector<std::int64_t>& updates() const { return updates_; }

  /// One for each block of this replica's weights.
  std::vector<std::uint32_t> checksums();

 private:
  /// Where one parameter meets one of this rank's shards.
  struct Segment {
    std::size_t parameter;
    std::int64_t bucket;
    Range blocks;        // in the flat buffer, with the parameter's padding
    Range values;        // counted from the parameter's start, without it
    std::int64_t owned;  // among this rank's shards
  };

  bool are_updated_alike(const Optimizer& optimizer, std::size_t first, std::size_t second) const;
  float* master(const Segment& segment) const;
  void* rounded(const Segment& segment) const;
  float* moment(int index, const Segment& segment) const;
  void transfer(Copy direction, const HostState& state);

  void upload_frozen(const std::vector<Tensor>& weights);
  /// To what the model sees: 16 bits, and for some statistics the root.
  void round(void* out, const float* in, std::int64_t count, const ParameterInfo& parameter);
  void round_master(const Segment& segment);

  Rank& rank_;
  Device& device_;
  const Layout& layout_;
  Buckets buckets_;
  DType type_;
  int moments_;
  std::vector<Segment> segments_;
  Buffer weights_, masters_, optimizer_state_;
  std::byte* trained_;  // in `weights_`
  std::vector<std::int64_t> updates_;
  WeightGather gather_;
};

/// One for each block of memory on the rank's device. All ranks call it together, between passes.
std::vector<std::uint32_t> checksums_of(Rank& rank, const float* values, std::int64_t blocks);

}  // namespace lockstep::detail
