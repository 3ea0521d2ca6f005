"""What is compared: the models, the peers and the inputs."""

import statistics
from itertools import islice
from typing import NamedTuple

from transformers import AutoTokenizer

from benchmarks import harness
from benchmarks.harness import Collection
from benchmarks.measures import flops_per_token, pairs_of
from rerankq import Request
from rerankq.config.models import DEFAULT_MODEL
from rerankq.models.profiles import PROFILES

MODELS = {"minilm": DEFAULT_MODEL, "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PEERS = {
    "minilm": {
        "sentence-transformers": "loops.SentenceTransformers",
        "sentence-transformers, tuned": "loops.TunedSentenceTransformers",
        "ONNX Runtime": "runtimes.OnnxRuntime",
        "OpenVINO": "runtimes.OpenVino",
        "infinity-emb": "runtimes.Infinity",
        "ONNX Runtime int8": "runtimes.OnnxRuntime",
    },
    "smollm2": {"textbook loop": "loops.TextbookLoop", "tuned loop": "loops.TunedLoop"},
}
OURS = {"minilm": {"rerankq": "fp32", "rerankq int8": "int8"}, "smollm2": {"rerankq": "fp32"}}
TUNING_PAIRS = {
    ("minilm", "short"): 40,
    ("minilm", "long"): 10,
    ("smollm2", "short"): 10,
    ("smollm2", "long"): 4,
}


class Case(NamedTuple):
    model: str
    passages: str
    documents: int
    in_flight: int
    requests: int

    @classmethod
    def parse(cls, text: str) -> "Case":
        model, passages, *numbers = text.split(",")
        return cls(model, passages, *map(int, numbers))

    def __str__(self) -> str:
        return (
            f"{self.model}, {self.passages}: {self.requests} x {self.documents}, {self.in_flight} in flight"
        )


CASES = [
    Case("minilm", "short", 100, 1, 3),
    Case("minilm", "short", 30, 1, 4),
    Case("minilm", "short", 5, 1, 20),
    Case("minilm", "short", 5, 64, 64),
    Case("minilm", "long", 30, 1, 2),
    Case("minilm", "long", 5, 1, 6),
    Case("smollm2", "short", 30, 1, 2),
]


def requests_for(case: Case, collection: Collection) -> list[Request]:
    """Past a collection's last query come its next passages, and past its last passage other queries'."""
    count = len(collection.requests)

    def request(number: int) -> Request:
        pool = (
            each for step in range(count) for each in collection.requests[(number + step) % count].documents
        )
        skipped = number // count * case.documents
        documents = list(islice(pool, skipped, skipped + case.documents))
        return harness.changed(collection.requests[number % count], documents=documents)

    return list(map(request, range(case.requests)))


def chat_prompt(folder: str) -> str:
    turn = PROFILES["chat"].pointwise.prompt[0].replace("{instruction}", "")
    messages = [{"role": "user", "content": turn}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


def flops_per_pair(case: Case, collection: Collection) -> float:
    """The stock model's linear layers, on each prompt whole and unpadded."""
    name, pairs = MODELS[case.model], pairs_of(requests_for(case, collection))
    tokenizer = AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template:
        prompt = chat_prompt(name)
        ids = tokenizer(
            [prompt.format(query=query, document=document) for query, document in pairs]
        ).input_ids
    else:
        ids = tokenizer(pairs, truncation="only_second", max_length=512).input_ids
    return flops_per_token(name) * statistics.mean(map(len, ids))
