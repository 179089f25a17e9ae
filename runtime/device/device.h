#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <variant>

#include "lockstep/facts.h"
#include "runtime/device/arena.h"
#include "runtime/device/buffer.h"
#include "runtime/device/image_kernels.h"
#include "runtime/device/kernels.h"
#include "runtime/device/strided_kernels.h"
#include "runtime/device/transformer_kernels.h"

namespace lockstep::detail {

/// A back end visits this, so a kernel without a body fails the build.
using Kernel =
    std::variant<Fill, Cast, Map, MapAndSum, Rescale, ApplyDropout, Matmul, Sum, ColumnSums, CrossEntropy,
                 CrossEntropyGradient, Fold, SquareSums, Checksums, SgdUpdate, AdamWUpdate, Gather,
                 ScatterAdd, Arange, ShiftLabels, Normalize, NormalizeGradient, SwiGlu, SwiGluGradient,
                 Rotate, Attention, AttentionGradient, Transpose, Convolve, ConvolveInputGradient,
                 ConvolveFilterGradient, Unfold, UnfoldGradient, ColumnMoments, NormalizeColumns,
                 NormalizeColumnsGradient, Pool, PoolGradient, BroadcastMap, StridedCopy, IndexedAdd, Reduce>;

/// Work in one queue runs in order. Queues are ordered against each other only by events.
enum class Queue { compute, exchange, input };
inline constexpr Queue kQueues[] = {Queue::compute, Queue::exchange, Queue::input};

enum class Copy { to_device, to_host, on_device };

/// A point in a queue. One that was never recorded counts as reached.
class Event {
 public:
  virtual ~Event() = default;
};

struct DeviceInfo {
  std::string name;         ///< "cuda:1"
  std::string memory_pool;  ///< Equal for devices that draw on the same memory. A GPU's is its PCI bus id.
  Facts arithmetic_class;
  bool asynchronous = false;  ///< Queued work runs later, and a kernel's first launch may load code.
  bool lacks_bf16 = false;    ///< And tf32. Every device has fp16.
  std::string tf32_veto{};    ///< A setting that would silently turn tf32 off, if there is one.
  std::string product{};      ///< A card's name, such as "NVIDIA H200".
  bool lacks_fma = false;     ///< And so the portable precision.
};

/// What a vendor's library has chosen for a kernel.
struct Algorithm {
  std::string settings{};  ///< Equal for equal choices, in any process. Empty if there was nothing to choose.
  std::string warning{};   ///< Set if the choice is a poor one.
};

/// The seam between the runtime and a back end. It knows nothing of autograd, models or ranks. A device is
/// driven by one thread, and no call but `read_now` waits for queued work.
class Device {
 public:
  explicit Device(DeviceInfo info) : info_(std::move(info)) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }

  /// Memory that the caller keeps. Taking or freeing it can stall peers, so no exchange may be in flight.
  Buffer allocate(std::size_t bytes);

  /// Host memory that copies to and from without making the host wait.
  virtual Buffer allocate_staging(std::size_t bytes) = 0;

  /// Short-lived tensors of the compute queue.
  Arena& arena() { return arena_; }

  /// Scratch memory for the compute queue's next kernel. It only grows.
  std::byte* workspace(std::size_t bytes);
  std::size_t workspace_bytes() const { return workspace_.size(); }

  /// Gives back the arena and the workspace.
  void release_scratch();

  /// What could still be allocated from the pool, less a margin for the vendor's libraries.
  virtual std::size_t free_memory() = 0;

  /// `allocate` refuses to pass this. 0 is no limit.
  void set_memory_limit(std::size_t bytes) { limit_ = bytes; }
  std::size_t held_bytes() const { return held_; }
  std::size_t peak_bytes() const { return peak_; }
  std::size_t allocations() const { return allocations_; }
  void reset_peak() { peak_ = held_.load(); }

  /// Chooses the kernel's algorithm from its sizes, without running it. Returns the workspace it needs.
  virtual std::size_t prepare(const Kernel& kernel) = 0;
  /// That choice, where devices of one arithmetic class might make it differently.
  virtual Algorithm algorithm(const Kernel&) { return {}; }
  /// With `trains`, the input's gradient is counted too. It may choose algorithms, as `prepare` does.
  virtual PackedSizes packed_sizes(const Convolution& shape, bool trains) = 0;
  virtual void run(const Kernel& kernel, Queue queue) = 0;
  void run(const Kernel& kernel) { run(kernel, Queue::compute); }

  virtual void copy(Copy direction, void* to, const void* from, std::size_t bytes, Queue queue) = 0;
  virtual void copy_from_peer(void* to, const Device& peer, const void* from, std::size_t bytes,
                              Queue queue) = 0;

  /// Copies to the host once the compute queue has got here, and waits for that.
  virtual void read_now(void* to, const void* from, std::size_t bytes) = 0;

  virtual std::unique_ptr<Event> make_event(bool timed) = 0;
  virtual void record(Event& event, Queue queue) = 0;
  /// Holds back `queue`, not the host. The event may be another device's.
  virtual void wait(Queue queue, const Event& event) = 0;
  virtual bool reached(const Event& event) = 0;
  virtual bool idle(Queue queue) = 0;
  /// Of two timed events that have been reached.
  virtual double seconds_between(const Event& first, const Event& second) = 0;

  /// The back end's own handle, for a transport that is built on it.
  virtual void* native_queue(Queue) { return nullptr; }

 protected:
  /// Aligned memory, or null if there is not enough. A back end calls `release_scratch` in its destructor.
  virtual std::shared_ptr<std::byte> allocate_memory(std::size_t bytes) = 0;

 private:
  DeviceInfo info_;
  std::size_t limit_ = 0;
  std::atomic<std::size_t> held_ = 0, peak_ = 0, allocations_ = 0;
  Arena arena_{*this};
  Buffer workspace_;
};

/// A tensor from the device's arena.
Tensor make_tensor(Device& device, DType dtype, Shape shape);

/// `x` if it is of that type, else a copy in the arena that is outside the gradient's graph.
Tensor converted(Device& device, const Tensor& x, DType dtype);

}  // namespace lockstep::detail
