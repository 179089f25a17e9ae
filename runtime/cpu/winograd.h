#pragma once

#include <cstddef>

#include "runtime/device/image_kernels.h"

// fp32 convolutions of 3 x 3 by Winograd's F(2 x 2, 3 x 3), which takes 16 products for a tile of 4 pixels
// where the direct way takes 36, and is about as accurate. Without a workspace, a function only returns its
// size.
namespace lockstep::detail::cpu::winograd {

bool pays(const Convolution& shape);

/// 0 if the transformed filters are not kept.
std::size_t packed_bytes(const Convolution& shape);

std::size_t run(const Convolve& kernel, std::byte* workspace);
std::size_t run(const ConvolveInputGradient& kernel, std::byte* workspace);
std::size_t run(const ConvolveFilterGradient& kernel, std::byte* workspace);

}  // namespace lockstep::detail::cpu::winograd
