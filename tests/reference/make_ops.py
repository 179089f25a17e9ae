"""Writes tests/data/ops.safetensors: inputs for the rows of tests/models/op_cases.cpp, and PyTorch's results.

Run it with `scripts/peer-python tests/reference/make_ops.py`.
"""

import math
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional as f

TENSORS = {}


def signed(*shape):
    """Exact in bf16, at least 1/4 from 0, and 1/32 apart: a small step crosses no kink and breaks no tie."""
    grid = torch.cat([torch.arange(8, 72), -torch.arange(8, 72)]) / 32
    count = math.prod(shape)
    return grid[torch.randperm(max(count, len(grid)))[:count] % len(grid)].reshape(shape)


def positive(*shape):
    return signed(*shape).abs()


def case(name, function, *shapes, make=signed, masks_agree=True, **named):
    """The inputs are a, b and c, then the named ones. Those that are floats get gradients."""
    torch.manual_seed(zlib.crc32(name.encode()))
    inputs = {key: make(*shape) for key, shape in zip("abc", shapes, strict=False)}
    inputs |= {key.replace("__", "."): x() if callable(x) else x for key, x in named.items()}
    exact = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs.values()]
    output = function(*exact)
    probe = signed(1, output.numel())
    (output.reshape(1, -1) * probe).sum().backward()
    TENSORS[f"{name}/data/probe"] = probe
    if masks_agree:
        TENSORS[f"{name}/output"] = output.detach().float().contiguous()
    for (key, x), wide in zip(inputs.items(), exact, strict=True):
        if not x.is_floating_point():
            TENSORS[f"{name}/data/{key}"] = x[None].clone()
            continue
        TENSORS[f"{name}/inputs/{key}"] = x.clone()
        if masks_agree:
            TENSORS[f"{name}/gradients/{key}"] = wide.grad.float().contiguous()


def of(*shape):
    return lambda: signed(*shape)


def below(bound, *shape):
    return lambda: torch.randint(bound, shape)


def arithmetic():
    for name, op in {
        "add": torch.add,
        "subtract": torch.sub,
        "multiply": torch.mul,
        "divide": torch.div,
    }.items():
        case(name, op, (3, 7), (3, 7))
        case(f"{name}_row", op, (2, 3, 7), (7,))
        case(f"{name}_both", op, (2, 1, 3, 1), (4, 1, 5))
        case(f"{name}_scalar_tensor", op, (), (3, 4))
        case(f"{name}_mixed", op, (3, 1), (3, 4))
    case("numbers_right", lambda a: ((a + 2) * 3 - 0.5) / 7, (3, 7))
    case("numbers_left", lambda a: 2 + 3 * (0.5 - 7 / a), (3, 7))
    case("negate", torch.neg, (3, 7))


def elementwise():
    for op in (torch.relu, torch.tanh, torch.sigmoid, f.silu, f.gelu, torch.abs, torch.exp):
        case(op.__name__, op, (3, 7))
    case("softplus", f.softplus, (3, 7))
    case("gelu_tanh", lambda a: f.gelu(a, approximate="tanh"), (3, 7))
    case("leaky_relu", lambda a: f.leaky_relu(a) + f.leaky_relu(a, 0.3), (3, 7))
    case("log", torch.log, (3, 7), make=positive)
    case("sqrt", torch.sqrt, (3, 7), make=positive)
    case("pow_whole", lambda a: a**3 + a**-2 + a**0, (3, 7))
    case("pow_fraction", lambda a: a**1.7 + a**-0.5, (3, 7), make=positive)
    case("clamp", lambda a: a.clamp(-0.7, 1.2) + a.clamp(min=0), (3, 7))
    case("cast", lambda a: a.clone(), (3, 7))
    case("detach", lambda a: a * a.detach(), (3, 7))
    case("recomputable", torch.square, (3, 7))
    case("full", lambda a: a * torch.full((2, 1, 7), 1.5), (3, 7))
    case("kinks", lambda a: a.abs() + a.clamp(-1, 1) + f.leaky_relu(a) + a**2, a=torch.tensor([-1.0, 0, 1]))


