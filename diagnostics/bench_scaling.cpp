#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "collectives/group/device_group.h"
#include "collectives/group/process_group.h"
#include "diagnostics/testbed.h"
#include "engine/cut_batch.h"
#include "lockstep/bench.h"
#include "runtime/core/clock.h"
#include "runtime/core/fail.h"
#include "runtime/core/log.h"
#include "runtime/core/output_file.h"
#include "runtime/core/text.h"
#include "training/run_recipe.h"
#include "training/setup.h"

namespace lockstep {

using namespace detail;

namespace {

OutputFile plot_file(const std::string& path) {
  const std::string empty = to_svg({});
  return {"`plot`", path, "a plot", starts_with_one_of({empty.substr(0, empty.find('\n'))})};
}

/// Full batches of any size, without end, in an order that is as hard on the caches as a shuffle.
Samples endless_batch(const std::shared_ptr<const Dataset>& data, std::int64_t size, std::int64_t step) {
  const std::int64_t samples = data->size();
  std::int64_t stride = std::min<std::int64_t>(samples * 618 / 1000, 1 << 20) + 1;
  while (std::gcd(stride, samples) != 1) ++stride;
  Samples batch{.dataset = data, .indices = {}, .variation = static_cast<std::uint64_t>(step)};
  for (std::int64_t i = 0; i < size; ++i)
    batch.indices.push_back((step * size + i) % samples * stride % samples);
  batch.following = [=] { return endless_batch(data, size, step + 1); };
  return batch;
}

/// Padding included, since it costs as much.
std::int64_t tokens_in(const Samples& samples, std::int64_t micro_batch) {
  const CutBatch batch(Task::train, samples, micro_batch);
  std::int64_t tokens = 0;
  for (int leaf = 0; leaf < batch.leaves(); ++leaf) {
    for (const Field& field : batch.fields(leaf))
      tokens += field.name == "input_ids" ? field.shape[0] * field.shape[1] : 0;
  }
  return tokens;
}

/// A way to connect some of the named devices.
struct Subset {
  std::string devices;
  GroupOptions options;
};

/// Of each process's devices: 1 to 8, then powers of two, then all.
std::vector<Subset> subsets_of(const Group& whole, const Hardware& hardware) {
  const DeviceGroup& ranks = *whole.ranks();
  const std::vector<int>& cards = ranks.gpus();
  const int replicas = hardware.group.replicas_per_gpu;
  const std::size_t own = ranks.local().size() / replicas;
  std::size_t most = 0;
  for (int process = 0; process < ranks.processes().count(); ++process)
    most = std::max<std::size_t>(most, ranks.ranks_of(process).size() / replicas);

  std::vector<Subset> subsets;
  GroupOptions options = hardware.group;
  for (options.replicas_per_gpu = 1; options.replicas_per_gpu < replicas; ++options.replicas_per_gpu)
    subsets.push_back({fmt::format("cuda:{}", cards[0]), options});
  for (std::size_t count = 1; count <= most; ++count) {
    if (count > 8 && count < most && !std::has_single_bit(count)) continue;
    const std::size_t taken = std::min(count, own);
    subsets.push_back({cards.empty() ? fmt::format("cpu:{}", taken)
                                     : "cuda:" + join(std::span(cards).first(taken), ",", SIZE_MAX),
                       options});
  }
  return subsets;
}

RunRecipe without_an_end(RunRecipe recipe) {
  if (recipe.epochs) reject("bench times a number of steps; pass `steps` in place of `epochs`");
  if (recipe.steps && *recipe.steps < 1) reject("`steps` must be at least 1, not {}", *recipe.steps);
  recipe.data = recipe.data.value_or("synthetic");
  recipe.steps = 1'000'000;
  recipe.schedule = recipe.schedule.value_or("constant");
  return recipe;
}

class ScalingBench {
 public:
  ScalingBench(const RunRecipe& recipe, const Hardware& hardware, const ScalingOptions& options)
      : hardware_(hardware), options_(options), setup_(without_an_end(recipe), nullptr, hardware) {
    result_.model = setup_.model().architecture().describe();
    result_.timed_steps = recipe.steps.value_or(0);
  }

  Scaling run() {
    const std::vector<Subset> subsets =
        subsets_of(setup_.connect(hardware_, options_.weak ? INT32_MAX : setup_.micro_batches()), hardware_);
    for (const std::string& advice : setup_.advice()) log::info("{}", advice);
    result_.recipe = setup_.facts();
    result_.recipe.erase("steps");
    for (const bool weak : {false, true}) {
      if (!(weak ? options_.weak : options_.strong)) continue;
      const std::size_t first = result_.rows.size();
      for (const Subset& subset : subsets) {
        const bool is_last = &subset == &subsets.back() && weak == options_.weak;
        ScalingRow& row = result_.rows.emplace_back(
            measure(connect(subset.devices, subset.options), weak, &subset == &subsets.back(), is_last));
        const ScalingRow& base = result_.rows[first];
        row.speedup = row.samples_per_second / base.samples_per_second;
        row.efficiency = row.speedup * base.devices / row.devices;
      }
    }
    if (!options_.plot.empty() && process_group().is_first()) plot_file(options_.plot).write(to_svg(result_));
    return result_;
  }

