"""The real SmolLM2 against `transformers`, and adapters of real models against PEFT."""

import unittest

import transformers
from common import fortunes, launch
from like_transformers import LikeTransformers

try:
    import peft
except ImportError:
    peft = None

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAUSAL = transformers.AutoModelForCausalLM
needs_peft = unittest.skipUnless(peft, "PEFT is not installed")


def load(auto_class, name, **options):
    return auto_class.from_pretrained(name, dtype="float32", **options)


class SmolLm(LikeTransformers):
    def test_ids(self):
        self.check_ids_of_text(SMOL)

    def test_logits_and_greedy_text(self):
        model = load(CAUSAL, SMOL)
        self.check_logits(SMOL, model, self.inputs_for(transformers.AutoTokenizer.from_pretrained(SMOL)))
        self.check_greedy_text(SMOL, model, "The capital of France is")


@needs_peft
class Adapters(LikeTransformers):
    def tune(self, name, rows, *flags):
        out = self.folder / "run"
        recipe = ["--lora-rank", 8, "--seq-len", 64, "--batch-size", 8, "--lr", 1e-3, *flags]
        return out, launch(
            "train", "--model", name, "--data", self.write_rows("rows.jsonl", rows), *recipe, "--out", out
        )

    def check_both_forms(self, out, auto_class, base):
        """The merged model and the adapter give PEFT's logits, in both libraries."""
        inputs = self.inputs_for(transformers.AutoTokenizer.from_pretrained(out))
        adapted = peft.PeftModel.from_pretrained(base, out / "adapter")
        self.check_logits(out, adapted, inputs)
        self.check_logits(out / "adapter", self.load_whole(auto_class, out), inputs)
        return adapted

    def test_smollm_learns_completions(self):
        rows = [
            {
                "prompt": f"Question: What is {a} plus {b}?\nAnswer:",
                "completion": f" Arr, it be {a + b}, matey!",
            }
            for a in range(10)
            for b in range(10)
        ]
        out, summary = self.tune(SMOL, rows, "--steps", 20, "--eval-split", 0.1)
        adapted = self.check_both_forms(out, CAUSAL, load(CAUSAL, SMOL))
        text = self.check_greedy_text(out, adapted, rows[34]["prompt"])
        print(f"{SMOL}: held-out loss {summary['eval_loss']:.3f}, and says {text!r}")
        self.assertEqual(text, rows[34]["completion"])

    def test_gpt2(self):
        name = "distilbert/distilgpt2"
        rows = [{"text": text} for text in fortunes("startrek")]
        out, _ = self.tune(name, rows, "--steps", 4, "--lora-targets", "c_attn", "--precision", "bf16")
        self.check_both_forms(out, CAUSAL, load(CAUSAL, name))

    def test_bert_with_a_new_head(self):
        name, auto = "google-bert/bert-base-uncased", transformers.AutoModelForSequenceClassification
        rows = [{"text": text, "label": topic} for topic in ["food", "perl"] for text in fortunes(topic)]
        out, _ = self.tune(name, rows, "--steps", 4, "--lora-dropout", 0.1)
        self.check_both_forms(out, auto, load(auto, name, num_labels=2))
