"""Writes tests/data/tokenizers and formats/tokenizers/unicode_gaps.h, by asking Hugging Face's libraries.

Run it in a Python with transformers 5, naming any of the steps `gaps`, `vocabularies`, `folders` and `sweep`.
The gaps are measured from the oldest libraries that they allow for, so that step needs Python 3.12 (Unicode
15) and a grep with PCRE2 10.42 (Unicode 14). Training the tiny vocabularies may break ties differently each
time.
"""

# ruff: noqa: RUF001
import json
import shutil
import subprocess
import sys
import unicodedata
import zlib
from pathlib import Path

import regex
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_WORDS

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "tests/data/tokenizers"
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
# The other planes are unassigned or private, so they hold no gap.
ASSIGNED_PLANES = [c for c in CHARACTERS if ord(c) >> 16 in (0, 1, 2, 3, 14)]

LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

CORPUS = """\
The ferry leaves at seven, and the gulls leave with it. We've counted 1204 crossings; they'll count more.
She's sure that the harbour's lights don't flicker, but I'm not, and he'd rather we were all asleep.
THE HARBOUR MASTER'S LOG: wind north-west, 12 knots... visibility good!!! (Nothing else to report.)
Un café près du quai coûte 2,50 €. Die Fähre fährt über den Fluß. Паром уходит в семь часов.
渡船七点出发。海鸥跟着渡船飞。 フェリーは七時に出ます。 배는 일곱 시에 떠난다. Το πλοίο φεύγει νωρίς.
    for crossing in crossings:\n        total += crossing.minutes\n\n\n    return total   # aaaa aaaaaaa
"""

TEXTS = [
    "",
    " \n",
    "The ferry's lights don't flicker; WE'LL count 1204 gulls, they've said.",
    "  two  spaces,\ttab\r\nand a tail   ",
    "Café cafe\u0301 FÄHRE İstanbul ΠΛΟΊΟΣ Паром ǅ ß",
    "渡船ferry七点。배는 フェリー \U0002f800 \U0001f6a2\u200d\ufe0f",
    "no\u00a0break\u3000wide\u180ethin\u2028line\x85next\x00nul\x0bx\ufffdy\u200bz\ue000",
    "a" * 100 + " " + "a" * 101,
    "the<|endoftext|> ferry <|endoftext|><|endoftext|<pad>",
    "[CLS] the [MASK]leaves[SEP] [mask] [UNK] [PAD]",
    "Seagull seagulls SEAGULL the  <dock>  ferry<dock>side <tide> quai→ <s> <extra>",
    "At  1204120412 knots: ½ ٣٤٥٦ x12\r\n\n  (ferry)!!\n\n\t'S 'ſ dockside "
    "A\u030a\u0323 \u212b \u1112\u1161\u11ab \n ",
]
LONG, SHORT = "The ferry leaves at seven, and the gulls leave with it.", "the gulls"
INPUTS = [
    (SHORT, None, 64),
    (LONG, None, 8),
    (LONG, SHORT, 64),
    (LONG, SHORT, 14),
    (SHORT, LONG, 14),
    *[(a, b, n) for a, b in [(LONG, LONG), (LONG + SHORT, LONG), (LONG, LONG + SHORT)] for n in (10, 11)],
]


def bert_normalizer(**on):
    off = {"clean_text": False, "handle_chinese_chars": False, "strip_accents": False, "lowercase": False}
    return normalizers.BertNormalizer(**off | on).normalize_str


def ranges(wanted, forbidden):
    """The fewest ranges that hold all of `wanted` and none of `forbidden`."""
    found, is_open = [], False
    for c in ASSIGNED_PLANES:
        if c in wanted and is_open:
            found[-1][1] = ord(c)
        elif c in wanted:
            found.append([ord(c), ord(c)])
        is_open = c in wanted or (is_open and c not in forbidden)
    return found


def newest(pattern):
    """The characters that match in the newest Unicode, which later system libraries will follow."""
    return set(regex.findall(pattern, "".join(ASSIGNED_PLANES)))


