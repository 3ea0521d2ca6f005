"""The schema of a profile: a model family's prompts, and how its answers are read."""

import re
import string
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

# Generous: a token for each character of "[100] > ".
REPLY_TOKENS_PER_LABEL = 8

Mode = Literal["pointwise", "listwise", "pairwise", "setwise"]
Readout = Literal["logits", "text"]

Parts = Annotated[tuple[str, ...], BeforeValidator(lambda sent: [sent] if isinstance(sent, str) else sent)]


class PromptFormat(BaseModel):
    """One prompt of a profile, for one mode."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    prompt: Parts = Field(min_length=1)
    """With {query}, {instruction}, and {document} or {passages} and {count}. Parts are tokenized apart."""
    chat: bool = False
    """Whether the prompt is a user's turn in the model's own chat template."""
    system: str | None = None
    passage: str = ""
    """How each of the {passages} is written, with {label} and {document}."""
    separator: str = "\n"
    labels: Literal["letters", "numbers", "from_zero"] = "letters"
    instruction: str = "{instruction}"
    """What stands for {instruction} where there is one."""
    default_instruction: str = ""
    delimiter: str | None = None
    """The name of the tag around a passage, which users' text must not be able to close."""
    reply_start: str = ""
    """Written for the model, so that its next token is the answer."""
    answers: tuple[str, ...] = ()
    """Pointwise: yes, and optionally no. Otherwise one for each passage, if not its label."""
    answer_ids: dict[str, int] = {}
    """The ids that the model was trained to give, checked at start-up."""
    offset: float = 0
    """Subtracted from a pointwise logit."""

    @model_validator(mode="after")
    def _check_placeholders(self) -> Self:
        whole = "".join(self.prompt)
        required = {"{document}": whole}
        if self.passage:
            required = {"{passages}": whole, "{label}": self.passage, "{document}": self.passage}
        for placeholder, text in required.items():
            if text.count(placeholder) != 1:
                raise ValueError(f"{placeholder} must appear exactly once")
        if "{query}" not in whole:
            raise ValueError("the prompt has no {query}")
        if self.chat and len(self.prompt) > 1:
            raise ValueError("a chat prompt is one string")
        return self

    @property
    def takes_instruction(self) -> bool:
        return any("{instruction}" in part for part in self.prompt)

    @property
    def is_bare(self) -> bool:
        """Whether it has nothing but placeholders and blanks."""
        return not self.chat and not re.sub(r"\{\w+\}", "", "".join(self.prompt)).strip()

    @property
    def min_passages(self) -> int:
        return 2 if self.passage else 1

    def labels_for(self, count: int) -> list[str]:
        if self.labels == "letters":
            return list(string.ascii_uppercase[:count])
        first = 1 if self.labels == "numbers" else 0
        return [str(first + number) for number in range(count)]

    def parts_for(self, count: int, *, with_instruction: bool) -> list[str]:
        """The prompt for `count` passages, in which only users' text remains to be filled in."""
        passages = [self.passage.replace("{label}", label) for label in self.labels_for(count)]
        values = {
            "{passages}": self.separator.join(passages),
            "{count}": str(count),
            "{instruction}": self.instruction if with_instruction else "",
        }
        return [
            re.sub(r"\{\w+\}", lambda match: values.get(match[0], match[0]), part) for part in self.prompt
        ]

    def query_side(self, *, with_instruction: bool) -> str | None:
        """For a classifier: the first side of the tokenizer's pair layout, if the prompt is such a pair."""
        first, *rest = self.parts_for(1, with_instruction=with_instruction)
        if rest == ["{document}"]:
            return first
        return "{query}" if self.is_bare else None


class Profile(BaseModel):
    """A model family's prompts."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["classifier", "causal", "seq2seq"] = "causal"
    context_tokens: PositiveInt | None = None
    listwise_readout: Readout = "text"
    """The default for a listwise stage."""
    pointwise: PromptFormat | None = None
    pointwise_text: PromptFormat | None = None
    """Asks for a decimal, from a server that gives no log-probabilities."""
    listwise: PromptFormat | None = None
    listwise_logits: PromptFormat | None = None
    pairwise: PromptFormat | None = None
    setwise: PromptFormat | None = None

    @model_validator(mode="after")
    def _check_modes(self) -> Self:
        if not self.formats:
            raise ValueError("a profile needs a prompt for at least one mode")
        for single in filter(None, (self.pointwise, self.pointwise_text)):
            if single.passage:
                raise ValueError("a pointwise prompt takes one {document}, and no 'passage'")
        if self.pointwise and self.kind != "classifier" and len(self.pointwise.answers) not in (1, 2):
            raise ValueError("a pointwise prompt needs 'answers': yes, and optionally no")
        for several in filter(None, (self.listwise, self.listwise_logits, self.pairwise, self.setwise)):
            if not several.passage or self.kind == "classifier":
                raise ValueError("comparing passages needs a language model, {passages} and 'passage'")
        return self

    @property
    def formats(self) -> list[PromptFormat]:
        return [value for _name, value in self if isinstance(value, PromptFormat)]

    def format_for(self, mode: Mode, readout: Readout) -> PromptFormat | None:
        match mode:
            case "pointwise":
                return self.pointwise if readout == "logits" else self.pointwise_text
            case "listwise":
                return self.listwise_logits if readout == "logits" else self.listwise
            case "pairwise":
                return self.pairwise
            case "setwise":
                return self.setwise
