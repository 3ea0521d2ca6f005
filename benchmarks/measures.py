"""What the CPU and the GPU comparisons share: pairs in, logits out, and the device's ceiling."""

import math
import time
from collections.abc import Sequence

import torch
from transformers import AutoConfig, AutoModel

from rerankq import Request, Result
from rerankq.backends.local.loading import choose_precisions
from rerankq_client.messages import document_text


def pairs_of(requests: Sequence[Request]) -> list[tuple[str, str]]:
    return [(request.query, document_text(each)) for request in requests for each in request.documents]


def logits_of(result: Result) -> list[float]:
    scores = [ranked.relevance_score for ranked in sorted(result.results, key=lambda ranked: ranked.index)]
    return [math.log(score / (1 - score)) for score in scores]


def cpu_precision(setting: str) -> str:
    """The precision that rerankq tries first on this CPU."""
    return choose_precisions(setting, torch.device("cpu"))[0]


def peak_flops(device: str, dtype: torch.dtype) -> float:
    size = 1536 if device == "cpu" else 12_288
    matrix, best = torch.randn(size, size, device=device, dtype=dtype), math.inf
    for _ in range(30):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def flops_per_token(checkpoint: str) -> int:
    """In the stock model's linear layers."""
    with torch.device("meta"):
        modules = AutoModel.from_config(AutoConfig.from_pretrained(checkpoint)).named_modules()
    return 2 * sum(
        each.weight.numel() for path, each in modules if "layer" in path and isinstance(each, torch.nn.Linear)
    )
