"""Reads a chat completion, whole or streamed, from its JSON. Any of its fields may be null or missing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# An answer that is far less likely than the token that the model chose, as in a refusal, is not its answer.
MIN_ANSWER_ODDS = 0.05
TEXT_PARTS = ("text", "output_text")


@dataclass(slots=True)
class ChatReply:
    """The parts of a chat completion that are read. A refused or filtered one has no text or logprobs."""

    text: str = ""
    logprobs: list[tuple[str, float]] = field(default_factory=list)
    """The likeliest first tokens."""
    is_cut_off: bool = False
    is_refused: bool = False
    prompt_tokens: int = 0
    """As the server counted them. 0 if it did not say."""
    _has_reasoning_field: bool = False

    @property
    def has_reasoning(self) -> bool:
        thinking, end, _ = self.text.partition("</think>")
        return self._has_reasoning_field or (
            bool(thinking.replace("<think>", "").strip()) if end else "<think>" in thinking
        )

    def add(self, completion: dict[str, Any]) -> str:
        """Takes in a whole completion, or the next chunk of a stream. Returns the text that it adds."""
        usage, choice = completion.get("usage") or {}, (completion.get("choices") or [None])[0] or {}
        message = choice.get("delta") or choice.get("message") or {}
        content = message.get("content") or ""
        pieces = content if isinstance(content, list) else [content]
        parts = [part if isinstance(part, dict) else {"text": str(part)} for part in pieces if part]
        kinds = {part.get("type") for part in parts}

        self.prompt_tokens = int(usage.get("prompt_tokens") or self.prompt_tokens)
        self.is_cut_off |= choice.get("finish_reason") == "length"
        self.is_refused |= bool(
            message.get("refusal") or "refusal" in kinds or choice.get("finish_reason") == "content_filter"
        )
        self._has_reasoning_field |= bool(
            message.get("reasoning")
            or message.get("reasoning_content")
            or kinds & {"thinking", "reasoning"}
            or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        )
        if self.is_refused:
            self.text, self.logprobs = "", []
            return ""
        if not self.logprobs and (tokens := (choice.get("logprobs") or {}).get("content")):
            likeliest = tokens[0].get("top_logprobs") or ()
            # JSON has no minus infinity, so a server may write null.
            self.logprobs = [
                (top["token"], float(top["logprob"])) for top in likeliest if top["logprob"] is not None
            ]
        added = "".join(part.get("text") or "" for part in parts if part.get("type", "text") in TEXT_PARTS)
        self.text += added
        return added


def answer_logprobs(top_tokens: list[tuple[str, float]], answers: Sequence[str]) -> list[float] | None:
    """Each answer's log-probability, summed over its spellings, or None if the model gave no answer."""
    listed = [(token.strip(), logprob) for token, logprob in top_tokens if math.isfinite(logprob)]
    by_answer = [[logprob for token, logprob in listed if _spells(token, answer)] for answer in answers]
    if not any(by_answer):
        return None
    # An answer that is not listed is less likely than any that is.
    unlisted = min(logprob for _, logprob in listed) - math.log(len(answers) + 1)
    found = [float(np.logaddexp.reduce(logprobs)) if logprobs else unlisted for logprobs in by_answer]
    least = max(logprob for _, logprob in listed) + math.log(MIN_ANSWER_ODDS)
    return found if max(found) >= least else None


def _spells(token: str, answer: str) -> bool:
    # A single letter keeps its case, since "a" is a word.
    return token == answer if len(answer) == 1 else token.lower() == answer.lower()