def write_gaps():
    assert unicodedata.unidata_version == "15.0.0"
    everything = set(ASSIGNED_PLANES)
    gpt2_words = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    bert_words = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    strip, lower = bert_normalizer(clean_text=True, strip_accents=True), bert_normalizer(lowercase=True)
    nfd = normalizers.NFD().normalize_str

    def new_in_class(category, example):
        members = {c for c in newest(rf"\p{{{category}}}") if len(gpt2_words(example + c)) == 1}
        command = ["env", "LC_ALL=C.UTF-8", "grep", "-vP", rf"\p{{{category}}}"]
        new = subprocess.check_output(command, input="\n".join(members), encoding="utf-8").split()
        return ranges(set(new), everything - members)

    by_digits = pre_tokenizers.Digits().pre_tokenize_str
    newest_digits = {c for c in newest(r"\p{N}") if len(by_digits("1" + c)) < len(gpt2_words("1" + c))}
    categorized = newest(r"[\p{P}\p{Mn}\p{Cf}]")
    known = {c for c in categorized if not strip(c) or len(bert_words(f"a{c}a")) == 3}
    normalizing = newest(r"[\P{ccc=0}\p{dt=canonical}]")
    moved = {c for c in normalizing if nfd(f"\u0345{c}\u0334") != f"\u0345{c}\u0334"}
    capitals = []
    for c in sorted(c for c in newest(r"\p{Lu}") if lower(c) != c.lower()):
        code, lowered = ord(c), ord(lower(c))
        if capitals and capitals[-1][1] == code - 1 and capitals[-1][2] - capitals[-1][0] == lowered - code:
            capitals[-1][1] = code
        else:
            capitals.append([code, code, lowered])

    def table(comment, kind, name, rows):
        cells = ", ".join("{" + ", ".join(f"0x{code:X}" for code in row) + "}" for row in rows)
        return f"/// {comment}\ninline constexpr {kind} {name}[] = {{{cells}}};\n\n"

    path = ROOT / "formats/tokenizers/unicode_gaps.h"
    path.write_text(
        "#pragma once\n\n"
        "// Where Hugging Face's tokenizers, whose parts follow several versions of Unicode, differ from "
        "PCRE2 and utf8proc. Written by tests/reference/make_tokenizers.py. A range may span characters for "
        "which it makes no difference.\n"
        "namespace lockstep::detail::tokenize {\n\n"
        "struct CodeRange { char32_t first, last; };\n\n"
        "struct NewCapitals { char32_t first, last, first_lowered; };\n\n"
        + table("GPT-2's letters that Unicode 14 lacks.", "CodeRange", "kNewLetters", new_in_class("L", "a"))
        + table("Its numbers, likewise.", "CodeRange", "kNewNumbers", new_in_class("N", "1"))
        + table(
            "What only the splitting of digits takes for numbers.",
            "CodeRange",
            "kNewestNumbers",
            ranges(newest_digits, everything - newest_digits),
        )
        + table("BERT's capitals that Unicode 15 lacks.", "NewCapitals", "kNewCapitals", capitals)
        + table(
            "Punctuation, accents and format characters that are too new for BERT to treat as such.",
            "CodeRange",
            "kUncategorized",
            ranges(categorized - known, known),
        )
        + table(
            "Too new for BERT's NFD.",
            "CodeRange",
            "kNeverDecomposedOrReordered",
            ranges(normalizing - moved, moved),
        )
        + "}  // namespace lockstep::detail::tokenize\n"
    )
    subprocess.run(["clang-format", "-i", path], check=True)


def sweep():
    """CRC-32s of what each stage makes of every character, in the surroundings that show its class."""

    def checksum(pattern, stage):
        crc = 0
        for start in range(0, len(CHARACTERS), 1024):
            text = "".join(pattern.replace("@", c) for c in CHARACTERS[start : start + 1024])
            crc = zlib.crc32(stage(text).encode(), crc)
        return crc

    def words(splitter):
        return lambda text: "".join(text[a:b] + "|" for _, (a, b) in splitter.pre_tokenize_str(text))

    return {
        "cased": checksum("@", bert_normalizer(clean_text=True, handle_chinese_chars=True)),
        "lowered": checksum("@", bert_normalizer(lowercase=True)),
        "stripped": checksum("a\U0001d16d@\U0001d165", bert_normalizer(strip_accents=True)),
        "bert_words": checksum("a@", words(pre_tokenizers.BertPreTokenizer())),
        "gpt2_words": checksum("a@1@!@", words(pre_tokenizers.ByteLevel(add_prefix_space=False))),
        "llama3_words": checksum("a@1@!@'@a @\n", words(split_by(LLAMA3_WORDS))),
        "digits": checksum("a @@", words(digits_apart(True))),
        "composed": checksum("@a\u0301@\u0323 @\u0308\u1100@\u11a8", normalizers.NFC().normalize_str),
    }


