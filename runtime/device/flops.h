#pragma once

#include "runtime/device/device.h"

namespace lockstep::detail {

/// Twice the multiplications that a matrix product, a convolution or attention must make, however it is done;
/// 0 for other kernels. Causal attention counts half, and what attention's backward recomputes does not
/// count.
inline double product_flops(const Kernel& kernel) {
  const auto twice = [](auto... factors) { return (2.0 * ... * static_cast<double>(factors)); };
  return std::visit(
      [&]<class K>(const K& k) -> double {
        if constexpr (std::is_same_v<K, Matmul>) {
          return twice(k.batches, k.m, k.n, k.k);
        } else if constexpr (requires { k.shape.filter_count(); }) {
          return twice(k.shape.windows.out_pixels(), k.shape.filter_count());
        } else if constexpr (requires { k.in.causal; }) {
          const int products = std::is_same_v<K, Attention> ? 2 : 4;
          return twice(products, k.in.samples, k.in.heads, k.in.length - k.in.first_query,
                       k.in.length + k.in.first_query, k.in.head_size) /
                 (k.in.causal ? 2 : 1);
        } else {
          return 0;
        }
      },
      kernel);
}

}  // namespace lockstep::detail
