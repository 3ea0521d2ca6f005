"""Chooses a checkpoint's profile, from the prompt that it declares if no setting or table gives one.

The files are those that sentence-transformers saves, and they mean what they mean to its `CrossEncoder`.
"""

import re
from collections.abc import Mapping
from typing import Any

from rerankq.backends.local.checkpoint import Checkpoint, module_kind
from rerankq.backends.local.diagnosis import diagnosing
from rerankq.backends.local.pair_template import DeclaredFormat, PairTemplate, as_literal
from rerankq.backends.model_files import PROVENANCE_KEY
from rerankq.backends.profiles import KNOWN_CHECKPOINTS, choose_profile, profile_for_head
from rerankq.prompt_formats import Profile
from rerankq.ranking.types import ModelError

# On a model card, as its pipeline, its library or a tag.
RERANKER_TAGS = {"text-ranking", "reranker", "rerank", "reranking", "cross-encoder", "sentence-transformers"}


def profile_of(
    checkpoint: Checkpoint, name: str, named: str | None, own: Mapping[str, Profile] | None
) -> Profile:
    """The user's profile, else a known checkpoint's, else the one that it declares, else its head's."""
    if not named and name.lower() not in KNOWN_CHECKPOINTS:
        with diagnosing(checkpoint.files, "declared prompt"):
            if declared := _declared_profile(checkpoint):
                return declared
    profile = choose_profile(name, checkpoint.architecture, named, own)
    if profile.kind == "causal" and checkpoint.is_causal_classifier:
        if not profile.pointwise:
            raise ModelError("it is a classifier; set 'profile' to one with a pointwise prompt")
        # Its head stands for the answers' logits, so it needs the same prompt.
        return Profile(kind="classifier", context_tokens=profile.context_tokens, pointwise=profile.pointwise)
    return profile


def _declared_profile(checkpoint: Checkpoint) -> Profile | None:
    """None where the usual profile for its head is right. Raises where its prompt cannot be known."""
    head = profile_for_head(checkpoint.architecture)
    if head is None:
        return None
    settings = checkpoint.read_json("config_sentence_transformers.json")
    is_saved = bool(checkpoint.modules) and settings.get("model_type") == "CrossEncoder"
    transformer = checkpoint.read_json("sentence_bert_config.json") if is_saved else {}
    default_prompt = _default_prompt(checkpoint, settings) if is_saved else ""
    is_student = hasattr(checkpoint.config, PROVENANCE_KEY)

    processing = transformer.get("processing_kwargs") or {}
    message = transformer.get("modality_config", {}).get("message")
    template = PairTemplate(
        checkpoint.tokenizer, processing.get("chat_template", {}), (message or {}).get("format")
    )
    if is_saved:
        has_template = message is not None
    else:
        has_template = bool(checkpoint.tokenizer.chat_template) and (is_student or template.is_for_pairs())

    if has_template:
        try:
            wording = template.wording(default_prompt)
        except ModelError as error:
            raise _unknown_prompt(checkpoint, str(error)) from error
    elif default_prompt:
        wording = _prefixed_pair(default_prompt)
    else:
        if not is_student and (reason := _why_it_needs_a_prompt(checkpoint, head)):
            raise _unknown_prompt(checkpoint, f"{reason}, and it declares no prompt")
        return None

    answer_ids = _answer_ids(checkpoint, head, "".join(wording["prompt"]), is_saved=is_saved)
    limits = [processing.get(key, {}).get("max_length") for key in ("chat_template", "text", "common")]
    return Profile(
        kind="causal" if answer_ids else "classifier",
        context_tokens=next(filter(None, [*limits, transformer.get("max_seq_length")]), None),
        pointwise=DeclaredFormat(**wording, answers=tuple(answer_ids), answer_ids=answer_ids),
    )


def _default_prompt(checkpoint: Checkpoint, settings: dict[str, Any]) -> str:
    name, prompts = settings.get("default_prompt_name"), settings.get("prompts") or {}
    if name is not None and name not in prompts:
        raise _unknown_prompt(checkpoint, f"its default prompt, {name!r}, is not among its prompts")
    return prompts.get(name) or ""


def _prefixed_pair(default_prompt: str) -> dict[str, Any]:
    """The tokenizer's pair layout, with the default prompt or an instruction before the query."""
    # An instruction arrives stripped, and would otherwise run into the query's first word.
    gap = default_prompt.removeprefix(default_prompt.rstrip()) or " "
    return {
        "prompt": ("{instruction}" + gap + "{query}", "{document}"),
        "without_instruction": (as_literal(default_prompt) + "{query}", "{document}"),
    }


def _answer_ids(checkpoint: Checkpoint, head: str, prompt: str, *, is_saved: bool) -> dict[str, int]:
    """The tokens of yes and optionally no, with their ids. A classifier has none."""
    kinds = list(map(module_kind, checkpoint.modules[1:])) if is_saved else []
    vocabulary = checkpoint.tokenizer.backend_tokenizer
    if head == "classifier" and (not kinds or checkpoint.has_modular_head):
        return {}
    if head == "chat" and kinds == ["LogitScore"]:
        score = checkpoint.read_json(f"{checkpoint.modules[1]['path']}/config.json")
        ids = [score.get("true_token_id"), *({score.get("false_token_id")} - {None})]
    elif head == "chat" and not checkpoint.modules and {"yes", "no"} <= set(re.findall(r"\w+", prompt)):
        ids = [vocabulary.token_to_id(word) for word in ("yes", "no")]
    else:
        raise _unknown_prompt(checkpoint, "it does not declare its score as a head or as answer tokens")
    tokens = {vocabulary.id_to_token(id_): id_ for id_ in ids if isinstance(id_, int) and id_ >= 0}
    if None in tokens or len(tokens) < len(ids):
        raise _unknown_prompt(checkpoint, f"its answer tokens, {ids}, are not in its vocabulary")
    return tokens


def _why_it_needs_a_prompt(checkpoint: Checkpoint, head: str) -> str | None:
    if head == "classifier":
        return "it is a language model with a classifier's head" if checkpoint.is_causal_classifier else None
    tags = {
        tag.lower() for key in ("pipeline_tag", "library_name", "tags") for tag in checkpoint.on_card(key)
    }
    if checkpoint.modules:
        return "it has sentence-transformers modules"
    if _origin(checkpoint):
        return "it was made from a reranker"
    if tags & RERANKER_TAGS or checkpoint.on_card("pipeline_tag") == ["text-classification"]:
        return "its model card says that it was trained to score"
    # monoT5 and duoT5 have the first T5's feed-forward layers, and flan-t5 has gated ones.
    if head == "flan-t5" and not getattr(checkpoint.config, "is_gated_act", True):
        return "it is a T5, as monoT5 and duoT5 are, but not a flan-t5"
    return None


def _origin(checkpoint: Checkpoint) -> str | None:
    """The profile of the known reranker that its card or its config says it was made from."""
    names = [*checkpoint.on_card("base_model"), str(checkpoint.read_json("config.json").get("_name_or_path"))]
    profiles = (KNOWN_CHECKPOINTS.get(name.lower()) for name in names)
    return next((profile for profile in profiles if profile not in (None, "flan-t5")), None)


def _unknown_prompt(checkpoint: Checkpoint, cause: str) -> ModelError:
    hint = f", which is {origin!r} for its base model" if (origin := _origin(checkpoint)) else ""
    return ModelError(f"{cause}; set 'profile' to the prompt that it was trained with{hint}")