 private:
  ScalingRow measure(const Group& group, bool weak, bool has_all_devices, bool is_last) {
    ScalingRow row;
    row.weak = weak;
    row.devices = group.size();
    row.batch_size = *setup_.recipe().batch_size * (weak ? group.size() : 1);
    row.sharing = describe_sharing(group);
    log::info("timing {} device{} on batches of {}", row.devices, row.devices == 1 ? "" : "s",
              row.batch_size);
    Placement placement = hardware_.placement;
    if (!has_all_devices && !placement.shares.automatic()) placement.shares = Shares::even();
    if (result_.rows.empty()) {
      setup_.make_engine(group, placement);  // which refuses a precision that the devices lack
      result_.peak_flops = measure_peak_flops(group, setup_.precision());
      result_.arithmetic_class = group.arithmetic_class();
      result_.simulated = is_simulated(group);
    }
    DataParallel engine = setup_.make_engine(group, placement);
    setup_.load_initial_weights(engine);
    time_steps(engine, row);
    for (const std::size_t bytes : engine.peak_memory()) row.peak_bytes = std::max(row.peak_bytes, bytes);
    row.fingerprint = engine.fingerprint();
    if (is_last && !options_.trace.empty()) trace(engine, row.batch_size);
    return row;
  }

  Samples batch(std::int64_t size, std::int64_t step) const { return endless_batch(data_, size, step); }

  void time_steps(DataParallel& engine, ScalingRow& row) {
    Workload workload;
    for (Samples example : setup_.workload(0).train) {  // its shapes, at this row's size
      example.indices.resize(row.batch_size, example.indices[0]);
      workload.train.push_back(std::move(example));
    }
    engine.reserve(workload);
    double last = 1;
    while (engine.steps() < options_.warmup_steps)
      last = engine.step(batch(row.batch_size, engine.steps())).seconds;
    if (result_.timed_steps == 0) {
      constexpr double kSeconds = 2;
      result_.timed_steps = std::stoll(process_group().broadcast_result(
          "bench", [&] { return std::to_string(std::clamp(std::llround(kSeconds / last), 3LL, 10'000LL)); }));
    }

    const auto steps = static_cast<double>(result_.timed_steps), size = static_cast<double>(row.batch_size);
    std::vector<double> times;
    double flops = 0;
    for (double start = now(); std::ssize(times) < result_.timed_steps;) {
      const StepResult step = engine.step(batch(row.batch_size, engine.steps()));
      const double end = now();
      times.push_back(end - std::exchange(start, end));
      flops += step.product_flops;
      row.data_seconds += step.data_wait_seconds / steps;
      row.compute_seconds += step.compute_seconds / steps;
    }
    const double seconds = std::accumulate(times.begin(), times.end(), 0.0);
    row.exchange_seconds = seconds / steps - row.data_seconds - row.compute_seconds;
    row.samples_per_second = size * steps / seconds;
    row.share_of_peak = flops / seconds / (row.devices * result_.peak_flops);
    std::sort(times.begin(), times.end());
    row.fast_samples_per_second = size / times[times.size() / 10];
    row.slow_samples_per_second = size / times[times.size() - 1 - times.size() / 10];

    std::int64_t tokens = 0;
    for (std::int64_t step = options_.warmup_steps; step < engine.steps(); ++step)
      tokens += tokens_in(batch(row.batch_size, step), *setup_.recipe().micro_batch);
    if (tokens > 0) row.tokens_per_sample = static_cast<double>(tokens) / (size * steps);
  }

  void trace(DataParallel& engine, std::int64_t batch_size) const {
    engine.start_trace();
    for (int step = 0; step < 3; ++step) engine.step(batch(batch_size, engine.steps()));
    const std::string text = engine.finish_trace();
    if (process_group().is_first()) trace_file(options_.trace).write(text);
  }

  const Hardware& hardware_;
  const ScalingOptions& options_;
  Setup setup_;
  std::shared_ptr<const Dataset> data_ = setup_.loader().batch(0).dataset;
  Scaling result_;
};

}  // namespace

Scaling bench_scaling(const RunRecipe& recipe, const Hardware& hardware, const ScalingOptions& options) {
  return join_process_group(hardware.group.timeout_seconds).or_leave([&] {
    if (!options.strong && !options.weak) reject("bench_scaling: choose strong or weak scaling, or both");
    if (options.warmup_steps < 1)
      reject("`warmup_steps` of the benchmark must be at least 1, not {}", options.warmup_steps);
    if (!options.plot.empty() && !to_lower(options.plot).ends_with(".svg"))
      reject("`plot` {} must end in .svg", options.plot);
    if (process_group().is_first()) {
      plot_file(options.plot).check();
      trace_file(options.trace).check();
    }
    return ScalingBench(recipe, hardware, options).run();
  });
}

}  // namespace lockstep
