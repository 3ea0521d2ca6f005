"""Builds a local model's prompts as token ids, from a template with slots for users' text.

Filling the slots gives the same ids as tokenizing the whole prompt. That holds because each slot extends
to a boundary that no token crosses: the end of a word, or the edge of a control token.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rerankq.backends.local.pair_template import LITERAL_BRACE, DeclaredFormat
from rerankq.backends.local.tokenizer import FilledSlot, ModelTokenizer, Slot
from rerankq.backends.truncation import (
    PLACEHOLDER,
    Cut,
    PassageBudget,
    Tokenize,
    check_room,
    fit_query,
    shrink_to_fit,
    split_into_windows,
)
from rerankq.backends.windows import LongDocument
from rerankq.prompt_formats import REPLY_TOKENS_PER_LABEL, PromptFormat
from rerankq.ranking.types import Excerpt, ModelError, Passage, Query
from rerankq.scheduler.types import TOKEN_BYTES, OutputSpec, Prompt, as_bytes

_WORD_END = re.compile(r"(?<=[^\W_])(?=[\W_])")

TemplatePiece = tuple[int, ...] | Slot

PassagePrompts = tuple[list[Prompt], Cut | None]
"""One passage's prompt, or one for each of its windows, and how it was cut, if it was."""


@dataclass(frozen=True)
class Template:
    """A prompt as fixed token ids and slots."""

    pieces: tuple[TemplatePiece, ...]
    texts: tuple[str, ...] = ()
    """The parts that the pieces were made from. A pair layout has none."""
    suffix_type: int = 0
    """The token type of the passage and what follows it."""

    @property
    def slots(self) -> list[Slot]:
        return [piece for piece in self.pieces if isinstance(piece, Slot)]

    @property
    def last_token(self) -> int | None:
        """None if the prompt ends in users' text."""
        last = next(piece for piece in reversed(self.pieces) if piece)
        ids = last.trail_ids if isinstance(last, Slot) else last
        return ids[-1] if ids else None

    @property
    def own_tokens(self) -> int:
        return sum(piece.own_tokens if isinstance(piece, Slot) else len(piece) for piece in self.pieces)


class PromptFrame(NamedTuple):
    """A prompt with its query in place, but without its passages."""

    around: list[bytes]
    """The tokens before, between and after the passages."""
    slots: list[Slot]
    budget: PassageBudget