def reductions():
    case("sum", torch.sum, (3, 7))
    case("mean", torch.mean, (3, 7))
    for dim in (0, 1, -1):
        keep = dim == 1
        case(f"sum_{dim}", lambda a, d=dim, k=keep: a.sum(d, k), (3, 5, 4))
        case(f"mean_{dim}", lambda a, d=dim, k=keep: a.mean(d, k), (3, 5, 4))
        case(f"max_{dim}", lambda a, d=dim, k=keep: a.max(d, k).values, (3, 5, 4))
        case(f"softmax_{dim}", lambda a, d=dim: a.softmax(d), (3, 5, 4))
        case(f"log_softmax_{dim}", lambda a, d=dim: a.log_softmax(d), (3, 5, 4))
    case("max_of_ties", lambda a: a.max(1).values, a=torch.tensor([[1.0, 3, 3], [2, 2, 2]]))
    far = torch.tensor([[1000.0, 1002, 996], [-3e4, -3e4, -3e4]]).bfloat16().float()
    case("softmax_far", lambda a: a.softmax(1) + a.log_softmax(1), a=far)
    mask = torch.tensor([[1, 0, 1, 1], [0, 0, 1, 1]])
    case("softmax_masked", lambda a, mask: (a + mask.log()).softmax(-1), (2, 4), mask=mask)


def rearrangements():
    case("reshape", lambda a: a.reshape(2, -1, 5).flatten(1), (3, 5, 4))
    case("transpose", lambda a: a.transpose(-1, 0), (3, 5, 4))
    case("permute", lambda a: a.permute(2, 0, -1, 1), (2, 3, 4, 5))
    case("slice", lambda a: a[1:, -4:-1, 0:99:3], (3, 5, 7))
    case("slice_of_ids", lambda a, ids: f.embedding(ids[:, 1:].T, a), (6, 4), ids=below(6, 2, 5))
    case("concatenate", lambda a, b: torch.cat([a, b, a], -2), (2, 3, 4), (2, 1, 4))
    case("concatenate_mixed", lambda a, b: torch.cat([a, b]), (2, 3), (1, 3))
    case("gather", lambda a, index: a.gather(1, index), (3, 4, 5), index=below(4, 2, 9, 3))
    case("gather_last", lambda a, index: a.gather(-1, index), (4, 5), index=below(5, 4, 1))
    case("embedding", lambda a, ids: f.embedding(ids, a), (6, 4), ids=below(6, 2, 5))
    case("Embedding", f.embedding, ids=below(6, 2, 5), layer__weight=of(6, 4))
    case("add_positions", lambda a, b: a + b[:3], (2, 3, 4), (5, 4))
    case("first_position", lambda a: a[:, 0], (2, 3, 4))


def products():
    case("matmul", torch.matmul, (3, 5), (5, 4))
    case("matmul_batched", torch.matmul, (2, 3, 3, 5), (2, 3, 5, 4))
    case("matmul_one_right", torch.matmul, (2, 3, 5), (1, 1, 5, 4))
    case("matmul_one_left", torch.matmul, (3, 5), (2, 5, 4))
    case("matmul_broadcast", torch.matmul, (2, 1, 3, 5), (3, 5, 1))
    case("linear", f.linear, (2, 3, 5), (4, 5), (4,))
    case("affine", lambda a, b, c: a @ b + c, (2, 3, 5), (5, 4), (4,))

    def attend(*inputs, causal=False):
        heads = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in inputs)
        return f.scaled_dot_product_attention(*heads, is_causal=causal).transpose(1, 2).flatten(2)

    case("attention", attend, (1, 5, 8), (1, 5, 8), (1, 5, 8))
    case("attention_packed", lambda a: attend(*a.chunk(3, -1), causal=True), (1, 5, 24))
    case(
        "attention_grouped",
        lambda q, kv: attend(q, kv.repeat(1, 1, 2), kv.repeat(1, 1, 2)),
        (1, 5, 8),
        (1, 5, 4),
    )

    def rotate(x):
        angles = torch.arange(2, 7)[:, None, None] * torch.full((2,), 0.75, dtype=x.dtype)
        first, second = x.unflatten(-1, (2, 2, 2)).unbind(-2)
        turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
        return torch.stack([turned.real, turned.imag], -2).flatten(2)

    case("rotary", rotate, (2, 5, 8))
    case("swiglu", lambda a, b: f.silu(a) * b, (3, 7), (3, 7))


