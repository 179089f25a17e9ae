#include "runtime/device/device.h"

#include <algorithm>
#include <cstring>

#include "runtime/core/fail.h"
#include "runtime/core/storage.h"

namespace lockstep {
namespace detail {

Buffer Device::allocate(std::size_t bytes) {
  if (bytes == 0) return {};
  bytes = aligned(bytes);
  if (limit_ != 0 && held_ + bytes > limit_) {
    fail("out of memory: {} more would pass the limit of {}, with {} held", format_bytes(bytes),
         format_bytes(limit_), format_bytes(held_));
  }
  std::shared_ptr<std::byte> memory = allocate_memory(bytes);
  if (!memory) {
    fail(
        "out of memory: cannot allocate {}, with {} held and {} free; free the device or use a smaller "
        "micro-batch",
        format_bytes(bytes), format_bytes(held_), format_bytes(free_memory()));
  }
  peak_ = std::max(peak_.load(), held_ += bytes);
  ++allocations_;
  std::byte* const address = memory.get();
  auto give_back = [this, bytes, memory = std::move(memory)](std::byte*) mutable {
    memory.reset();
    held_ -= bytes;
  };
  return {{address, std::move(give_back)}, bytes};
}

std::byte* Device::workspace(std::size_t bytes) {
  if (bytes > workspace_.size()) {
    workspace_ = {};
    workspace_ = allocate(bytes);
  }
  return workspace_.data();
}

void Device::release_scratch() {
  arena_.reserve(0);
  workspace_ = {};
}

Tensor make_tensor(Device& device, DType dtype, Shape shape) {
  const auto memory = device.arena().take(count_elements(shape) * size_of(dtype));
  return TensorAccess::make({.data = memory.get(), .device = &device, .owner = memory}, dtype,
                            std::move(shape));
}

Tensor converted(Device& device, const Tensor& x, DType dtype) {
  if (!x.defined() || x.dtype() == dtype) return x;
  Tensor y = make_tensor(device, dtype, x.shape());
  device.run(Cast{data<void>(y), data<void>(x), x.numel(), dtype, x.dtype()});
  return y;
}

}  // namespace detail

Tensor Tensor::to_host() const {
  if (detail::is_deferred(*this)) return storage_->read();
  if (!defined() || storage_->device == nullptr) return *this;
  Tensor copy = detail::uninitialized_host_tensor(dtype_, shape_);
  if (storage_->mirror != nullptr) {
    std::memcpy(copy.storage_->data, storage_->mirror, detail::byte_size(copy));
  } else {
    storage_->device->read_now(copy.storage_->data, detail::data(*this), detail::byte_size(copy));
  }
  return copy;
}

}  // namespace lockstep
