"""A loaded model as its stages use it from the event loop: tokenizing threads, and a place in a scheduler."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rerankq.config import ModelConfig
from rerankq.models.fingerprints import fingerprint
from rerankq.models.local import checks
from rerankq.models.local.loading import LoadedModel
from rerankq.models.local.text.prompts import Prompter
from rerankq.prompt_formats import PromptFormat
from rerankq.ranking.protocol import Passage, Urgency
from rerankq.scheduling.engine import Prompt
from rerankq.scheduling.jobs import Job, Traffic
from rerankq.scheduling.scheduler import Scheduler
from rerankq.scheduling.slots import Slots

# A request with more prompts than this is huge: it goes in a slower lane, a slice at a time.
SLICE_PROMPTS = 256
CHARACTERS_PER_TOKEN = 4
TOKENIZING_THREADS = 4
# Looking up the words of this much text is quicker than handing it to a thread.
MAX_INLINE_CHARACTERS = 16_000

T = TypeVar("T")


def traffic_of(urgency: Urgency, *, is_huge: bool) -> Traffic:
    return Traffic.BULK if urgency.bulk else Traffic.HUGE if is_huge else Traffic.LIVE


class Host:
    def __init__(
        self, config: ModelConfig, model: LoadedModel, scheduler: Scheduler, *, share_pairs: bool
    ) -> None:
        self.config = config
        self.model = model
        self.scheduler = scheduler
        # Each reply being written holds its prompt's keys and values on the device.
        self.writing = {traffic: Slots(config.max_concurrency) for traffic in Traffic}
        self._share_pairs = share_pairs
        # Threads for each kind of traffic, so that live requests never queue behind a bulk job's text.
        # The tokenizer spreads one call over all cores. With several, it need not wait for Python.
        self._tokenizing = {
            traffic: ThreadPoolExecutor(TOKENIZING_THREADS, "tokenize") for traffic in Traffic
        }

    def close(self) -> None:
        for thread in self._tokenizing.values():
            thread.shutdown(wait=False)
        self.model.engine.close()

    def prompter(self, form: PromptFormat, count: int, *, keeps_room_for_reply: bool = False) -> Prompter:
        """Raises `ModelError` if the format cannot work for `count` passages."""
        prompter = Prompter(form, self.model.tokenizing, keeps_room_for_reply=keeps_room_for_reply)
        prompter.template(count, form.takes_instruction)
        if self.config.self_check:
            checks.check_tokens(prompter)
        return prompter

    def fingerprint(self, prompter: Prompter, count: int, identity: str) -> str:
        texts = prompter.template(count, prompter.form.takes_instruction).texts
        return fingerprint(prompter.form, identity, texts, self.model.tokenizing.context_tokens)

    def job(self, prompts: Sequence[Prompt], urgency: Urgency, traffic: Traffic) -> Job:
        return Job(self.model.runner, prompts, urgency, traffic, share=self._share_pairs)

    def tokenize(self, traffic: Traffic, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._tokenizing[traffic], work, *arguments)

    def is_quick_to_tokenize(self, characters: int) -> bool:
        return self.model.tokenizing.plain.remembers_words and characters <= MAX_INLINE_CHARACTERS

    def passage_tokens(self, passages: list[Passage], most: int) -> float:
        """An estimate, with no tokenizing."""
        return sum(min(len(passage.text) / CHARACTERS_PER_TOKEN, most) for passage in passages)
