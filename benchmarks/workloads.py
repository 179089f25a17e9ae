"""What versus_ddp.py compares, and the ways in which the peer can run it."""

from dataclasses import dataclass
from pathlib import Path

MODELS = Path(__file__).resolve().with_name("models")


@dataclass(frozen=True)
class Workload:
    model: str  # a preset, or the path of a config
    batch: int
    micro_batch: int
    size: int = 0  # tokens, or an image's side
    most_at_once: int = 256  # samples, beyond which one pass would not fit a card

    def lockstep_flags(self) -> list[str]:
        flags = [f"--model={self.model}", f"--batch-size={self.batch}", f"--micro-batch={self.micro_batch}"]
        if self.size:
            flags.append(f"--{'image-size' if self.model == 'resnet18' else 'seq-len'}={self.size}")
        return [*flags, "--dropout=0", "--clip=0"]


WORKLOADS = {
    "mlp": Workload("mlp", 256, 32),
    "gpt-mini": Workload("gpt-mini", 16, 2, 256),
    "gpt2": Workload("gpt2", 8, 1, 256),
    "resnet18": Workload("resnet18", 32, 4, 128),
    "smollm2": Workload(str(MODELS / "smollm2-135m.json"), 8, 1, 256),
    "gpt2-1024": Workload("gpt2", 192, 16, 1024, most_at_once=64),  # for GPUs
}


@dataclass(frozen=True)
class Peer:
    workload: str
    precision: str
    ranks: int
    threads: int
    mode: str  # "eager", "compiled", or "graphed": compiled into CUDA graphs
    accumulates: bool  # in micro-batches, and not a rank's whole share in one pass
    on_gpu: bool
    seconds: float

    def __str__(self) -> str:
        return f"{self.ranks} x {self.threads} threads, {self.mode}{', in micro-batches' * self.accumulates}"
