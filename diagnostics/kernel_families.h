#pragma once

#include "diagnostics/kernel_cases.h"

// The parts of the table of kernel cases, one a file. Sizes lie around a vector, a warp, a tile and a block,
// so that every body and every tail is met.
namespace lockstep::detail::families {

using Cases = std::vector<KernelCase>;
using Size = std::int64_t;

inline constexpr double kExact = 0, kRounding = 1e-6, kSummation = 2e-5;
inline constexpr DType kFloatTypes[] = {DType::f32, DType::bf16, DType::f16};
inline constexpr DType kNarrowTypes[] = {DType::bf16, DType::f16};
inline constexpr DropoutMask kSomeDropout{philox::RoundKeys(0x123456789ABCDEF), 0x500000007, 11, 0x50000000,
                                          1.45F};

void add_elementwise_cases(Cases& cases);
void add_row_cases(Cases& cases);
void add_matmul_cases(Cases& cases);
void add_product_cases(Cases& cases);
void add_block_cases(Cases& cases);
void add_embedding_cases(Cases& cases);
void add_normalize_cases(Cases& cases);
void add_decoder_cases(Cases& cases);
void add_attention_cases(Cases& cases);
void add_transpose_cases(Cases& cases);
void add_convolution_cases(Cases& cases);
void add_batch_norm_cases(Cases& cases);
void add_unfold_cases(Cases& cases);
void add_pool_cases(Cases& cases);
void add_strided_cases(Cases& cases);

}  // namespace lockstep::detail::families