def split_by(pattern):
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def digits_apart(one_by_one):
    return pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(one_by_one), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )


def train_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer


def train_wordpiece():
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=360, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([CORPUS, normalizers.BertNormalizer().normalize_str(CORPUS)], trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def write_vocabularies():
    OUT.mkdir(parents=True, exist_ok=True)
    bpe, wordpiece = train_bpe(), train_wordpiece()
    bpe.model.save(str(OUT))
    wordpiece.model.save(str(OUT))
    (OUT / "wordpiece.json").write_text(wordpiece.to_str())
    early = json.loads(bpe.to_str())  # as the first GPT-2 models have it
    del early["model"]["type"]
    early["model"]["merges"] = [" ".join(pair) for pair in early["model"]["merges"]]
    (OUT / "bpe.json").write_text(compact(early))
    bpe.add_tokens(["seagull", "seagulls", "quai→", AddedToken("<dock>", lstrip=True, rstrip=True)])
    bpe.add_special_tokens(["<s>"])
    bpe.post_processor = processors.TemplateProcessing(
        single="<s> $A <|endoftext|>",
        pair="<s> $A <|endoftext|> <s>:1 $B:1",
        special_tokens=[(token, bpe.token_to_id(token)) for token in ("<s>", "<|endoftext|>")],
    )
    (OUT / "bpe_with_additions.json").write_text(bpe.to_str())


def write_variants():
    """The same vocabulary as Llama 3, Qwen and SmolLM split for it, with words that no merge leads to."""
    document = json.loads(Tokenizer.from_file(str(OUT / "bpe.json")).to_str())
    model = document["model"]
    for left, right in [
        ("1", "2"),
        ("12", "0"),
        ("120", "4"),
        ("Ġ", "1"),
        ("Ġ", "Ġ"),
        ("!", "Ċ"),
        ("'", "S"),
    ]:
        if left + right not in model["vocab"]:
            model["vocab"][left + right] = len(model["vocab"])
            model["merges"].insert(0, [left, right])
    model["vocab"]["Ġdockside"] = len(model["vocab"])
    tokenizer = Tokenizer.from_str(json.dumps(document))
    tokenizer.pre_tokenizer = digits_apart(True)
    (OUT / "bpe_digits.json").write_text(tokenizer.to_str())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), split_by(QWEN2_WORDS)
    (OUT / "bpe_qwen2.json").write_text(tokenizer.to_str())
    tokenizer.normalizer, tokenizer.pre_tokenizer = None, split_by(LLAMA3_WORDS)
    tokenizer.model.ignore_merges = True
    tokenizer.add_special_tokens(["<s>"])
    template = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    (OUT / "bpe_llama3.json").write_text(tokenizer.to_str())