def layers():
    norm = {"layer__weight": of(8), "layer__bias": of(8)}
    case("Linear", f.linear, (3, 5), layer__weight=of(4, 5), layer__bias=of(4))
    case("LayerNorm", lambda a, w, b: f.layer_norm(a, (8,), w, b), (3, 8), **norm)
    case("RmsNorm", lambda a, w: f.rms_norm(a, (8,), w, 1e-6), (3, 8), layer__weight=of(8))
    case("LayerNorm_add", torch.add, (3, 8), (3, 8), masks_agree=False)
    case("Dropout", torch.clone, (3, 8), masks_agree=False)
    case("Dropout_add", torch.add, (3, 8), (3, 8), masks_agree=False)
    case("BatchNorm", lambda a, w, b: f.batch_norm(a, None, None, w, b, True), (6, 8), **norm)
    case(
        "BatchNorm_rectified",
        lambda a, r, w, b: (f.batch_norm(a, None, None, w, b, True) + r).relu(),
        (6, 8),
        (6, 8),
        **norm,
    )


def images():
    def last(function):
        return lambda a, *rest: function(a.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)

    case("channels_last", lambda a: a.permute(0, 2, 3, 1), (2, 3, 4, 5))
    case("channels_first", lambda a: a.permute(0, 3, 1, 2), (2, 3, 4, 5))
    case("conv2d", last(lambda a, b, c: f.conv2d(a, b, c, 2, 1)), (2, 5, 4, 3), (2, 3, 3, 3), (2,))
    case("max_pool2d", last(lambda a: f.max_pool2d(a, 3, 2, 1)), (2, 5, 4, 3))
    case("avg_pool2d", last(lambda a: f.avg_pool2d(a, 3, 2, 1)), (2, 5, 4, 3))
    case("global_avg_pool2d", lambda a: a.mean((1, 2)), (2, 5, 4, 3))


def losses():
    case("cross_entropy", f.cross_entropy, (4, 5), labels=torch.tensor([1, -100, 4, 0]))
    case(
        "linear_cross_entropy",
        lambda a, b, c, labels: f.cross_entropy(f.linear(a, b, c)[0, :-1], labels[0, 1:]),
        (1, 4, 3),
        (5, 3),
        (5,),
        labels=below(5, 1, 4),
    )
    bce = f.binary_cross_entropy_with_logits
    case("mse_loss", f.mse_loss, (3, 4), (3, 4))
    case("binary_cross_entropy", bce, (3, 4), b=lambda: positive(3, 4) / 4)
    far = torch.tensor([-200.0, -200, 0, 200, 200])
    labels = torch.tensor([0, 1, 1, 0, 1])
    case("binary_cross_entropy_far", lambda a, labels: bce(a, labels.double()), a=far, labels=labels)


def main():
    for family in (arithmetic, elementwise, reductions, rearrangements, products, layers, images, losses):
        family()
    path = Path(__file__).parent.parent / "data" / "ops.safetensors"
    save_file(TENSORS, path, metadata={"torch": torch.__version__})


if __name__ == "__main__":
    main()
