"""The built-in profiles, and how one is chosen for a model and a stage."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files

from rerankq.config import BaseStageConfig
from rerankq.prompt_formats import Profile, PromptFormat, Readout
from rerankq.ranking.types import ModelError


def _built_in() -> dict[str, Profile]:
    table = tomllib.loads((files(__package__) / "profiles.toml").read_text(encoding="utf-8"))
    chat, flan = table["chat"], table["flan-t5"]
    # Picking the best of a few is the letter read-out's question with fewer passages.
    chat["pairwise"] = chat["setwise"] = chat["listwise_logits"]
    flan["setwise"] = flan["listwise_logits"]
    # T5's vocabulary has no "<", so its passages are delimited by quotes.
    flan["listwise"] = chat["listwise"] | {
        "chat": False,
        "passage": '[{label}] "{document}"',
        "delimiter": None,
    }
    table["first"]["listwise"] = table["first"]["listwise_logits"]
    table["mxbai-rerank-large-v2"] = {"pointwise": table["mxbai-rerank-base-v2"]["pointwise"] | {"offset": 6}}
    for name in ("rankzephyr", "first"):
        table[f"{name}-2025"] = {
            key: _as_reworded(value) if isinstance(value, dict) else value
            for key, value in table[name].items()
        }
    return {name: Profile.model_validate(profile) for name, profile in table.items()}


def _as_reworded(form: dict[str, str]) -> dict[str, str]:
    """A prompt as rank_llm has worded it since June 2025, after its models were trained."""
    prompt = form["prompt"].replace("\n\n", "\n").replace("a alphabetical", "an alphabetical")
    return form | {
        "system": form["system"].removesuffix("."),
        "prompt": prompt.replace("Only respond", "Answer concisely and directly and only respond"),
    }


PROFILES = _built_in()

_CHECKPOINTS = {
    "qwen3-reranker": [
        *(f"Qwen/Qwen3-Reranker-{size}" for size in ("0.6B", "4B", "8B")),
        *(f"tomaarsen/Qwen3-Reranker-{size}-seq-cls" for size in ("0.6B", "4B", "8B")),
        "vllm-project/Qwen3-Reranker-0.6B-seq-cls",
    ],
    "mxbai-rerank-base-v2": ["mixedbread-ai/mxbai-rerank-base-v2"],
    "mxbai-rerank-large-v2": ["mixedbread-ai/mxbai-rerank-large-v2"],
    "bge-reranker-v2-gemma": ["BAAI/bge-reranker-v2-gemma"],
    "monot5": [
        f"castorini/monot5-{size}-msmarco{steps}"
        for size in ("small", "base", "large", "3b")
        for steps in ("", "-10k")
    ],
    "duot5": [f"castorini/duot5-{size}-msmarco{steps}" for size in ("base", "3b") for steps in ("", "-10k")],
    "flan-t5": [f"google/flan-t5-{size}" for size in ("small", "base", "large", "xl", "xxl")],
    "rankzephyr": ["castorini/rank_zephyr_7b_v1_full"],
    "first": ["castorini/first_mistral", "rryisthebest/First_Model"],
}
# In lower case, since the hub ignores case.
KNOWN_CHECKPOINTS = {name.lower(): profile for profile, names in _CHECKPOINTS.items() for name in names}

PROFILE_BY_HEAD = {
    "ForSequenceClassification": "classifier",
    "ForCausalLM": "chat",
    "LMHeadModel": "chat",
    "T5ForConditionalGeneration": "flan-t5",
}


def choose_profile(
    checkpoint: str, architecture: str, named: str | None, own: Mapping[str, Profile] | None = None
) -> Profile:
    """The profile that the user named, else the checkpoint's own, else the one for its kind of head."""
    name = named or KNOWN_CHECKPOINTS.get(checkpoint.lower()) or profile_for_head(architecture)
    if name is None:
        raise ModelError(
            f"its architecture, {architecture}, is neither a classifier nor a language model;"
            " choose a reranker, or name its 'profile'"
        )
    return named_profile(name, own)


def profile_for_head(architecture: str) -> str | None:
    return next((name for head, name in PROFILE_BY_HEAD.items() if architecture.endswith(head)), None)


def named_profile(name: str, own: Mapping[str, Profile] | None) -> Profile:
    profiles = PROFILES | dict(own or {})
    if name not in profiles:
        raise ModelError(f"there is no profile {name!r}; the profiles are {list(profiles)}")
    return profiles[name]


def format_for_stage(profile: Profile, stage: BaseStageConfig, readout: Readout) -> PromptFormat:
    """Raises `ModelError` where the profile cannot serve the stage."""
    if (found := profile.format_for(stage.mode, readout)) is None:
        raise ModelError(f"its profile has no {stage.mode} prompt that is read from {readout}")
    if found.passage and len(found.answers or found.labels_for(stage.group_size)) < stage.group_size:
        raise ModelError(f"its profile has too few labels for {stage.group_size} passages at a time")
    return found
