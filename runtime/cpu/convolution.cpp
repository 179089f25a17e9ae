#include "runtime/cpu/convolution.h"

#include <algorithm>
#include <map>

#include "runtime/core/fail.h"
#include "runtime/cpu/instructions.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/onednn.h"
#include "runtime/cpu/patches.h"
#include "runtime/cpu/winograd.h"

namespace lockstep::detail::cpu {
namespace {

enum class ConvolutionPass { forward, input_gradient, filter_gradient };

/// The descriptions of one shape's passes. oneDNN 3 takes at once what oneDNN 2 takes in two steps.
class Describer {
 public:
  Describer(const Convolution& c, DType type, const dnnl::engine& engine)
      : in({c.windows.samples, c.windows.channels, c.windows.height, c.windows.width}, onednn_type(type),
           Memory::format_tag::nhwc),
        out({c.windows.samples, c.filters, c.windows.out_height(), c.windows.out_width()}, onednn_type(type),
            Memory::format_tag::nhwc),
        filter_sizes_{c.filters, c.windows.channels, c.windows.window_height, c.windows.window_width},
        strides_(2, c.windows.stride),
        padding_(2, c.windows.padding),
        type_(type),
        engine_(engine) {}

  const Memory::desc in, out;

  Memory::desc filters(DType type, Memory::format_tag layout = Memory::format_tag::any) const {
    return {filter_sizes_, onednn_type(type), layout};
  }

  dnnl::convolution_forward::primitive_desc forward() const {
    constexpr auto kTraining = dnnl::prop_kind::forward_training;
#if DNNL_VERSION_MAJOR >= 3
    return {engine_, kTraining, kDirect,  in,       filters(type_),
            out,     strides_,  padding_, padding_, strict_attributes()};
#else
    return {{kTraining, kDirect, in, filters(type_), out, strides_, padding_, padding_},
            strict_attributes(),
            engine_};
#endif
  }

  template <class Pass>
  typename Pass::primitive_desc backward(DType filter_type) const {
#if DNNL_VERSION_MAJOR >= 3
    return {engine_,  kDirect,  in,        filters(filter_type), out, strides_,
            padding_, padding_, forward(), strict_attributes()};
#else
    return {{kDirect, in, filters(filter_type), out, strides_, padding_, padding_},
            strict_attributes(),
            engine_,
            forward()};
#endif
  }

 private:
  static constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  Memory::dims filter_sizes_, strides_, padding_;
  DType type_;
  const dnnl::engine& engine_;
};

/// Hands out the workspace. Without one it only counts, and converts nothing.
class Scratch {
 public:
  Scratch(std::byte* workspace, DType type, bool widens)
      : workspace_(workspace), type_(type), widens_(widens) {}

  bool runs() const { return workspace_ != nullptr; }
  std::size_t used() const { return std::max(used_, kAlignment); }

  std::byte* take(std::size_t bytes) {
    used_ += aligned(bytes);
    return runs() ? workspace_ + (used_ - aligned(bytes)) : nullptr;
  }

  // Where the processor lacks the type, oneDNN works on fp32 copies.
  const void* input(const void* array, std::int64_t count, bool is_read = true) {
    if (!widens_) return array;
    std::byte* const copy = take(float_bytes(count));
    if (runs() && is_read) run(Cast{copy, array, count, DType::f32, type_});
    return copy;
  }

  void* output(void* array, std::int64_t count) { return widens_ ? take(float_bytes(count)) : array; }

  void finish(void* array, const void* computed, std::int64_t count) const {
    if (widens_) run(Cast{array, computed, count, type_, DType::f32});
  }

 private:
  std::byte* workspace_;
  DType type_;
  bool widens_;
  std::size_t used_ = 0;
};

class OneDnnConvolutions final : public ConvolutionPlans {
 public:
  PackedSizes packed_sizes(const Convolution& shape, bool trains) override {
    if (winograd::pays(computed(shape)))
      return {winograd::packed_bytes(shape), trains ? winograd::packed_bytes(shape) : 0};
    return {plan_for(shape, ConvolutionPass::forward).packed_bytes,
            trains ? plan_for(shape, ConvolutionPass::input_gradient).packed_bytes : 0};
  }

