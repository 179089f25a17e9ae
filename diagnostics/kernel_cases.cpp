#include "diagnostics/kernel_cases.h"

#include "diagnostics/kernel_families.h"

namespace lockstep::detail {

std::vector<KernelFamily> kernel_families() {
  using namespace families;
  return {{"elementwise", add_elementwise_cases},
          {"rows", add_row_cases},
          {"matmul", add_matmul_cases},
          {"product", add_product_cases},
          {"blocks", add_block_cases},
          {"embedding", add_embedding_cases},
          {"normalize", add_normalize_cases},
          {"decoder", add_decoder_cases},
          {"attention", add_attention_cases},
          {"transpose", add_transpose_cases},
          {"convolution", add_convolution_cases},
          {"batch_norm", add_batch_norm_cases},
          {"unfold", add_unfold_cases},
          {"pool", add_pool_cases},
          {"strided", add_strided_cases}};
}

std::vector<KernelCase> kernel_cases() {
  std::vector<KernelCase> cases;
  for (const KernelFamily& family : kernel_families()) family.add_cases(cases);
  return cases;
}

}  // namespace lockstep::detail
