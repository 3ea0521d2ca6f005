"""Profiles: what each family of models must be shown, and how its answer is read. Data only."""

from dataclasses import dataclass, field
from typing import Literal

from rerankq.errors import ModelError


@dataclass(frozen=True)
class Profile:
    kind: Literal["classifier", "causal"]
    parts: tuple[str, ...] = ()
    """The prompt, with {query}, {document} and {instruction}. Each part is tokenized apart."""
    in_chat_template: bool = False
    """Whether the one part is a user's turn in the checkpoint's own chat template."""
    default_instruction: str = ""
    delimiter: str | None = None
    """The name of the tag around the passage, which users' text must not be able to close."""
    answers: tuple[str, str] = ("Yes", "No")
    """The score is the first answer's logit minus the second's."""
    answer_ids: dict[str, int] = field(default_factory=dict)
    """The ids that the model was trained to give, checked at start-up."""


PROFILES = {
    "classifier": Profile("classifier"),
    "chat": Profile(
        "causal",
        parts=(
            "Query: {query}\n\n<passage>\n{document}\n</passage>\n{instruction}\n"
            "Does the passage answer the query? Answer Yes or No.",
        ),
        in_chat_template=True,
        delimiter="passage",
    ),
    "qwen3-reranker": Profile(
        "causal",
        parts=(
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
            'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
            "<|im_start|>user\n",
            "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}",
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        ),
        default_instruction="Given a web search query, retrieve relevant passages that answer the query",
        answers=("yes", "no"),
        answer_ids={"yes": 9693, "no": 2152},
    ),
}

# In lower case, since the hub ignores case.
KNOWN_CHECKPOINTS = {
    "qwen/qwen3-reranker-0.6b": "qwen3-reranker",
    "qwen/qwen3-reranker-4b": "qwen3-reranker",
    "qwen/qwen3-reranker-8b": "qwen3-reranker",
}

PROFILE_BY_HEAD = {"ForSequenceClassification": "classifier", "ForCausalLM": "chat", "LMHeadModel": "chat"}


def choose_profile(checkpoint: str, architecture: str, named: str | None) -> Profile:
    """The profile that the user named, else the checkpoint's own, else the one for its kind of head."""
    by_head = next((name for head, name in PROFILE_BY_HEAD.items() if architecture.endswith(head)), None)
    name = named or KNOWN_CHECKPOINTS.get(checkpoint.lower()) or by_head
    if name is None:
        raise ModelError(f"its architecture, {architecture}, is neither a classifier nor a causal model")
    if name not in PROFILES:
        raise ModelError(f"there is no profile {name!r}; the profiles are {list(PROFILES)}")
    return PROFILES[name]
