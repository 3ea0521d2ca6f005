"""The prompts that a model is checked with at start-up, and the check of its tokens."""

from rerankq.errors import ModelError
from rerankq.models.local.text.answers import reading_of
from rerankq.models.local.text.prompts import Prompter
from rerankq.models.user_text import PLACEHOLDER
from rerankq.ranking.asking import IRRELEVANT, PLAIN_QUESTION, RELEVANT
from rerankq.ranking.protocol import Question
from rerankq.scheduling.engine import Prompt, Reading

LONG = " ".join(
    f"On day {day} the barge carried {day * 7} sacks of grain down the river." for day in range(60)
)

# For each query: its answer, and a passage on its topic that does not answer it.
VARIED = {
    "how do vaccines train the immune system": [
        "A vaccine shows the body a harmless piece of a virus, so that B cells make antibodies against it.",
        "The clinic gives flu vaccines on Mondays from 9:30 a.m. No appointment is needed.",
    ],
    "define amortization": [
        "Amortization is the gradual repayment of a loan by regular payments of interest and principal.",
        "Mortgage rates rose to 6.8% in March, and lenders reported 12% fewer applications.",
    ],
    "Warm water slows the growth of cold-water corals.": [
        "In 42 colonies kept at 8, 10 and 12 °C, calcification fell by 31% in the warmest tanks (p < 0.01).",
        "Coral reefs shelter a quarter of all marine species, and draw millions of divers a year.",
    ],
    "python read a file line by line": [
        "Open it in a with statement and loop over it: for line in file: print(line).",
        "The reticulated python is the world's longest snake, and can grow to more than six metres.",
    ],
}


def probes(prompter: Prompter) -> list[Prompt]:
    """Two short prompts and a long one."""
    return _prompts(prompter, PLAIN_QUESTION, [RELEVANT, IRRELEVANT, LONG])


def varied_probes(prompter: Prompter) -> list[Prompt]:
    """Enough prompts of differing relevance to measure the error of 8 bits."""
    return [
        prompt
        for query, passages in VARIED.items()
        for prompt in _prompts(prompter, PLAIN_QUESTION._replace(query=query), passages)
    ]


def _prompts(prompter: Prompter, question: Question, passages: list[str]) -> list[Prompt]:
    form = prompter.form
    others = [IRRELEVANT] if form.passage else []
    reading = reading_of(prompter, form.answers or (form.labels_for(2) if others else ()), check=False)
    frame = prompter.frame(question, 1 + len(others))
    return [prompter.group_prompt(frame, [text, *others], reading)[0] for text in passages]


def check_tokens(prompter: Prompter) -> None:
    """Filling the template's slots must give the ids that the stock tokenizer gives."""
    count, instruction = 2 if prompter.form.passage else 1, prompter.form.default_instruction
    frame = prompter.frame(PLAIN_QUESTION, count)
    prompt, truncated = prompter.group_prompt(frame, [RELEVANT] * count, Reading())
    if frame.query_truncated or any(truncated):
        return
    tokenizer = prompter.tokenizing.tokenizer.backend_tokenizer
    if texts := prompter.template(count, bool(instruction)).texts:
        values = {"query": PLAIN_QUESTION.query, "document": RELEVANT, "instruction": instruction}
        filled = [PLACEHOLDER.sub(lambda match: values[match[1]], text) for text in texts]
        expected = [id_ for text in filled for id_ in tokenizer.encode(text, add_special_tokens=False).ids]
    else:
        expected = tokenizer.encode(PLAIN_QUESTION.query, RELEVANT).ids
    if prompt.token_ids != expected:
        raise ModelError("its prompt is tokenized differently in pieces than as a whole")
