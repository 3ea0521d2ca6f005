"""Turns a chat template with query and document roles into a prompt with placeholders.

The template is rendered only at start-up, in transformers' sandbox, and never with users' text.
"""

import contextlib
import itertools
import re
from collections.abc import Mapping
from typing import Any

from rerankq.prompt_formats import PromptFormat
from rerankq.ranking.types import ModelError
from rerankq_client.errors import on_one_line

# Stands for a "{" that starts no placeholder. It is a noncharacter, so no prompt holds it otherwise.
LITERAL_BRACE = "\ufdd0"
# Unicode's noncharacters, which no template holds.
MARKS = {"instruction": "\ufdd1", "query": "\ufdd2", "document": "\ufdd3"}
# Shows a template that trims, cuts, escapes or recases what it is given.
PROBE = ' \nA "{b}" <c> &  é\n\n' * 2000
# Saved among the template's variables, but they are for tokenizing.
NOT_VARIABLES = {"padding", "truncation", "max_length", "return_tensors", "restore_suffix", "tokenize"}

_READS_PARTS = re.compile(r"""content\[0]|\.type|["']type["']|message\.content\[""")
_PLACEHOLDER_START = re.compile(r"\{(?=(?:query|document|instruction|passages|count)\})")


class DeclaredFormat(PromptFormat):
    """A pointwise prompt that a checkpoint declares. Its `answer_ids` are read, whatever they spell."""

    without_instruction: tuple[str, ...]
    """The prompt where there is no instruction."""
    trimmed: tuple[str, ...] = ()
    """The placeholders whose text loses the blanks around it."""

    @property
    def is_bare(self) -> bool:
        return False  # Even its blanks are what the model was trained on.

    def parts_for(self, count: int, *, with_instruction: bool) -> list[str]:
        return list(self.prompt if with_instruction else self.without_instruction)


def as_literal(text: str) -> str:
    """A checkpoint's own words, in which nothing is taken for a placeholder."""
    return _PLACEHOLDER_START.sub(LITERAL_BRACE, text)


class PairTemplate:
    """A tokenizer's chat template, as sentence-transformers calls it for a query and a document."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], message_format: str | None) -> None:
        self._tokenizer = tokenizer
        self._variables = {name: value for name, value in variables.items() if name not in NOT_VARIABLES}
        self._has_parts = message_format == "structured" or (
            message_format != "flat" and bool(_READS_PARTS.search(str(tokenizer.chat_template)))
        )

    def is_for_pairs(self) -> bool:
        """Whether it was written for pairs. Many chat templates print any role, these two included."""

        def shown(**contents: str) -> str:
            with contextlib.suppress(ModelError):
                text = self._render(contents)
                return text.lower().replace("other", "") if all(map(text.count, contents.values())) else ""
            return ""

        query, document = MARKS["query"], MARKS["document"]
        pair = shown(query=query, document=document)
        renamed = shown(otherquery=query, document=document), shown(query=query, otherdocument=document)
        return bool(pair) and (pair not in renamed or not shown(user=query))

    def wording(self, default_prompt: str) -> dict[str, Any]:
        """The fields of a `DeclaredFormat`. An instruction replaces the default prompt, as system message."""
        usual = self._render_pair(MARKS | {"instruction": default_prompt})
        if not _holds_pair(usual):
            raise ModelError("its chat template does not show a query and one document")
        instructed = ""
        with contextlib.suppress(ModelError):  # Some templates refuse a system message.
            instructed = self._render_pair(MARKS)
        if not (_holds_pair(instructed) and MARKS["instruction"] in instructed):
            instructed = ""

        probes = {name: PROBE + name + PROBE for name in MARKS}
        rendered = {usual: self._render_pair(probes | {"instruction": default_prompt})}
        if instructed:
            rendered[instructed] = self._render_pair(probes)
        for count in range(len(MARKS) + 1):
            for trimmed in itertools.combinations(MARKS, count):
                values = probes | {name: probes[name].strip() for name in trimmed}
                if all(_filled(marked, values) == text for marked, text in rendered.items()):
                    return {
                        "prompt": (_with_placeholders(instructed or usual),),
                        "without_instruction": (_with_placeholders(usual),),
                        "trimmed": trimmed,
                    }
        raise ModelError("its chat template alters the query or the document")

    def _render_pair(self, texts: Mapping[str, str]) -> str:
        system = {"system": texts["instruction"]} if texts["instruction"] else {}
        return self._render(system | {"query": texts["query"], "document": texts["document"]})

    def _render(self, contents: Mapping[str, str]) -> str:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._has_parts else text}
            for role, text in contents.items()
        ]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **self._variables))
        except Exception as error:  # A template can raise anything.
            raise ModelError(f"its chat template fails ({on_one_line(error)[:100]})") from error


def _holds_pair(marked: str) -> bool:
    return MARKS["query"] in marked and marked.count(MARKS["document"]) == 1


def _filled(marked: str, values: Mapping[str, str]) -> str:
    return marked.translate({ord(mark): values[name] for name, mark in MARKS.items()})


def _with_placeholders(marked: str) -> str:
    return _filled(as_literal(marked), {name: f"{{{name}}}" for name in MARKS})
