"""Real Hugging Face models through `launch`, against `transformers`."""

import random

import transformers
from common import fortunes, launch
from like_transformers import LikeTransformers, varied_texts

GPT2S = ["distilbert/distilgpt2", "openai-community/gpt2"]
BERTS = ["google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"]


def ids_of(row):
    return row["input_ids"][: sum(row["attention_mask"])]


class Pretrained(LikeTransformers):
    def test_wordpiece_ids(self):
        texts = varied_texts()
        data = self.write_rows(
            "texts.jsonl", [{"text": text, "label": i % 2} for i, text in enumerate(texts)]
        )
        for name in BERTS:
            rows = launch("check-data", "--model", name, "--data", data, "--show", len(texts))["rows"]
            expected = transformers.AutoTokenizer.from_pretrained(name)(texts, truncation=True)["input_ids"]
            self.assertTrue([ids_of(row) for row in rows] == expected, name)

    def test_bpe_ids(self):
        for name in GPT2S:
            self.check_ids_of_text(name)

    def test_logits(self):
        for name in GPT2S + BERTS:
            with self.subTest(name):
                auto = (
                    transformers.AutoModelForCausalLM if name in GPT2S else transformers.AutoModelForMaskedLM
                )
                inputs = self.inputs_for(transformers.AutoTokenizer.from_pretrained(name))
                self.check_logits(name, auto.from_pretrained(name), inputs)

    def test_greedy_text(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(GPT2S[1])
        self.check_greedy_text(GPT2S[1], model, "The capital of France is")

    def test_language_models_are_fine_tuned_and_load_back(self):
        data = self.write_rows("text.jsonl", [{"text": text} for text in fortunes("startrek")])
        flags = ["--data", data, "--seq-len", 64, "--batch-size", 8, "--eval-split", 0.1]
        for name in [*GPT2S, BERTS[0]]:
            with self.subTest(name):
                out = self.folder / name.replace("/", "-")
                before = launch("eval", "--model", name, *flags)["eval_loss"]
                after = launch(
                    "train", "--model", name, *flags, "--steps", 12, "--precision", "bf16", "--out", out
                )
                print(f"{name}: held-out loss {before:.3f} -> {after['eval_loss']:.3f}")
                self.assertLess(after["eval_loss"], 0.9 * before)
                auto = (
                    transformers.AutoModelForCausalLM if name in GPT2S else transformers.AutoModelForMaskedLM
                )
                inputs = self.inputs_for(transformers.AutoTokenizer.from_pretrained(out))
                self.check_logits(out, self.load_whole(auto, out), inputs)

    def test_bert_learns_to_classify_and_loads_back(self):
        rows = [
            {"text": text, "label": topic}
            for topic in ["food", "perl", "startrek"]
            for text in fortunes(topic)
        ]
        random.Random(0).shuffle(rows)
        data, out = self.write_rows("topics.jsonl", rows), self.folder / "run"
        flags = [
            "--seq-len",
            48,
            "--batch-size",
            16,
            "--epochs",
            1,
            "--eval-split",
            0.2,
            "--precision",
            "bf16",
        ]
        summary = launch("train", "--model", BERTS[0], "--data", data, *flags, "--out", out)
        print(
            f"three topics: accuracy {summary['eval_accuracy']:.3f}, macro-F1 {summary['eval_macro_f1']:.3f}"
        )
        self.assertGreater(summary["eval_macro_f1"], 0.9)

        model = self.load_whole(transformers.AutoModelForSequenceClassification, out)
        self.check_logits(out, model, self.inputs_for(transformers.AutoTokenizer.from_pretrained(out)))
        texts = [row["text"] for row in rows[:12]]
        theirs = transformers.pipeline("text-classification", model=str(out))(
            texts, truncation=True, max_length=48
        )
        ours = launch(
            "predict", "--model", out, "--data", self.write_rows("new.jsonl", [{"text": t} for t in texts])
        )
        for expected, actual in zip(theirs, ours["predictions"], strict=True):
            self.assertEqual(actual["label"], expected["label"])
            self.assertAlmostEqual(actual["score"], expected["score"], places=4)