  std::size_t run(const Convolve& k, std::byte* workspace) override {
    return convolve(k.shape, ConvolutionPass::forward, k.filters,
                    {DNNL_ARG_SRC, k.x, k.shape.windows.in_count()},
                    {DNNL_ARG_DST, k.out, out_count(k.shape)}, workspace);
  }

  std::size_t run(const ConvolveInputGradient& k, std::byte* workspace) override {
    return convolve(k.shape, ConvolutionPass::input_gradient, k.filters,
                    {DNNL_ARG_DIFF_DST, k.upstream, out_count(k.shape)},
                    {DNNL_ARG_DIFF_SRC, k.dx, k.shape.windows.in_count()}, workspace);
  }

  std::size_t run(const ConvolveFilterGradient& k, std::byte* workspace) override {
    Scratch scratch(workspace, k.shape.type, widens(k.shape));
    const void* const x = scratch.input(k.x, k.shape.windows.in_count());
    const void* const upstream = scratch.input(k.upstream, out_count(k.shape));
    const ConvolveFilterGradient wide{k.dfilters, upstream, x, computed(k.shape)};
    if (winograd::pays(wide.shape)) {
      winograd::run(wide, scratch.take(winograd::run(wide, nullptr)));
      return scratch.used();
    }
    if (patches::pays(wide.shape)) {
      patches::run(wide, scratch.take(patches::run(wide, nullptr)));
      return scratch.used();
    }
    const Plan& plan = plan_for(k.shape, ConvolutionPass::filter_gradient);
    std::byte* const packed = scratch.take(plan.packed_bytes);
    std::byte* const rest = scratch.take(plan.workspace());
    if (!scratch.runs()) return scratch.used();
    plan.convolution.run(
        stream_, {{DNNL_ARG_SRC, x}, {DNNL_ARG_DIFF_DST, upstream}, {DNNL_ARG_DIFF_WEIGHTS, packed}}, rest);
    // oneDNN's reorder takes three times as long, which for small images is as long as the convolution.
    if (plan.block_side == 0 ||
        !unblock_filters(k.dfilters, reinterpret_cast<float*>(packed), k.shape, plan.block_side))
      plan.reorder.run(stream_, {{DNNL_ARG_FROM, packed}, {DNNL_ARG_TO, k.dfilters}}, rest);
    return scratch.used();
  }

 private:
  struct Plan {
    Primitive convolution, reorder;
    std::size_t packed_bytes;
    std::int64_t block_side = 0;  // if the filters' gradient comes in square blocks

    std::size_t workspace() const { return std::max(convolution.workspace(), reorder.workspace()); }
  };

  template <class Pointer>
  struct Images {
    int argument;
    Pointer data;
    std::int64_t count;
  };

  static std::int64_t out_count(const Convolution& shape) {
    return shape.windows.out_pixels() * shape.filters;
  }
  bool widens(const Convolution& shape) const { return needs_widening(shape.type, native_bf16_); }

  Convolution computed(Convolution shape) const {
    if (widens(shape)) shape.type = DType::f32;
    return shape;
  }

