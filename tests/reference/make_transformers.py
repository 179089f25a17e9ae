"""Writes tests/data/transformers: tiny random models as `transformers` saves them, and what it computes.

Run it with `scripts/peer-python tests/reference/make_transformers.py`.
"""

import copy
import re
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

SAMPLES, LENGTH, VOCABULARY, BATCH, STEPS = 12, 37, 139, 6, 10
FOLDER = Path(__file__).parent.parent / "data" / "transformers"


def gpt2(**options):
    sizes = {"n_positions": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_inner": 40} | options
    no_dropout = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, bos_token_id=None, eos_token_id=None, **sizes, **no_dropout
    )
    return transformers.GPT2LMHeadModel(config)


def bert(model_class, **options):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        max_position_embeddings=40,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=40,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        **options,
    )
    return model_class(config)


def decoder(prefix, **options):
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 24}
    config = getattr(transformers, f"{prefix}Config")(
        vocab_size=VOCABULARY, max_position_embeddings=40, num_hidden_layers=2, **sizes | options
    )
    return getattr(transformers, f"{prefix}ForCausalLM")(config)


def trained(model):
    """The parameters that are, without what PEFT adds to their names."""
    return {
        re.sub(r"^base_model\.model\.|\.modules_to_save|\.default", "", name): p
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def padded_tokens():
    lengths = torch.randint(3, LENGTH, (SAMPLES,))
    lengths[::3] = LENGTH
    mask = (torch.arange(LENGTH) < lengths[:, None]).long()
    ids = torch.randint(VOCABULARY, (SAMPLES, LENGTH)) * mask
    ids[:, 1] = 0  # BERT's padding id, whose embedding is not trained even where it is attended to
    return {"input_ids": ids, "attention_mask": mask}


def with_token_labels(data, share):
    chosen = (torch.rand(SAMPLES, LENGTH) < share) & (data["attention_mask"] == 1)
    return data | {"labels": torch.where(chosen, torch.randint(VOCABULARY, (SAMPLES, LENGTH)), -100)}


def run(model, data, precision):
    """The logits, the first gradients, and the change of the weights over the steps."""
    model = copy.deepcopy(model)
    initial = {name: p.detach().clone() for name, p in trained(model).items()}

    def forward(rows):
        batch = {name: array[rows] for name, array in data.items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            return model(**{"labels": batch["input_ids"]} | batch)

    out = {"logits": forward(slice(0, 3)).logits.detach().float()}
    if out["logits"].dim() == 2:
        out["logits"] = forward(slice(None)).logits.detach().float()
    elif "attention_mask" in data:
        out["logits"] *= data["attention_mask"][:3, :, None]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = forward(slice(step % 2 * BATCH, (step % 2 + 1) * BATCH)).loss
        loss.backward()
        if step == 0:
            out |= {f"gradient/{name}": p.grad.clone() for name, p in trained(model).items()}
        losses.append(loss.item())
        optimizer.step()
    out["losses"] = torch.tensor(losses)
    return out | {f"change/{name}": p.detach() - initial[name] for name, p in trained(model).items()}


def write(name, model, data):
    # Far from their initial 0 and 1, so that every bias and gain matters.
    with torch.no_grad():
        for parameter in trained(model).values():
            parameter += torch.randn_like(parameter) * 0.2
    exact, autocast = run(model, data, "fp32"), run(model, data, "bf16")
    for part in ["logits", "gradient", "change"]:
        a, b = (
            torch.cat([t.flatten() for k, t in r.items() if k.startswith(part)]) for r in (exact, autocast)
        )
        exact[f"autocast_error/{part}"] = ((a - b).norm() / a.norm()).reshape(1)
    model.save_pretrained(FOLDER / name)
    for unwanted in ("generation_config.json", "README.md"):
        (FOLDER / name / unwanted).unlink(missing_ok=True)
    if not name.endswith("_lora"):
        save_file({k: t.int() for k, t in data.items()}, FOLDER / f"{name}-data.safetensors")
    versions = {library.__name__: library.__version__ for library in (torch, transformers, peft)}
    save_file(exact, FOLDER / f"{name}-expected.safetensors", metadata=versions)


def write_lora(base, auto_class=transformers.AutoModelForCausalLM, **options):
    """An adapter for a model that has been written, and results on that model's data."""
    model = auto_class.from_pretrained(FOLDER / base)
    model.name_or_path = model.config._name_or_path = ""
    data = {k: t.long() for k, t in load_file(FOLDER / f"{base}-data.safetensors").items()}
    write(f"{base}_lora", peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **options)), data)


def main():
    torch.manual_seed(0)
    write("gpt2", gpt2(), {"input_ids": torch.randint(VOCABULARY, (SAMPLES, LENGTH))})

    # Every option that is off by default, and sizes that no vector divides.
    unusual = gpt2(
        n_embd=15,
        n_head=3,
        n_inner=21,
        activation_function="gelu",
        tie_word_embeddings=False,
        scale_attn_by_inverse_layer_idx=True,
        layer_norm_epsilon=1e-2,
    )
    write("gpt2_unusual", unusual, with_token_labels(padded_tokens(), 0.8))

    pairs = padded_tokens()
    pairs["token_type_ids"] = (torch.arange(LENGTH) >= 2) * pairs["attention_mask"]
    classifier = bert(transformers.BertForSequenceClassification, id2label={0: "no", 1: "=maybe", 2: "yes"})
    write("bert_classifier", classifier, pairs | {"labels": torch.arange(SAMPLES) % 3})
    write("bert_masked", bert(transformers.BertForMaskedLM), with_token_labels(padded_tokens(), 0.3))

    # Of its four frequencies, one is kept, one is blended and two are slowed.
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "original_max_position_embeddings": 32} | scaling
    llama = decoder(
        "Llama", head_dim=8, rope_parameters=rope, attention_bias=True, mlp_bias=True, pad_token_id=0
    )
    write("llama", llama, with_token_labels(padded_tokens(), 0.8))
    qwen2 = decoder(
        "Qwen2", hidden_size=18, num_attention_heads=3, num_key_value_heads=1, tie_word_embeddings=True
    )
    write("qwen2", qwen2, {"input_ids": torch.randint(VOCABULARY, (SAMPLES, LENGTH))})
    qwen3 = decoder(
        "Qwen3", head_dim=16, num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True
    )
    write("qwen3", qwen3, with_token_labels(padded_tokens(), 0.8))

    write_lora("llama", target_modules="all-linear")
    write_lora("qwen2", target_modules=["q_proj", "v_proj"])
    write_lora("qwen3", target_modules=["k_proj", "mlp.down_proj"])
    write_lora("gpt2", target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)
    classifiers, heads = transformers.AutoModelForSequenceClassification, ["bert.pooler.dense", "classifier"]
    write_lora(
        "bert_classifier", classifiers, target_modules=["query", "output.dense"], modules_to_save=heads
    )


if __name__ == "__main__":
    main()
