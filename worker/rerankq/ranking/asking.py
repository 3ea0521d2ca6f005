"""How every method waits for a model, and the question with which each proves it at start-up."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from rerankq.errors import ModelError
from rerankq.logs import log, without_message
from rerankq.ranking.protocol import Passage, Question, Scoresheet, Urgency

PLAIN_QUESTION = Question("What is the capital of France?", "", 256, 512, 1)
RELEVANT = "Paris is the capital of France."
IRRELEVANT = "Knead the dough for ten minutes, then leave it to rise."


async def until_deadline(sheet: Scoresheet, ask: Callable[[], Awaitable[None]]) -> None:
    """The one timer. It never raises: what was not done shows on the sheet."""
    deadline = sheet.urgency.deadline
    seconds_left = None if deadline is None else deadline - time.monotonic()
    if seconds_left is None or seconds_left > 0:
        try:
            async with asyncio.timeout(seconds_left) as timer:
                await ask()
        except Exception as error:
            if not timer.expired():
                log.error("a stage failed", error=without_message(error))
                sheet.failure = "model_error"


def plain_sheet() -> Scoresheet:
    return Scoresheet(PLAIN_QUESTION, [Passage(RELEVANT), Passage(IRRELEVANT)], Urgency(time.monotonic()))


def senseless(finding: str) -> ModelError:
    return ModelError(
        f"{finding}: check its profile and precision, or set self_check = false for a test model"
    )
