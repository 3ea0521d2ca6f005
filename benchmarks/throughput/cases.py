"""What is compared: the models, the contenders and the inputs."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from transformers import AutoTokenizer

from benchmarks import harness
from benchmarks.harness import Dataset
from rerankq import Request
from rerankq.backends.profiles import PROFILES
from rerankq.config import DEFAULT_MODEL
from rerankq_client.messages import document_text

ENCODERS = {"minilm": DEFAULT_MODEL, "mminilm": "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"}
LLMS = {f"smollm2-{size}m": f"HuggingFaceTB/SmolLM2-{size}M-Instruct" for size in (135, 360)}
MODELS = ENCODERS | LLMS
# The LLM peers do not truncate, so their passages are cut to where rerankq does not either.
LLM_PASSAGE_CHARACTERS = 1500


class Entry(NamedTuple):
    """A contender."""

    kind: str
    """`kafka` or `in process` for rerankq, or else a class in `benchmarks.peers`."""
    precision: str
    is_default: bool = False
    """Whether this is the precision that a user gets without asking."""

    @property
    def is_ours(self) -> bool:
        return self.kind in ("kafka", "in process")

    @property
    def is_reference(self) -> bool:
        """Whether errors can be measured against it."""
        return self.precision == "fp32" and not self.is_ours


OURS = {
    "rerankq": Entry("kafka", "auto", is_default=True),
    "rerankq, in process": Entry("in process", "auto", is_default=True),
    "rerankq fp32": Entry("kafka", "fp32"),
}
# The first peer is the reference for errors.
ENCODER_ENTRIES = OURS | {
    "rerankq int8": Entry("kafka", "int8"),
    "sentence-transformers": Entry("loops.SentenceTransformers", "fp32", is_default=True),
    "sentence-transformers, tuned": Entry("loops.TunedSentenceTransformers", "fp32", is_default=True),
    "sentence-transformers bf16": Entry("loops.TunedSentenceTransformers", "bf16"),
    "ONNX Runtime": Entry("runtimes.OnnxRuntime", "fp32", is_default=True),
    "ONNX Runtime int8": Entry("runtimes.OnnxRuntime", "int8"),
    "OpenVINO": Entry("runtimes.OpenVino", "auto", is_default=True),
    "OpenVINO fp32": Entry("runtimes.OpenVino", "fp32"),
    "OpenVINO int8": Entry("runtimes.OpenVino", "int8"),
}
LLM_ENTRIES = OURS | {
    "transformers": Entry("loops.TunedLoop", "fp32"),
    "transformers bf16": Entry("loops.TunedLoop", "bf16", is_default=True),
    "OpenVINO": Entry("runtimes.OpenVinoLlm", "auto", is_default=True),
    "OpenVINO fp32": Entry("runtimes.OpenVinoLlm", "fp32"),
    "llama.cpp fp16": Entry("llamacpp.LlamaServer", "fp16", is_default=True),
    "llama.cpp bf16": Entry("llamacpp.LlamaServer", "bf16"),
    "llama.cpp Q8_0": Entry("llamacpp.LlamaServer", "int8"),
}
# With a larger model, all the contenders together would need over 24 GB.
LARGER_MODELS = ("mminilm", "smollm2-360m")
NOT_FOR_LARGER_MODELS = {
    "rerankq, in process",
    "sentence-transformers",
    "sentence-transformers bf16",
    "transformers bf16",
    "llama.cpp fp16",
    "llama.cpp Q8_0",
}


class Case(NamedTuple):
    model: str
    passages: str
    documents: int
    in_flight: int
    requests: int
    """In each round."""

    @classmethod
    def parse(cls, text: str) -> "Case":
        model, passages, *numbers = text.split(",")
        return cls(model, passages, *map(int, numbers))

    def __str__(self) -> str:
        return (
            f"{self.model}, {self.passages}: {self.requests} x {self.documents}, {self.in_flight} in flight"
        )

    @property
    def tuning_pairs(self) -> int:
        """How many a peer tries its settings on."""
        most = (40 if self.passages == "short" else 12) // (3 if self.model in LLMS else 1)
        return min(min(self.in_flight, self.requests) * self.documents, most)


CASES = [
    Case("minilm", "short", 100, 1, 1),
    Case("minilm", "short", 30, 1, 4),
    Case("minilm", "short", 5, 1, 12),
    Case("minilm", "short", 5, 32, 32),
    Case("minilm", "long", 100, 1, 1),
    Case("minilm", "long", 30, 1, 1),
    Case("minilm", "long", 5, 1, 4),
    Case("mminilm", "short", 30, 1, 2),
    Case("mminilm", "long", 30, 1, 1),
    Case("smollm2-135m", "short", 30, 1, 1),
    Case("smollm2-135m", "short", 5, 1, 2),
    Case("smollm2-135m", "long", 30, 1, 1),
    Case("smollm2-360m", "short", 30, 1, 1),
]


class Supply:
    """Requests whose pairs have not been sent before, so that rerankq's caches can stay on."""

    def __init__(self, collection: Dataset, max_characters: int | None = None) -> None:
        self._left = [
            (request, [document_text(document)[:max_characters] for document in request.documents])
            for request in collection.requests
        ]
        self._turns: Iterator[int] = count()

    def take(self, requests: int, documents: int) -> list[Request]:
        return [self._next(documents) for _ in range(requests)]

    def _next(self, documents: int) -> Request:
        """The next query's next passages. Past its last come those of the queries after it."""
        turn = next(self._turns) % len(self._left)
        taken = []
        for _, left in self._left[turn:] + self._left[:turn]:
            while left and len(taken) < documents:
                taken.append(left.pop(0))
        if len(taken) < documents:
            raise SystemExit("the collection has too few passages for so many rounds")
        return harness.changed(self._left[turn][0], documents=taken)


def chat_prompt(folder: str) -> str:
    turn = PROFILES["chat"].pointwise.prompt[0].replace("{instruction}", "")
    messages = [{"role": "user", "content": turn}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
