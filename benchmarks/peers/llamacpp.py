"""llama.cpp's server, as a peer and for tests. `llama-server` must be on the PATH."""

import json
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import URLError
from urllib.request import Request, urlopen

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.tuning import Pairs

SLOTS, CONTEXT_TOKENS = 4, 1024
TYPES, TOKEN = gguf.GGMLQuantizationType, gguf.TokenType
WEIGHT_TYPES = {"bf16": TYPES.BF16, "fp16": TYPES.F16, "int8": TYPES.Q8_0}


class LlamaServer:
    """Sent tokens, with its prompt cache on. A setting is how many prompts it is given at once."""

    settings = (1, SLOTS)

    def __init__(self, model: str, folder: str, precision: str, prompt: str, answers: list[str]) -> None:
        self._tokenizer, self._prompt = AutoTokenizer.from_pretrained(model), prompt
        self._yes, self._no = self._tokenizer.convert_tokens_to_ids(answers)
        path = Path(folder) / f"{precision}.gguf"
        write_gguf(model, path, WEIGHT_TYPES[precision])
        # It ends with this process's group.
        _, self._url = start_server(path, SLOTS, CONTEXT_TOKENS, len(os.sched_getaffinity(0)))

    def logits(self, pairs: Pairs, at_once: int) -> list[float]:
        prompts = [self._prompt.format(query=query, document=document) for query, document in pairs]
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(self._logit, self._tokenizer(prompts, add_special_tokens=False).input_ids))

    def _logit(self, tokens: list[int]) -> float:
        body = {"prompt": tokens, "n_predict": 1, "n_probs": 100, "temperature": 0, "cache_prompt": True}
        with urlopen(Request(f"{self._url}/completion", json.dumps(body).encode())) as reply:
            [first] = json.load(reply)["completion_probabilities"]
        logprobs = {each["id"]: each["logprob"] for each in first["top_logprobs"]}
        return logprobs[self._yes] - logprobs[self._no]


def start_server(path: Path, slots: int, context_tokens: int, threads: int) -> tuple[subprocess.Popen, str]:
    """The process and its URL, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    options = {"model": path, "port": port, "threads": threads, "parallel": slots}
    options |= {"ctx-size": slots * context_tokens, "cache-ram": 0}
    server = subprocess.Popen(["llama-server", *(str(x) for k, v in options.items() for x in (f"--{k}", v))])
    while not _is_ready(url):
        if server.poll() is not None:
            raise RuntimeError("llama-server did not start")
        time.sleep(0.2)
    return server, url


def _is_ready(url: str) -> bool:
    try:
        urlopen(f"{url}/health").close()
    except (URLError, ConnectionError):
        return False
    return True


def write_gguf(model: str, path: Path, weight_type: gguf.GGMLQuantizationType) -> None:
    """For a model of the Llama architecture with a byte-level BPE tokenizer."""
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    config, writer = stock.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokenizer = AutoTokenizer.from_pretrained(model)
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens, special = sorted(bpe["vocab"], key=bpe["vocab"].get), tokenizer.get_added_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([TOKEN.CONTROL if token in special else TOKEN.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(merge) for merge in bpe["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in stock.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's RoPE turns adjacent features, and transformers' the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = weight_type if weight.dim() == 2 else TYPES.F32
        data = gguf.quantize(weight.numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