def folders():
    """Each folder's files: the name of a file of OUT, or a JSON document."""
    gpt2, bert = {"config.json": {"model_type": "gpt2"}}, {"config.json": {"model_type": "bert"}}
    gpt2_files = gpt2 | {"vocab.json": "vocab.json", "merges.txt": "merges.txt"}
    bert_files, bert_json = bert | {"vocab.txt": "vocab.txt"}, bert | {"tokenizer.json": "wordpiece.json"}
    additions = gpt2 | {"tokenizer.json": "bpe_with_additions.json"}
    generic = "PreTrainedTokenizerFast"

    def config(**options):
        return {"tokenizer_config.json": options}

    def model(model_type, tokenizer):
        return {"config.json": {"model_type": model_type}, "tokenizer.json": f"bpe_{tokenizer}.json"}

    decoder = {
        "4": {"content": "[MASK]", "lstrip": True, "special": True},
        "901": {"content": "<tide>", "special": True},
        "900": {"content": "SeaGull", "normalized": True},
    }
    return {
        "gpt2": gpt2 | {"tokenizer.json": "bpe.json"},
        "gpt2_files": gpt2_files,
        "gpt2_prefix_and_bos": gpt2_files
        | config(add_prefix_space=True, add_bos_token=True, pad_token="<pad>"),
        "gpt2_additions": additions | config(add_prefix_space=True, truncation_side="left"),
        "bpe_generic": additions | config(tokenizer_class=generic, eos_token="<|endoftext|>"),
        "llama3": model("llama", "llama3")
        | config(tokenizer_class=generic, bos_token="<s>", eos_token="<|endoftext|>"),
        "llama_digits": model("llama", "digits") | config(tokenizer_class=generic),
        "llama_as_gpt2": model("llama", "digits") | config(tokenizer_class="GPT2Tokenizer"),
        "qwen2": model("qwen2", "llama3") | config(tokenizer_class=generic),
        "qwen3": model("qwen3", "qwen2"),
        "qwen3_files": gpt2_files
        | {"config.json": {"model_type": "qwen3"}}
        | config(tokenizer_class="Qwen2Tokenizer"),
        "qwen3_generic": model("qwen3", "qwen2") | config(tokenizer_class=generic),
        "bert_uncased": bert_json | config(do_lower_case=True),
        "bert_cased": bert_json | config(do_lower_case=False),
        "bert_default_case": bert_json,
        "bert_files": bert_files,
        "bert_lower_with_accents": bert_files | config(strip_accents=False, tokenize_chinese_chars=False),
        "bert_cased_without_accents": bert_files | config(do_lower_case=False, strip_accents=True),
        "bert_decoder": bert_json
        | config(added_tokens_decoder=decoder, additional_special_tokens=["<extra>"]),
        "bert_legacy": bert_files
        | {
            "added_tokens.json": {"seagull": 360, "<tide>": 361},
            "special_tokens_map.json": {
                "pad_token": "<pad>",
                "mask_token": {"content": "<dock>", "rstrip": True},
            },
        },
        "wordpiece_generic": bert_json | config(tokenizer_class=generic, pad_token="[PAD]"),
    }


def expectations(files):
    folder = OUT / "scratch"
    folder.mkdir()
    for name, source in files.items():
        (folder / name).write_text((OUT / source).read_text() if isinstance(source, str) else compact(source))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    shutil.rmtree(folder)
    ids = tokenizer(TEXTS, add_special_tokens=False)["input_ids"]
    inputs = [
        tokenizer(text, pair, truncation=True, max_length=length, return_token_type_ids=True)
        for text, pair, length in INPUTS
    ]
    return {
        "files": files,
        "ids": ids,
        "decoded": tokenizer.backend_tokenizer.decode(ids[2], skip_special_tokens=False),
        "inputs": [[each["input_ids"], each["token_type_ids"].count(0)] for each in inputs],
        "size": max(tokenizer.get_vocab().values()) + 1,
        "pad": tokenizer.pad_token_id,
        "mask": tokenizer.mask_token_id,
        "end_of_text": tokenizer.eos_token_id,
        "special": sorted(id for id, token in tokenizer.added_tokens_decoder.items() if token.special),
    }


def write_test_data():
    write_variants()
    cases = ",\n".join(f'"{name}":{compact(expectations(files))}' for name, files in folders().items())
    (OUT / "expected.json").write_text(
        f'{{"texts":{json.dumps(TEXTS)},\n"inputs":{compact(INPUTS)},\n"folders":{{\n{cases}}}}}\n'
    )


def write_sweep():
    (OUT / "sweep.json").write_text(compact(sweep()) + "\n")


if __name__ == "__main__":
    steps = {
        "gaps": write_gaps,
        "vocabularies": write_vocabularies,
        "folders": write_test_data,
        "sweep": write_sweep,
    }
    for step in sys.argv[1:] or steps:
        steps[step]()
