#pragma once

#include "engine/replicas.h"

namespace lockstep::detail {

/// Moves weights, optimizer state and gradients between the host and the replicas' shards. Deferred tensors
/// are read a few at a time. It keeps the frozen tensors as they were given, since a device may hold only
/// their rounded values: on the host, or under LoRA wherever they lie. All processes make each call together.
class StateTransfer {
 public:
  explicit StateTransfer(Replicas& replicas);

  /// Has the replicas take this reservation, and keep their state.
  void move_to(const Reservation& next);

  /// Replaces the parts that `state` has.
  void set(HostState state);
  /// Copies the weights, and the optimizer's state if asked, reusing the tensors that `into` has. Its frozen
  /// tensors may be deferred, and must not be written. The replicas must have memory.
  void get(HostState& into, bool with_optimizer, Recipients recipients = Recipients::all);
  /// Calls `use` in the first process with deferred tensors, which the others serve meanwhile. All throw what
  /// it throws.
  void stream(const std::function<void(const HostState&)>& use);
  /// Under LoRA, the fingerprint of the frozen tensors. Else it is empty.
  const std::string& base();
  /// Of the last work, which must have been a step.
  Tensors mean_gradients();

 private:
  void upload(const HostState& state, bool with_moments);
  /// One tensor, whole in the first process. A `moment` of -1 is the weights.
  Tensor fetch(std::int64_t parameter, std::int64_t moment);
  /// Deferred, as fp32.
  Tensor frozen_weight(std::size_t parameter) const;
  /// Each process has filled its own devices' shards of these tensors, one a parameter.
  void send_shards(const std::vector<Tensor>& tensors, Recipients recipients);

  Replicas& replicas_;
  DeviceGroup& ranks_;
  HostState waiting_;           // state that the devices have no place for yet
  std::vector<Tensor> frozen_;  // by parameter, and undefined for trained ones
  std::string base_;            // once it has been asked for
};

/// Gives each trained parameter that has none a host tensor: zeros, or memory that is about to be filled.
void make_room(const Layout& layout, std::vector<Tensor>& tensors, bool zeroed);

}  // namespace lockstep::detail
