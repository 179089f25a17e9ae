"""The workloads' models in PyTorch, written for speed: fused attention, channels-last, and no dropout."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from workloads import Workload


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        queries, keys, values = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, 64)).unbind(2)
        heads = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), is_causal=True
        )
        x = x + self.attention_out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, positions: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(positions, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(ids, self.tokens) + self.positions[: ids.shape[1]]
        return functional.linear(self.blocks(x), self.tokens).flatten(0, 1)


class LlamaBlock(nn.Module):
    """With one product for the queries, keys and values, and one for the gate and what it passes."""

    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        width, inner = sizes["hidden_size"], sizes["intermediate_size"]
        self.heads, self.key_heads = sizes["num_attention_heads"], sizes["num_key_value_heads"]
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.qkv = nn.Linear(width, width + 2 * 64 * self.key_heads, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.gate_up, self.down = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (-1, 64)).transpose(1, 2)
        both, values = heads.split([self.heads + self.key_heads, self.key_heads], 1)
        first, second = both.chunk(2, -1)
        both = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(values.dtype)
        queries, keys = both.split([self.heads, self.key_heads], 1)
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=True
        )
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, sizes: dict[str, int], length: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(sizes["vocab_size"], sizes["hidden_size"]))
        self.blocks = nn.ModuleList(LlamaBlock(sizes) for _ in range(sizes["num_hidden_layers"]))
        self.norm = nn.RMSNorm(sizes["hidden_size"], 1e-6)
        angles = torch.arange(length)[:, None] * 1e4 ** -torch.arange(0, 1, 1 / 32)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(ids, self.tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return functional.linear(self.norm(x), self.tokens).flatten(0, 1)


class WithLoss(nn.Module):
    """So that the compiler can fuse the loss with the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.model(inputs), labels.flatten())


def make(workload: Workload, on_gpu: bool) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """The model with its loss, and four batches of random inputs and labels."""
    torch.manual_seed(0)
    samples = 4 * workload.batch
    if workload.model == "mlp":
        layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
        return WithLoss(nn.Sequential(*layers)), torch.rand(samples, 784), torch.randint(10, (samples,))
    if workload.model == "resnet18":
        import torchvision

        resnet = torchvision.models.resnet18(num_classes=10).to(memory_format=torch.channels_last)
        images = torch.randn(samples, 3, workload.size, workload.size)
        return WithLoss(resnet), images.to(memory_format=torch.channels_last), torch.randint(10, (samples,))
    if workload.model.endswith(".json"):
        config = json.loads(Path(workload.model).read_text())
        ids = torch.randint(config["vocab_size"], (samples, workload.size))
        return WithLoss(Llama(config, workload.size)), ids, ids.roll(-1, 1)
    # On tensor cores, GPT-2's vocabulary is customarily padded to a multiple of 64.
    sizes = {"gpt-mini": (256, 256, 256, 4), "gpt2": (50304 if on_gpu else 50257, 1024, 768, 12)}[
        workload.model
    ]
    ids = torch.randint(sizes[0], (samples, workload.size))
    return WithLoss(Gpt(*sizes)), ids, ids.roll(-1, 1)