  std::size_t convolve(const Convolution& shape, ConvolutionPass pass, const PackedFilters& filters,
                       Images<const void*> from, Images<void*> to, std::byte* workspace) {
    Scratch scratch(workspace, shape.type, widens(shape));
    const bool reads_plain = !filters.is_filled || packed_sizes(shape, /*trains=*/false).forward == 0;
    const void* const plain = scratch.input(filters.plain, shape.filter_count(), reads_plain);
    const void* const in = scratch.input(from.data, from.count);
    void* const out = scratch.output(to.data, to.count);
    if (winograd::pays(computed(shape))) {
      const auto run = [&](const auto& wide) {
        winograd::run(wide, scratch.take(winograd::run(wide, nullptr)));
      };
      const PackedFilters wide{plain, filters.packed, filters.is_filled};
      pass == ConvolutionPass::forward ? run(Convolve{out, in, wide, shape})
                                       : run(ConvolveInputGradient{out, in, wide, shape});
    } else {
      const Plan& plan = plan_for(shape, pass);
      std::byte* const rest = scratch.take(plan.workspace());
      if (!scratch.runs()) return scratch.used();
      if (!filters.is_filled)
        plan.reorder.run(stream_, {{DNNL_ARG_FROM, plain}, {DNNL_ARG_TO, filters.packed}}, rest);
      plan.convolution.run(
          stream_, {{from.argument, in}, {DNNL_ARG_WEIGHTS, filters.packed}, {to.argument, out}}, rest);
    }
    if (scratch.runs()) scratch.finish(to.data, out, to.count);
    return scratch.used();
  }

  const Plan& plan_for(const Convolution& shape, ConvolutionPass pass) {
    const std::pair key{shape.problem(), pass};
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    const std::lock_guard lock(creating_primitive);
    try {
      return plans_.emplace(key, make_plan(shape, pass)).first->second;
    } catch (const dnnl::error& error) {
      const Windows& w = shape.windows;
      fail("conv2d: oneDNN cannot apply {} filters of {} x {} to [{}, {}, {}, {}]: {}", shape.filters,
           w.window_height, w.window_width, w.samples, w.height, w.width, w.channels, error.what());
    }
  }

  Plan make_plan(const Convolution& shape, ConvolutionPass pass) const {
    const DType type = computed(shape).type;
    const Describer d(shape, type, engine_);
    const Memory::desc plain =
        d.filters(pass == ConvolutionPass::filter_gradient ? DType::f32 : type, Memory::format_tag::oihw);
    const auto reorder = [&](const Memory::desc& from, const Memory::desc& to) {
      dnnl::primitive_attr attributes;
      attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
      return Primitive(dnnl::reorder::primitive_desc(engine_, from, engine_, to, attributes),
                       {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
    };
    if (pass == ConvolutionPass::forward) {
      const auto description = d.forward();
      const Memory::desc packed = description.weights_desc();
      return {{description, {{DNNL_ARG_SRC, d.in}, {DNNL_ARG_WEIGHTS, packed}, {DNNL_ARG_DST, d.out}}},
              reorder(plain, packed),
              packed.get_size()};
    }
    if (pass == ConvolutionPass::input_gradient) {
      const auto description = d.backward<dnnl::convolution_backward_data>(type);
      const Memory::desc packed = description.weights_desc();
      return {
          {description, {{DNNL_ARG_DIFF_SRC, d.in}, {DNNL_ARG_WEIGHTS, packed}, {DNNL_ARG_DIFF_DST, d.out}}},
          reorder(plain, packed),
          packed.get_size()};
    }
    const auto description = d.backward<dnnl::convolution_backward_weights>(DType::f32);
    const Memory::desc packed = description.diff_weights_desc();
    return {
        {description, {{DNNL_ARG_SRC, d.in}, {DNNL_ARG_DIFF_WEIGHTS, packed}, {DNNL_ARG_DIFF_DST, d.out}}},
        reorder(packed, plain),
        packed.get_size(),
        packed == d.filters(DType::f32, Memory::format_tag::OIhw16i16o) ? 16
        : packed == d.filters(DType::f32, Memory::format_tag::OIhw8i8o) ? 8
                                                                        : 0};
  }

  bool native_bf16_ = instructions().bf16;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<std::pair<Convolution::Problem, ConvolutionPass>, Plan> plans_;
};

}  // namespace

std::unique_ptr<ConvolutionPlans> make_convolution_plans() { return std::make_unique<OneDnnConvolutions>(); }

}  // namespace lockstep::detail::cpu
