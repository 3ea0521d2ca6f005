"""What the packed and the fused engines share: prompts become layouts, and final hidden states logits."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from rerankq.engines.base import LocalEngine
from rerankq.engines.batch import Layout, pack_continuations, pack_whole, pack_with_shared_prefixes
from rerankq.scheduling.engine import Prompt


class Output(NamedTuple):
    """What is read for one prompt."""

    logits: list[float]
    argmax_token: int | None = None
    """Only for a step of a reply."""


class UnpaddedEngine(LocalEngine):
    """An engine that runs a batch as one row of tokens."""

    @abstractmethod
    def run_layout(self, layout: Layout, token_ids: list[int] | None) -> list[Output]:
        """One forward pass, with an output for each of the layout's read rows."""

    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        if not self.shares_prefixes:
            return [output.logits for output in self.run_layout(pack_whole(prompts), None)]
        single = [prompt for prompt in prompts if prompt.kv_cache is None]
        steps = [prompt for prompt in prompts if prompt.kv_cache is not None]
        of_single = iter(self._answers(pack_with_shared_prefixes(single), single) if single else ())
        of_steps = iter(self._answers(pack_continuations(steps), steps) if steps else ())
        return [next(of_single if prompt.kv_cache is None else of_steps) for prompt in prompts]

    def _answers(self, layout: Layout, prompts: Sequence[Prompt]) -> list[list[float]]:
        wanted = sorted({id_ for prompt in prompts for id_ in prompt.reading.answer_ids})
        outputs = self.run_layout(layout, wanted)
        answers = []
        for prompt, (logits, argmax_token) in zip(prompts, outputs, strict=True):
            # Only now, so that a pass that fails can be run again.
            if prompt.kv_cache:
                prompt.kv_cache.advance(prompt, argmax_token)
            by_id = dict(zip(wanted, logits, strict=True))
            answers.append([by_id[id_] for id_ in prompt.reading.answer_ids])
        return answers
