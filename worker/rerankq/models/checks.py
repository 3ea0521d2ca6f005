"""Start-up checks. Each catches a way in which a reranker goes wrong without any error."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer

from rerankq.errors import ModelError
from rerankq.models.plain_text import control_tokens
from rerankq.models.profiles import Profile
from rerankq.models.prompts import Prompter, token_ids
from rerankq.models.templates import PLACEHOLDER, Template
from rerankq.ranking.protocol import Question
from rerankq.scheduling.jobs import Prompt

QUESTION = Question("What is the capital of France?", "", 256, 512, 1)
RELEVANT = "Paris is the capital of France."
IRRELEVANT = "Knead the dough for ten minutes, then leave it to rise."
LONG = " ".join(
    f"On day {day} the barge carried {day * 7} sacks of grain down the river." for day in range(60)
)

# (absolute, relative). Half precision rounds differently in kernels that add in another order.
TOLERANCE = {torch.float32: (1e-3, 0), torch.float16: (0.1, 0.02), torch.bfloat16: (0.4, 0.05)}


def probes(prompter: Prompter) -> list[Prompt]:
    """Prompts for the relevant, the irrelevant and the long passage."""
    built = prompter.prompts(prompter.frame(QUESTION), [RELEVANT, IRRELEVANT, LONG])
    return [prompts.chunks[0] for prompts in built]


def answer_ids(profile: Profile, template: Template, tokenizer: Tokenizer, *, check: bool) -> list[int]:
    """The ids of no and of yes, as they are tokenized after the prompt."""
    ending = template.texts[-1]
    ending_ids = tokenizer.encode(ending, add_special_tokens=False).ids
    space = "" if ending[-1].isspace() or ending_ids[-1] in control_tokens(tokenizer) else " "
    found = []
    for answer in reversed(profile.answers):
        ids = tokenizer.encode(ending + space + answer, add_special_tokens=False).ids
        if check and ids[:-1] != ending_ids:
            raise ModelError(f"the answer {answer!r} is not exactly one token after its prompt")
        if check and ids[-1] != profile.answer_ids.get(answer, ids[-1]):
            pinned = profile.answer_ids[answer]
            raise ModelError(f"the answer {answer!r} is token {ids[-1]}, but its profile expects {pinned}")
        found.append(ids[-1])
    return found


def check_tokens(prompter: Prompter, tokenizer: Tokenizer) -> None:
    """Filling the template's slots must give the ids that the stock tokenizer gives."""
    frame = prompter.frame(QUESTION)
    if frame.query_truncated:
        return
    if texts := prompter.template.texts:
        values = {
            "query": QUESTION.query,
            "document": RELEVANT,
            "instruction": prompter.profile.default_instruction,
        }
        filled = [PLACEHOLDER.sub(lambda match: values[match[1]], text) for text in texts]
        expected = [id_ for text in filled for id_ in tokenizer.encode(text, add_special_tokens=False).ids]
    else:
        expected = tokenizer.encode(QUESTION.query, RELEVANT).ids
    if token_ids(prompter.prompts(frame, [RELEVANT])[0].chunks[0]) != expected:
        raise ModelError("its prompt is tokenized differently in pieces than as a whole")


def check_sense(relevant: float, irrelevant: float) -> None:
    if not relevant > irrelevant:
        raise ModelError(
            f"it scored a plainly relevant passage {relevant:.3g} and an irrelevant one {irrelevant:.3g}: "
            "check its profile and precision, or set self_check = false for a test model"
        )


def agree(fast: Sequence[float], stock: Sequence[float], dtype: torch.dtype) -> bool:
    absolute, relative = TOLERANCE[dtype]
    return all(abs(a - b) <= absolute + relative * abs(b) for a, b in zip(fast, stock, strict=True))
