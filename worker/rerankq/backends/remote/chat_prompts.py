"""Builds a chat server's prompts as text. The server tokenizes them, so control tokens are escaped here."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from tokenizers import Tokenizer

from rerankq.backends.model_files import find_tokenizer
from rerankq.backends.truncation import (
    PLACEHOLDER,
    Cut,
    PassageBudget,
    check_room,
    fit_query,
    shrink_to_fit,
    split_into_windows,
    unescaped_offsets,
)
from rerankq.backends.windows import LongDocument
from rerankq.prompt_formats import PromptFormat
from rerankq.ranking.types import Excerpt, ModelError, Passage, Query

# Room for the server's chat template.
CHAT_TEMPLATE_TOKENS = 64

# How control tokens begin in the common vocabularies: <|im_end|>, </s>, <start_of_turn>, [INST] and the like.
_CONTROL_START = re.compile(r"<(?=[|｜]|/?[\w:|]{1,40}>)|\[(?=/?[A-Za-z_]{0,20}[A-Z_]{3,20}\])")
# With no tokenizer: a few letters make a token, and so may any other character.
_ESTIMATED_TOKEN = re.compile(r"\s?[A-Za-z]{1,6}|\s?\S|\s{1,8}")


def most_tokens(prompt: str) -> int:
    """A generous bound on a prompt's tokens: twice the estimate, and more for text that is not ASCII."""
    estimate = sum(1 for _ in _ESTIMATED_TOKEN.finditer(prompt))
    return CHAT_TEMPLATE_TOKENS + 2 * estimate + len(prompt.encode()) - len(prompt)


class MeasuredText(NamedTuple):
    """A text, and where its tokens end. It is cut at those places, and never decoded from tokens."""

    text: str
    token_ends: list[int]
    unescaped: str

    @property
    def tokens(self) -> int:
        return len(self.token_ends)

    def window(self, start: int, size: int) -> str:
        first = self.token_ends[start - 1] if start else 0
        last = self.token_ends[start + size - 1] if start + size < self.tokens else None
        return self.text[first:last]

    def offsets(self, counts: Sequence[int]) -> list[int]:
        ends = [self.token_ends[count - 1] for count in counts]
        return unescaped_offsets(self.unescaped, _escape_control_tokens, ends)


def _escape_control_tokens(text: str) -> str:
    return _CONTROL_START.sub(r"\g<0> ", text)


class ChatFrame(NamedTuple):
    """A prompt with its query in place, but without its passages."""

    template: str
    query_parts: list[str]
    """The text for each {query} and {instruction}, in order."""
    budget: PassageBudget

    def filled(self, passages: list[str]) -> str:
        # In one pass, so that braces in users' text are never taken for placeholders.
        documents, query_parts = iter(passages), iter(self.query_parts)
        return PLACEHOLDER.sub(
            lambda match: next(documents if match[1] == "document" else query_parts), self.template
        )


def open_tokenizer(name: str) -> Tokenizer:
    """From a tokenizer.json, a folder with one, or the hub."""
    try:
        tokenizer = Tokenizer.from_file(str(find_tokenizer(name)))
    except Exception as error:  # The library raises nothing narrower.
        remedy = "" if isinstance(error, ModelError) else "; set 'tokenizer' to a whole tokenizer.json"
        raise ModelError(f"cannot read the tokenizer {name}: {error}{remedy}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class ChatPromptBuilder:
    """Builds the prompts of one format. With no tokenizer, tokens are estimated. Its methods block."""

    def __init__(
        self,
        form: PromptFormat,
        tokenizer: Tokenizer | None,
        context_tokens: int,
        reply_tokens: int,
        max_passages: int,
    ) -> None:
        self._form = form
        self._tokenizer = tokenizer
        own_text = (form.system or "") + form.parts_for(max_passages, with_instruction=True)[0]
        own_tokens = CHAT_TEMPLATE_TOKENS + len(self._token_ends(own_text, context_tokens))
        self._room = context_tokens - reply_tokens - own_tokens
        check_room(self._room, max_passages, context_tokens)

    def frame(self, query: Query, passage_count: int) -> ChatFrame:
        has_instruction = bool(query.instruction or self._form.default_instruction)
        template = self._form.parts_for(passage_count, with_instruction=has_instruction)[0]
        slots = [(name, self._tokenize) for name in PLACEHOLDER.findall(template) if name != "document"]
        return ChatFrame(template, *fit_query(self._form, query, slots, self._room))

    def prompts(self, frame: ChatFrame, passage: Passage, max_chunks: int) -> tuple[list[str], Cut | None]:
        """A prompt for each window of one passage, and how it was cut, if it was."""
        [(windows, cut)] = split_into_windows(self._form, self._tokenize, [passage], frame.budget, max_chunks)
        return [frame.filled([window]) for window in windows], cut

    def group_prompt(
        self, frame: ChatFrame, passages: Sequence[Passage], documents: dict[Passage, LongDocument]
    ) -> tuple[str, list[Excerpt | None]]:
        """One prompt that holds all the passages, and the excerpts of those that were cut."""
        slots = [self._tokenize] * len(passages)
        fitted, excerpts = shrink_to_fit(self._form, slots, passages, frame.budget, documents)
        return frame.filled(fitted), excerpts

    def _tokenize(self, texts: list[str], max_tokens: int) -> list[MeasuredText]:
        return [
            MeasuredText(escaped, self._token_ends(escaped, max_tokens), text)
            for text, escaped in zip(texts, map(_escape_control_tokens, texts), strict=True)
        ]

    def _token_ends(self, text: str, max_tokens: int) -> list[int]:
        """Where each token ends, for one more than `max_tokens` at most."""
        if self._tokenizer:
            # Most texts have enough tokens in a short stretch. `encode_batch` lets other threads run.
            for usable in (text[: 8 * (max_tokens + 16)], text):
                offsets = self._tokenizer.encode_batch([usable], add_special_tokens=False)[0].offsets
                if len(offsets) > max_tokens + 1 or usable == text:
                    break
            return [end for _, end in offsets[: max_tokens + 1]]
        return [match.end() for match in islice(_ESTIMATED_TOKEN.finditer(text), max_tokens + 1)]
