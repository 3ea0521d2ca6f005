"""Checkpoints of real shapes with random weights, and a language of their own, so nothing is downloaded."""

import random
from itertools import product
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from rerankq.backends.profiles import PROFILES

QWEN3_FORMAT = PROFILES["qwen3-reranker"].pointwise
QWEN3_PROMPT = "".join(QWEN3_FORMAT.prompt).replace("{instruction}", QWEN3_FORMAT.default_instruction)
WORDS = ["".join(parts) for parts in product("bdklmnprst", "aeiou", "bdklmnprst", "aeiou", ["", "n", "s"])]


def _shape(hidden: int, intermediate: int, layers: int, heads: int, vocabulary: int, **more: object) -> dict:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary}
    return {"num_hidden_layers": layers, "num_attention_heads": heads, **sizes, **more}


SHAPES = {
    "MiniLM-L6": ("BertForSequenceClassification", _shape(384, 1536, 6, 12, 30_522, num_labels=1)),
    "bge-reranker-v2-m3": (
        "XLMRobertaForSequenceClassification",
        _shape(1024, 4096, 24, 16, 250_002, num_labels=1, type_vocab_size=1, max_position_embeddings=8194),
    ),
    "Qwen3-0.6B": (
        "Qwen3ForCausalLM",
        _shape(1024, 3072, 28, 16, 151_669, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True),
    ),
}
TOY = _shape(32, 64, 2, 8, 16_000, initializer_range=0.1)


def text(chance: random.Random, words: int) -> str:
    """Each word is one token."""
    return " ".join(chance.choices(WORDS, k=words))


def save_checkpoint(name: str, folder: Path, *, toy: bool) -> str:
    class_name, shape = SHAPES[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = model_class(model_class.config_class(**shape | (TOY if toy else {})))
    model.bfloat16().save_pretrained(folder / name)
    _tokenizer(model.config).save_pretrained(folder / name)
    return str(folder / name)


def _tokenizer(config: transformers.PretrainedConfig) -> transformers.PreTrainedTokenizerFast:
    """Byte-level BPE, with a classifier's normalizing, so that it has a real tokenizer's work to do."""
    special = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=TOY["vocab_size"], special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([" " + " ".join(WORDS), QWEN3_PROMPT, *QWEN3_FORMAT.answers] * 3, trainer)
    inputs = ["input_ids", "attention_mask"]
    if config.model_type != "qwen3":
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
        )
        inputs += ["token_type_ids"] * (config.type_vocab_size > 1)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", model_max_length=512, model_input_names=inputs
    )
