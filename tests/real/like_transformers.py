"""How `launch`'s ids, logits and folders are compared with those of `transformers`."""

import torch
import transformers
from common import FolderTest, fortunes, launch
from safetensors.torch import load_file, save_file

AWKWARD = [
    "Crème brûlée, naïve Ångström; İstanbul ǅ ß ﬁn",
    "Ελληνικά ΟΔΟΣ, русский, עברית, العربية, हिन्दी, ไทย, 한국어, 日本語のテキスト",
    "emoji 👩‍👩‍👧 🇫🇷 and\u00a0odd\u2003spaces\u200b\u00ad  \t\n\n end",
    "it's THEY'LL we've 1,234.50 x86_64 <|endoftext|> [MASK] " + "a" * 120,
]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)


def varied_texts():
    return (
        AWKWARD
        + fortunes("computers", "literature", "ascii-art", "perl")
        + fortunes("chinese", "tang300")[::8]
    )


class LikeTransformers(FolderTest):
    def predict(self, model, inputs, *flags):
        save_file(dict(inputs), self.folder / "inputs.safetensors")
        output = self.folder / "logits.safetensors"
        launch(
            "predict",
            "--model",
            model,
            "--data",
            self.folder / "inputs.safetensors",
            "--output",
            output,
            *flags,
        )
        return load_file(output)["logits"]

    def check_logits(self, name, model, inputs):
        """Within 1e-3 in fp32, and within twice autocast's error in bf16."""
        exact = model(**inputs).logits
        real = inputs["attention_mask"] == 1 if exact.dim() == 3 else slice(None)
        with torch.autocast("cpu", torch.bfloat16):
            theirs = (model(**inputs).logits.float() - exact)[real].norm()
        worst = (self.predict(name, inputs) - exact)[real].abs().max()
        ratio = (self.predict(name, inputs, "--precision", "bf16") - exact)[real].norm() / theirs
        print(f"{name}: logits differ by at most {worst:.1e}; bf16 has {ratio:.2f} of autocast's error")
        self.assertLess(worst, 1e-3)
        self.assertLess(ratio, 2)

    def load_whole(self, auto_class, folder):
        model, report = auto_class.from_pretrained(folder, output_loading_info=True)
        self.assertFalse(any(report.values()), report)
        return model

    @staticmethod
    def inputs_for(tokenizer):
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        texts = fortunes("literature")[:6] + fortunes("chinese")[:1] + AWKWARD[:1]
        return tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt")

    def check_ids_of_text(self, name):
        text = "\n".join(varied_texts()).replace("\r", "")
        (self.folder / "text.txt").write_text(text, encoding="utf-8")
        report = launch("check-data", "--model", name, "--data", self.folder / "text.txt", "--show", 10**6)
        expected = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
        ids = [token for row in report["rows"] for token in row["input_ids"]]
        self.assertTrue(ids[: len(expected)] == expected, name)

    def check_greedy_text(self, name, model, prompt):
        inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=20, do_sample=False)
        ours = launch(
            "generate", "--model", name, "--prompt", prompt, "--temperature", 0, "--max-new-tokens", 20
        )
        # Only theirs includes a token that ends the text.
        ids = expected[0, inputs["input_ids"].shape[1] :].tolist()
        self.assertEqual(ours["ids"], [token for token in ids if token != model.config.eos_token_id])
        return ours["text"]
