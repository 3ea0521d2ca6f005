"""Small random checkpoints of real architectures, and the stock way to score with them."""

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rerankq.backends.profiles import PROFILES
from rerankq.config import DEFAULT_MODEL

MINILM = DEFAULT_MODEL
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN_T5 = "google/flan-t5-small"
MULTILINGUAL = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"

# Weights this large make a wrong mask or position move a logit far past any tolerance.
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.25,
}
ENCODER = SHAPE | {"num_labels": 1, "max_position_embeddings": 512, "pad_token_id": 0}
DECODER = SHAPE | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 1024}
MODERNBERT = ENCODER | {
    "local_attention": 16,
    "global_attn_every_n_layers": 2,
    "initializer_cutoff_factor": 4.0,
}
MODERNBERT |= {"bos_token_id": 101, "eos_token_id": 102, "cls_token_id": 101, "sep_token_id": 102}
ROBERTA = ENCODER | {"max_position_embeddings": 514, "pad_token_id": 1, "type_vocab_size": 1}
SLIDING = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}

# name: (model class, the checkpoint whose tokenizer it borrows, its config)
PACKED = {
    "bert": ("BertForSequenceClassification", MINILM, ENCODER),
    "bert-two-labels": ("BertForSequenceClassification", MINILM, ENCODER | {"num_labels": 2}),
    "electra": ("ElectraForSequenceClassification", MINILM, ENCODER | {"embedding_size": 16}),
    "roberta": ("RobertaForSequenceClassification", MINILM, ROBERTA),
    "xlm-roberta": ("XLMRobertaForSequenceClassification", MULTILINGUAL, ROBERTA),
    "modernbert": ("ModernBertForSequenceClassification", MINILM, MODERNBERT | {"classifier_pooling": "cls"}),
    "modernbert-mean": (
        "ModernBertForSequenceClassification",
        MINILM,
        MODERNBERT | {"classifier_pooling": "mean"},
    ),
    "llama": ("LlamaForCausalLM", SMOLLM2, DECODER),
    "qwen2-sliding": ("Qwen2ForCausalLM", SMOLLM2, DECODER | SLIDING),
    "qwen3": ("Qwen3ForCausalLM", SMOLLM2, DECODER),
    "gemma": ("GemmaForCausalLM", SMOLLM2, DECODER),
    "mistral-sliding": ("MistralForCausalLM", SMOLLM2, DECODER | {"sliding_window": 24}),
}
PADDED = {
    "deberta": ("DebertaV2ForSequenceClassification", MINILM, ENCODER | {"relative_attention": True}),
    "gpt-neox": ("GPTNeoXForCausalLM", SMOLLM2, SHAPE | {"max_position_embeddings": 1024}),
}
UNUSABLE = {
    "headless": ("BertModel", MINILM, ENCODER),
    "three-labels": ("BertForSequenceClassification", MINILM, ENCODER | {"num_labels": 3}),
}
# Left as transformers initializes them.
STUDENTS = {"student": PACKED["bert"]}


class TinyModels:
    def __init__(self, folder):
        self._folder = folder

    def __getitem__(self, name):
        """The folder of the named checkpoint, built on first use."""
        folder = self._folder / name
        if not folder.exists():
            save_tiny_model(name, folder)
        return str(folder)

    def settings(self, name, **overrides):
        return {"model": self[name], "self_check": False, "device": "cpu", "precision": "fp32", **overrides}


def save_tiny_model(name, folder, seed=0):
    class_name, borrowed_from, shape = (PACKED | PADDED | UNUSABLE | STUDENTS)[name]
    tokenizer = AutoTokenizer.from_pretrained(borrowed_from)
    config = shape | {"vocab_size": len(tokenizer)}
    random_model(
        getattr(transformers, class_name), config, seed, varied=name not in STUDENTS
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def random_model(model_class, config, seed=0, *, varied=True):
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**config))
    # Biases start at 0 and norms at 1, which would hide an engine that forgot them.
    for parameter in model.parameters():
        if varied and parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def chat_prompt(tokenizer, query, passage, instruction=""):
    turn = PROFILES["chat"].pointwise.prompt[0].format(query=query, document=passage, instruction=instruction)
    messages = [{"role": "user", "content": turn}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@torch.inference_mode()
def stock_logits(checkpoint, pairs):
    """Each pair alone, in fp32 on the CPU, with transformers' own tokenizing and eager attention."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if tokenizer.chat_template:
        model = AutoModelForCausalLM.from_pretrained(checkpoint, **options)
        [yes], [no] = tokenizer(["Yes", "No"], add_special_tokens=False).input_ids
        prompts = [chat_prompt(tokenizer, *pair) for pair in pairs]
        inputs = [tokenizer(prompt, add_special_tokens=False, return_tensors="pt") for prompt in prompts]
        rows = [model(each.input_ids).logits[0, -1] for each in inputs]
        return [float(row[yes] - row[no]) for row in rows]
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint, **options)
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    options = {"truncation": "only_second", "max_length": 512, "return_token_type_ids": has_types}
    rows = [model(**tokenizer(*pair, return_tensors="pt", **options)).logits[0] for pair in pairs]
    return [float(row[0] if len(row) == 1 else row[1] - row[0]) for row in rows]