class PromptBuilder:
    """Builds the prompts of one format. Its methods block, and may run in several threads."""

    def __init__(self, form: PromptFormat, tokenizer: ModelTokenizer, *, generates: bool = False) -> None:
        self.form = form
        self.tokenizer = tokenizer
        self.generates = generates
        """Whether the context must keep room for a generated ranking."""
        self.template = functools.cache(self._compile)

    def frame(self, query: Query, passage_count: int = 1) -> PromptFrame:
        """Tokenizes what all of a query's prompts with so many passages have in common."""
        template = self.template(passage_count, bool(query.instruction or self.form.default_instruction))
        slots = template.slots
        query_slots = [(slot.name, self._tokenize_in(slot)) for slot in slots if slot.name != "document"]
        filled, budget = fit_query(self.form, query, query_slots, self._room(template, passage_count))
        around = [b""]
        for piece in template.pieces:
            if not isinstance(piece, Slot):
                around[-1] += as_bytes(piece)
            elif piece.name == "document":
                around.append(b"")
            else:
                around[-1] += filled.pop(0)
        return PromptFrame(around, [slot for slot in slots if slot.name == "document"], budget)

    def prompts(
        self, frame: PromptFrame, passages: Sequence[Passage | str], output: OutputSpec, max_chunks: int = 1
    ) -> list[PassagePrompts]:
        """Prompts that each hold one passage, or one window of it."""
        [slot], (prefix, ending) = frame.slots, frame.around
        lead = as_bytes(slot.lead_ids)
        prefix_with_lead = prefix + lead

        def prompt(chunk: bytes) -> Prompt:
            if not ending and chunk in (b"", lead):
                # The score is read at the last token, which must not be in the shared prefix.
                whole = prefix + chunk
                return Prompt(whole[:-TOKEN_BYTES], whole[-TOKEN_BYTES:], output)
            # The slot's lead is shared too, unless the passage's first characters have merged with it.
            if lead and chunk.startswith(lead):
                return Prompt(prefix_with_lead, chunk[len(lead) :] + ending, output)
            return Prompt(prefix, chunk + ending, output)

        split = split_into_windows(self.form, self._tokenize_in(slot), passages, frame.budget, max_chunks)
        return [(list(map(prompt, windows)), cut) for windows, cut in split]

    def group_prompt(
        self,
        frame: PromptFrame,
        passages: Sequence[Passage | str],
        output: OutputSpec,
        documents: dict[Passage, LongDocument] | None = None,
    ) -> tuple[Prompt, list[Excerpt | None]]:
        """One prompt that holds all the passages, and the excerpts of those that were cut."""
        slots = list(map(self._tokenize_in, frame.slots))
        filled, excerpts = shrink_to_fit(
            self.form, slots, passages, frame.budget, {} if documents is None else documents
        )
        prefix, *after_each = frame.around
        suffix = b"".join(passage + after for passage, after in zip(filled, after_each, strict=True))
        return Prompt(prefix, suffix, output), excerpts

    def answer_tokens(self, answers: Sequence[str], *, check: bool = True) -> list[tuple[int, ...]]:
        """The tokens of each answer, as the model would generate them after the prompt."""
        if self.tokenizer.kind == "seq2seq":
            before = self.form.reply_start
        else:
            before = self.template(self.form.min_passages, False).texts[-1]
        before_ids = self.tokenizer.encode(before)
        ends_in_control = bool(before_ids) and before_ids[-1] in self.tokenizer.text.control_ids
        space = " " if (before[-1:].isalnum() or before.endswith(":")) and not ends_in_control else ""
        found = []
        for answer in answers:
            ids = self.tokenizer.encode(before + space + answer)
            if check and ids[: len(before_ids)] != before_ids:
                raise ModelError(f"the answer {answer!r} merges with the end of its prompt")
            found.append(tuple(ids[len(before_ids) :]))
        return found

    def output_spec(self, answers: Sequence[str], *, check: bool) -> OutputSpec:
        """Asks for the logit of one token for each answer."""
        if self.tokenizer.has_own_score:
            return OutputSpec(self.tokenizer.answer_ids)
        tokens = self.answer_tokens(answers, check=check) if answers else []
        for answer, ids in zip(answers, tokens, strict=True):
            if check and len(ids) != 1:
                raise ModelError(f"the answer {answer!r} is not exactly one token after its prompt")
            if check and ids[0] != (pinned := self.form.answer_ids.get(answer, ids[0])):
                raise ModelError(f"the answer {answer!r} is token {ids[0]}, but its profile expects {pinned}")
        reply_ids = self.tokenizer.encode(self.form.reply_start) if self.tokenizer.kind == "seq2seq" else []
        return OutputSpec(tuple(ids[-1] for ids in tokens), tuple(reply_ids))

    def _tokenize_in(self, slot: Slot) -> Tokenize[bytes]:
        def tokenize(texts: list[str], max_tokens: int) -> list[FilledSlot]:
            own_tokens, tokenizer = slot.own_tokens, self.tokenizer.text
            return [
                FilledSlot(slot, ids, len(ids) // TOKEN_BYTES - own_tokens, text, tokenizer)
                for text, ids in zip(texts, tokenizer.fill(slot, texts, max_tokens), strict=True)
            ]

        return tokenize

    def _compile(self, passage_count: int, with_instruction: bool) -> Template:
        query_side = self.form.query_side(with_instruction=with_instruction)
        if query_side and self.tokenizer.has_own_score:
            template = _pair_template(query_side, self.tokenizer)
        else:
            parts = self.form.parts_for(passage_count, with_instruction=with_instruction)
            template = _text_template(self.form, parts, self.tokenizer)
            if template.last_token is None and not self.tokenizer.has_own_score:
                raise ModelError("its prompt must end in words of its own, after which the answer is read")
        check_room(self._room(template, passage_count), passage_count, self.tokenizer.context_tokens)
        return template

    def _room(self, template: Template, passage_count: int) -> int:
        reply_tokens = passage_count * REPLY_TOKENS_PER_LABEL if self.generates else 0
        return self.tokenizer.context_tokens - template.own_tokens - reply_tokens


def _pair_template(query_side: str, tokenizer: ModelTokenizer) -> Template:
    """A classifier's layout of a text pair, such as [CLS] query [SEP] document [SEP]."""
    probe = tokenizer.stock.backend_tokenizer.encode("a", "b")
    query, document = ([i for i, owner in enumerate(probe.sequence_ids) if owner == side] for side in (0, 1))
    ids = tuple(probe.ids)
    before, between, after = ids[: query[0]], ids[query[-1] + 1 : document[0]], ids[document[-1] + 1 :]
    pieces = before, *_split(query_side, tokenizer), between, Slot("document"), after
    return Template(pieces, suffix_type=probe.type_ids[document[0]])


def _text_template(form: PromptFormat, parts: list[str], tokenizer: ModelTokenizer) -> Template:
    if form.chat:
        parts = [_in_chat(parts[0], form.system, tokenizer.stock)]
    if tokenizer.kind == "seq2seq":
        texts = (*parts, tokenizer.stock.eos_token)
    else:
        texts = (*parts[:-1], parts[-1] + form.reply_start)
    trimmed = form.trimmed if isinstance(form, DeclaredFormat) else ()
    return Template(tuple(piece for text in texts for piece in _split(text, tokenizer, trimmed)), texts)


def _in_chat(turn: str, system: str | None, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise ModelError("it has no chat template; use an instruction-tuned model, or set 'profile'")
    messages = [{"role": "system", "content": system}] if system else []
    text = tokenizer.apply_chat_template(
        [*messages, {"role": "user", "content": turn}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    if not isinstance(text, str) or text.count(turn) != 1:
        raise ModelError("its chat template drops or alters the user's message; set another 'profile'")
    if text.rfind("<think>") > text.rfind("</think>"):
        raise ModelError("its chat template opens a think block, so the next token is not the answer")
    return text


def _split(marked: str, tokenizer: ModelTokenizer, trimmed: Sequence[str] = ()) -> list[TemplatePiece]:
    text = marked.replace(LITERAL_BRACE, "{")
    encoding = tokenizer.stock.backend_tokenizer.encode(text, add_special_tokens=False)
    tokens = list(zip(encoding.ids, encoding.offsets, strict=True))
    boundaries = {0, len(text), *(match.start() for match in _WORD_END.finditer(text))}
    boundaries.update(edge for id_, span in tokens if id_ in tokenizer.text.control_ids for edge in span)

    def fixed(start: int, end: int) -> tuple[int, ...]:
        # By where a token ends, since some tokenizers trim leading spaces from its span.
        return tuple(id_ for id_, (_, token_end) in tokens if start < token_end <= end)

    pieces: list[TemplatePiece] = []
    done = 0
    for match in PLACEHOLDER.finditer(marked):
        start = max(boundary for boundary in boundaries if boundary <= match.start())
        end = min(boundary for boundary in boundaries if boundary >= match.end())
        # With no word between two placeholders, their slots share the characters between them.
        if (following := PLACEHOLDER.search(marked, match.end())) and end > following.start():
            end = match.end() + tokenizer.text.seam(text[match.end() : following.start()])
        start = max(start, done)
        lead, trail = text[start : match.start()], text[match.end() : end]
        pieces += [
            fixed(done, start),
            tokenizer.text.slot(
                match[1], lead, trail, anchored=bool(start and lead), trims=match[1] in trimmed
            ),
        ]
        done = end
    return [*pieces, fixed(done, len(text))]
