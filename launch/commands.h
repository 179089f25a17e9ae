#pragma once

#include <string_view>

#include "launch/arguments.h"
#include "lockstep/diagnostics.h"

namespace launch {

enum ExitStatus { kDone = 0, kFailure = 1, kBadInput = 2, kSignalBase = 128 };

int train(const Arguments& arguments);
int eval(const Arguments& arguments);
int predict(const Arguments& arguments);
int generate(const Arguments& arguments);
int verify(const Arguments& arguments);
int devices(const Arguments& arguments);
int doctor(const Arguments& arguments);
int plan(const Arguments& arguments);
int check_data(const Arguments& arguments);
int bench(const Arguments& arguments);
int bench_allreduce(const Arguments& arguments);

struct Command {
  std::string_view name;
  int (*run)(const Arguments&);
  std::string_view summary, example;
  std::string_view usual_flags;  ///< For its short help, with commas between.
};

inline constexpr Command kCommands[] = {
    {"train", train, "Train. With no other flag: mlp on Fashion-MNIST, then test accuracy",
     "--gpus 0,1 --model google-bert/bert-base-uncased --data reviews.csv --out runs/reviews",
     "--gpus,--cpus,--model,--weights,--data,--eval-split,--batch-size,--micro-batch,--epochs,--steps,--lr,"
     "--precision,--freeze,--lora-rank,--seed,--out,--resume"},
    {"eval", eval, "Loss, accuracy, and perplexity or scores by class of --model on --data",
     "--model runs/reviews --data test.csv", "--gpus,--cpus,--model,--weights,--data,--precision,--json"},
    {"predict", predict, "The predictions of --model for --data, in input order",
     "--model runs/reviews --data new.csv --output labels.csv",
     "--gpus,--cpus,--model,--weights,--data,--output,--precision"},
    {"generate", generate, "Continue --prompt with the language model --model",
     "--model runs/mini --prompt 'Once upon'",
     "--model,--prompt,--max-new-tokens,--temperature,--top-k,--top-p,--seed"},
    {"verify", verify,
     "Compare the bits of several placements; replay a run: verify RUN; or compare: verify RUN_A RUN_B",
     "--gpus 0,1,2 --model gpt-mini", "--gpus,--cpus,--replicas-per-gpu,--model,--data,--steps,--json"},
    {"devices", devices, "The GPUs as nvidia-smi shows them, which number is which card, and the CPUs",
     "--watch", "--watch,--interval,--json"},
    {"doctor", doctor, "Check the driver, every link and every kernel", "--gpus all", "--gpus,--cpus,--json"},
    {"plan", plan, "Memory per device and the split of the batch, without training",
     "--gpus 0,1 --model gpt2 --data book.txt",
     "--gpus,--cpus,--cards,--model,--data,--batch-size,--micro-batch,--seq-len,--precision,--freeze,"
     "--lora-rank,--memory-limit,--json"},
    {"bench", bench, "Speed and scaling of --model on 1 to N of the devices",
     "--gpus 0-3 --model gpt2 --plot scaling.svg",
     "--gpus,--cpus,--model,--batch-size,--micro-batch,--precision,--steps,--scaling,--plot,--trace,--csv"},
    {"bench-allreduce", bench_allreduce,
     "The fixed-order sum alone, beside NCCL's or MPI's. Also `bench allreduce`",
     "--gpus all --maxbytes 256M", "--gpus,--cpus,--minbytes,--maxbytes,--stepfactor,--iters,--csv"},
    {"check-data", check_data, "Read all of --data, and print its size, classes and digest",
     "--data reviews.csv --show 3",
     "--data,--model,--text-column,--label-column,--classes,--encoding,--show,--json"},
};

/// A row for each of its figures, named after `prefix`.
std::vector<std::vector<std::string>> evaluation_rows(const lockstep::Evaluation& result,
                                                      const std::string& prefix);

/// Prints the checks and returns the exit status that they call for.
int report_checks(std::vector<lockstep::Check> checks, bool json);

}  // namespace launch
