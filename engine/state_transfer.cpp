#include "engine/state_transfer.h"

#include "lockstep/weights.h"
#include "runtime/core/fail.h"
#include "runtime/core/storage.h"

namespace lockstep::detail {
namespace {

/// Small tensors are uploaded together, until they have this many elements.
constexpr std::int64_t kUploadedAtOnce = std::int64_t{1} << 22;

void overlay(HostState& base, const HostState& newer) {
  if (!newer.weights.empty()) base.weights = newer.weights;
  if (!newer.moments.empty()) base.moments = newer.moments;
  if (!newer.updates.empty()) base.updates = newer.updates;
}

}  // namespace

void make_room(const Layout& layout, std::vector<Tensor>& tensors, bool zeroed) {
  tensors.resize(layout.size());
  for (std::size_t i = 0; i < layout.size(); ++i) {
    if (tensors[i].defined() || layout[i].is_frozen()) continue;
    tensors[i] = zeroed ? Tensor::zeros(DType::f32, layout[i].shape)
                        : uninitialized_host_tensor(DType::f32, layout[i].shape);
  }
}

StateTransfer::StateTransfer(Replicas& replicas) : replicas_(replicas), ranks_(replicas.ranks()) {
  for (const ParameterInfo& parameter : replicas.layout())
    frozen_.push_back(parameter.is_frozen() ? initial_tensor(parameter, replicas.recipe().seed) : Tensor());
}

void StateTransfer::upload(const HostState& state, bool with_moments) {
  const std::size_t count = replicas_.layout().size();
  for (std::size_t next = 0; next < count;) {
    const std::vector<Tensor> none(count);
    HostState part{none, std::vector(with_moments ? state.moments.size() : 0, none), {}};
    std::int64_t elements = 0;
    for (; next < count && elements < kUploadedAtOnce; ++next) {
      const auto read = [&](const std::vector<Tensor>& from, std::vector<Tensor>& into) {
        if (!from.empty() && from[next].defined()) elements += (into[next] = host_floats(from[next])).numel();
      };
      read(state.weights, part.weights);
      for (std::size_t i = 0; i < part.moments.size(); ++i) read(state.moments[i], part.moments[i]);
    }
    if (elements > 0)
      replicas_.on_each([part = std::move(part)](Replica& replica) { replica.state().upload(part); });
  }
  replicas_.on_each([updates = state.updates](Replica& replica) { replica.state().finish_upload(updates); });
}

void StateTransfer::move_to(const Reservation& next) {
  const std::optional<Reservation>& now = replicas_.reservation;
  const bool new_state = !now || now->buckets != next.buckets || now->trains() != next.trains();
  if (now && new_state) {  // the shards move, so the state goes by way of the host
    HostState current;
    get(current, now->trains());
    overlay(waiting_, current);
  }
  const bool fresh = !now && waiting_.weights.empty();
  replicas_.on_each([next, new_state, fresh, seed = replicas_.recipe().seed](Replica& replica) {
    replica.reserve(next, new_state);
    if (fresh) replica.state().initialise(seed);
  });
  if (new_state) {
    HostState state = waiting_;
    state.weights.resize(frozen_.size());
    for (std::size_t i = 0; i < frozen_.size(); ++i) {
      if (frozen_[i].defined()) state.weights[i] = frozen_[i];
    }
    upload(state, next.trains());
  }
  replicas_.reservation = next;
  ++replicas_.reservations;
  replicas_.holds_gradient = false;
  waiting_.weights.clear();
  if (next.trains()) waiting_ = {};
}

void StateTransfer::send_shards(const std::vector<Tensor>& tensors, Recipients recipients) {
  if (ranks_.processes().count() == 1) return;
  const Buckets& buckets = replicas_.reservation->buckets;
  std::vector<HostMessage> messages;
  for (std::int64_t bucket = 0; bucket < buckets.count(); ++bucket) {
    for (int process = 0; process < ranks_.processes().count(); ++process) {
      const Range ranks = ranks_.ranks_of(process);
      const Range shards{buckets.shard(bucket, static_cast<int>(ranks.begin)).begin,
                         buckets.shard(bucket, static_cast<int>(ranks.end) - 1).end};
      for (std::size_t i = 0; i < replicas_.layout().size(); ++i) {
        const Range whole = replicas_.layout()[i].elements, part = intersect(shards, whole);
        if (!part.empty() && tensors[i].defined())
          messages.push_back(
              {process, data(tensors[i]) + (part.begin - whole.begin), float_bytes(part.size())});
      }
    }
  }
  ranks_.processes().collective_send(messages, recipients);
}

void StateTransfer::set(HostState state) {
  const bool is_lora = replicas_.recipe().lora.rank > 0;
  for (std::size_t i = 0; i < state.weights.size(); ++i) {
    if (!frozen_[i].defined() || !state.weights[i].defined()) continue;
    // Without LoRA, each checkpoint holds them, and must not depend on a file that may be gone.
    frozen_[i] = state.weights[i] = is_lora ? state.weights[i] : state.weights[i].to_host();
    base_.clear();
  }
  base();  // now, so that no later save depends on the base's files
  const std::optional<Reservation>& reservation = replicas_.reservation;
  if (reservation) upload(state, reservation->trains());
  if (reservation && reservation->trains()) return;
  overlay(waiting_, state);
  if (reservation) waiting_.weights.clear();
}

const std::string& StateTransfer::base() {
  if (!base_.empty() || replicas_.recipe().lora.rank == 0) return base_;
  Tensors named;
  for (std::size_t i = 0; i < frozen_.size(); ++i) {
    if (frozen_[i].defined()) named[replicas_.layout()[i].name] = frozen_[i];
  }
  return base_ = fingerprint(named);
}

Tensor StateTransfer::frozen_weight(std::size_t parameter) const {
  return deferred(DType::f32, frozen_[parameter].shape(),
                  [given = frozen_[parameter]] { return host_floats(given); });
}

void StateTransfer::get(HostState& into, bool with_optimizer, Recipients recipients) {
  const Layout& layout = replicas_.layout();
  const bool trains = replicas_.reservation->trains();
  make_room(layout, into.weights, /*zeroed=*/false);
  for (std::size_t i = 0; i < layout.size(); ++i) {
    if (layout[i].is_frozen()) into.weights[i] = frozen_weight(i);
  }
  if (with_optimizer) {
    // An engine that has not trained holds no optimizer state: it is what a checkpoint gave, or zero.
    if (!trains) into.moments = waiting_.moments;
    into.moments.resize(replicas_.size().moments);
    for (auto& moment : into.moments) {
      make_room(layout, moment, /*zeroed=*/!trains);
      for (Tensor& tensor : moment) tensor = tensor.defined() ? host_floats(tensor) : tensor;
    }
  }
  replicas_.on_each([into](Replica& replica) { replica.state().download(into); });
  send_shards(into.weights, recipients);
  if (!with_optimizer) return;
  for (std::size_t i = 0; trains && i < into.moments.size(); ++i) send_shards(into.moments[i], recipients);
  into.updates = replicas_.first_local().state().updates();
}

Tensor StateTransfer::fetch(std::int64_t parameter, std::int64_t moment) {
  const Shape& shape = replicas_.layout()[parameter].shape;
  if (moment >= 0 && !replicas_.reservation->trains())
    return waiting_.moments.empty() ? Tensor::zeros(DType::f32, shape)
                                    : host_floats(waiting_.moments[moment][parameter]);
  const std::vector<Tensor> none(replicas_.layout().size());
  HostState state{none, std::vector(moment + 1, none), {}};
  std::vector<Tensor>& wanted = moment < 0 ? state.weights : state.moments[moment];
  wanted[parameter] = uninitialized_host_tensor(DType::f32, shape);
  replicas_.on_each([state](Replica& replica) { replica.state().download(state); });
  send_shards(wanted, Recipients::first);
  return wanted[parameter];
}

void StateTransfer::stream(const std::function<void(const HostState&)>& use) {
  ProcessGroup& processes = ranks_.processes();
  using Request = std::vector<std::int64_t>;  // the arguments of `fetch`, or none at the end
  const auto agree = [&](const std::function<Request()>& ask) {
    const std::string told =
        processes.broadcast_result("streaming the weights", [&] { return to_bytes<std::int64_t>(ask()); });
    return from_bytes<std::int64_t>({&told, 1});
  };
  if (!processes.is_first()) {
    for (Request request; !(request = agree({})).empty();) fetch(request[0], request[1]);
    return;
  }
  bool is_fetching = false;
  const auto stand_in = [&](std::int64_t parameter, std::int64_t moment) {
    return deferred(DType::f32, replicas_.layout()[parameter].shape, [&, parameter, moment] {
      is_fetching = true;
      agree([&] { return Request{parameter, moment}; });
      Tensor tensor = fetch(parameter, moment);
      is_fetching = false;
      return tensor;
    });
  };
  HostState state{{},
                  std::vector<std::vector<Tensor>>(replicas_.size().moments),
                  replicas_.first_local().state().updates()};
  for (std::int64_t i = 0; i < std::ssize(frozen_); ++i) {
    state.weights.push_back(frozen_[i].defined() ? frozen_weight(i) : stand_in(i, -1));
    for (std::int64_t moment = 0; moment < std::ssize(state.moments); ++moment)
      state.moments[moment].push_back(stand_in(i, moment));
  }
  std::exception_ptr failure;
  try {
    use(state);
  } catch (...) {
    if (is_fetching) throw;  // as the others have
    failure = std::current_exception();
  }
  agree([&] {
    if (failure) std::rethrow_exception(failure);
    return Request();
  });
}

Tensors StateTransfer::mean_gradients() {
  if (!replicas_.holds_gradient)
    reject("gradients: they can be read only after a step, and before other work");
  std::vector<Tensor> sums;
  make_room(replicas_.layout(), sums, /*zeroed=*/false);
  replicas_.on_each([sums](Replica& replica) { replica.download_gradient(sums); });
  send_shards(sums, Recipients::all);
  const StepRecord& record = replicas_.report().record;
  Tensors means;
  for (std::size_t i = 0; i < replicas_.layout().size(); ++i) {
    if (record.targets == 0 || record.uses[i] == 0 || replicas_.layout()[i].momentum) continue;
    const auto scale = static_cast<float>(
        1 / (static_cast<double>(record.targets) * replicas_.report().result.loss_scale.value_or(1)));
    for (float& value : sums[i].values<float>()) value *= scale;
    means[replicas_.layout()[i].name] = sums[i];
  }
  return means;
}

}  // namespace lockstep::detail
