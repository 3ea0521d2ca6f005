"""Finds the tokens of a prompt's possible answers, as the model would write them after it."""

from collections.abc import Sequence

from rerankq.errors import ModelError
from rerankq.models.local.text.prompts import Prompter
from rerankq.scheduling.engine import Reading


def spellings(prompter: Prompter, answers: Sequence[str], *, check: bool = True) -> list[tuple[int, ...]]:
    """The tokens that each answer adds to the start of the reply."""
    before = _text_before_answer(prompter)
    before_ids = _encode(prompter, before)
    ends_in_control = bool(before_ids) and before_ids[-1] in prompter.tokenizing.plain.control_ids
    space = " " if (before[-1:].isalnum() or before.endswith(":")) and not ends_in_control else ""
    found = []
    for answer in answers:
        ids = _encode(prompter, before + space + answer)
        if check and ids[: len(before_ids)] != before_ids:
            raise ModelError(f"the answer {answer!r} merges with the end of its prompt")
        found.append(tuple(ids[len(before_ids) :]))
    return found


def reading_of(prompter: Prompter, answers: Sequence[str], *, check: bool) -> Reading:
    """Reads one token for each answer."""
    spelt = spellings(prompter, answers, check=check) if answers else []
    for answer, ids in zip(answers, spelt, strict=True):
        if check and len(ids) != 1:
            raise ModelError(f"the answer {answer!r} is not exactly one token after its prompt")
        if check and ids[0] != (pinned := prompter.form.answer_ids.get(answer, ids[0])):
            raise ModelError(f"the answer {answer!r} is token {ids[0]}, but its profile expects {pinned}")
    is_seq2seq = prompter.tokenizing.kind == "seq2seq"
    reply_ids = tuple(_encode(prompter, prompter.form.reply_start)) if is_seq2seq else ()
    return Reading(tuple(ids[-1] for ids in spelt), reply_ids)


def _text_before_answer(prompter: Prompter) -> str:
    if prompter.tokenizing.kind == "seq2seq":
        return prompter.form.reply_start
    return prompter.template(2 if prompter.form.passage else 1, False).texts[-1]


def _encode(prompter: Prompter, text: str) -> list[int]:
    return list(prompter.tokenizing.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)
