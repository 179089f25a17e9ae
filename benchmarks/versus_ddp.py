"""Times Lockstep and PyTorch DDP in turn, with the same model, global batch and precision.

    scripts/peer-python benchmarks/versus_ddp.py                       # on two CPU cores, over gloo
    scripts/peer-python benchmarks/versus_ddp.py --gpus 1 gpt2-1024    # on GPUs, over NCCL

The peer is at its best: fused AdamW, gradients as bucket views, data that is already tensors on its device,
and on CPUs a rank's whole share in one pass. It is tried eager and compiled, and on CPUs both as a rank a
core and as one process with all the cores. The fastest of these then alternates with Lockstep.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

# Not torch: a child's peak memory starts at its parent's.
from workloads import WORKLOADS, Peer


@dataclass(frozen=True)
class Result:
    rate: float
    memory: float  # in bytes, over all devices: resident on CPUs, and allocated on GPUs


def run_together(commands: list[list[str]], patience: float) -> list[tuple[str, int]]:
    """Each command's output and peak resident bytes."""
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
        children = [
            subprocess.Popen(command, stdout=output, start_new_session=True)
            for command, output in zip(commands, outputs, strict=True)
        ]
        deadline, peaks = time.monotonic() + patience, dict[int, int]()
        try:
            while len(peaks) < len(children):
                if time.monotonic() > deadline:
                    raise RuntimeError(f"no result within {patience:.0f} s")
                time.sleep(0.1)
                for child in (child for child in children if child.pid not in peaks):
                    pid, status, usage = os.wait4(child.pid, os.WNOHANG)
                    if pid == 0:
                        continue
                    child.returncode, peaks[pid] = os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024
                    if status != 0:
                        raise RuntimeError(f"exit status {child.returncode}")
        finally:
            for child in (child for child in children if child.pid not in peaks):
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        for output in outputs:
            output.seek(0)
        return [(output.read(), peaks[child.pid]) for output, child in zip(outputs, children, strict=True)]


def time_peer(peer: Peer, patience: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            str(Path(__file__).with_name("peer_rank.py")),
            json.dumps(asdict(peer)),
            f"{folder}/store",
        ]
        ranks = run_together([[*command, str(rank)] for rank in range(peer.ranks)], patience)
    reports = [json.loads(output.splitlines()[-1]) for output, _ in ranks]
    memory = sum(
        report["device_bytes"] or resident for report, (_, resident) in zip(reports, ranks, strict=True)
    )
    return Result(reports[0]["samples_per_second"], memory)


def time_lockstep(name: str, precision: str, arguments: argparse.Namespace) -> tuple[Result, float]:
    """With all the devices, and its efficiency against one."""
    devices = f"--gpus=0-{arguments.gpus - 1}" if arguments.gpus else f"--cpus={arguments.cores}"
    flags = [
        *WORKLOADS[name].lockstep_flags(),
        f"--precision={precision}",
        devices,
        "--log-level=error",
        "--json",
    ]
    [(output, resident)] = run_together([[arguments.launch, "bench", *flags]], arguments.patience)
    row = json.loads(output)["rows"][-1]
    memory = row["peak_memory_bytes"] * row["devices"] if arguments.gpus else resident
    return Result(row["samples_per_second"], memory), row["efficiency"]


def summarise(results: list[Result]) -> str:
    rates = [result.rate for result in results]
    digits = ",.0f" if min(rates) >= 100 else ".3g"
    return f"{statistics.median(rates):{digits}} ({min(rates):{digits}} to {max(rates):{digits}})"


def candidates(name: str, precision: str, arguments: argparse.Namespace) -> list[Peer]:
    gpus, cores = arguments.gpus, arguments.cores
    layouts = [(min(gpus, WORKLOADS[name].batch), 1)] if gpus else sorted({(cores, 1), (1, cores)})
    ways = [("eager", False), ("compiled", False)]
    if gpus:
        ways += [("graphed", False), ("eager", True), ("compiled", True)]
    return [
        Peer(name, precision, ranks, threads, mode, accumulates, gpus > 0, arguments.seconds)
        for mode, accumulates in ways
        if arguments.peer == "both" or (mode == "eager") == (arguments.peer == "eager")
        for ranks, threads in layouts
        if accumulates or WORKLOADS[name].batch <= ranks * WORKLOADS[name].most_at_once
    ]


def compare(name: str, precision: str, arguments: argparse.Namespace) -> str:
    trials: dict[Peer, Result] = {}
    for peer in candidates(name, precision, arguments):
        try:
            trials[peer] = time_peer(peer, arguments.patience)
            print(f"{name} {precision}, {peer}: {summarise([trials[peer]])}", file=sys.stderr)
        except RuntimeError as error:
            print(f"{name} {precision}, {peer}: {error}", file=sys.stderr)
    best = max(trials, key=lambda peer: trials[peer].rate, default=None)
    theirs, ours, efficiencies = [trials[best]] if best else [], [], []
    for turn in range(arguments.rounds):
        if best and turn > 0:
            theirs.append(time_peer(best, arguments.patience))
        result, efficiency = time_lockstep(name, precision, arguments)
        ours.append(result)
        efficiencies.append(efficiency)
    own = f"| {name} | {precision} | {summarise(ours)} | {statistics.median(efficiencies):.0%} |"
    if not best:
        return f"{own} no result | | | {ours[0].memory / 2**20:,.0f} |"
    ratio = statistics.median(r.rate for r in ours) / statistics.median(r.rate for r in theirs)
    memory = f"{ours[0].memory / 2**20:,.0f} / {theirs[0].memory / 2**20:,.0f}"
    return f"{own} {summarise(theirs)} | {best} | {ratio:.2f} | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS)[:5], help=", ".join(WORKLOADS))
    parser.add_argument("--precision", action="append", choices=["fp32", "bf16"], help="default: both")
    parser.add_argument("--peer", choices=["eager", "compiled", "both"], default="both")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--gpus", type=int, default=0, help="how many, in place of CPU cores")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=2, help="of the peer's timed steps, as of Lockstep's"
    )
    parser.add_argument("--patience", type=float, default=1200, help="the most seconds of one run")
    parser.add_argument("--launch", default=str(Path(__file__).resolve().parent.parent / "build/bin/launch"))
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    if not arguments.gpus:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
        os.environ.update(GLOO_SOCKET_IFNAME="lo")

    print("| Workload | Precision | Lockstep | Scaling | PyTorch | Its best | Ratio | MiB, ours / its |")
    print("|---" * 8 + "|", flush=True)
    for name in arguments.workloads:
        for precision in arguments.precision or ["fp32", "bf16"]:
            print(compare(name, precision, arguments), flush=True)


if __name__ == "__main__":
    main()
