"""`rerankq serve` with a forward pass that takes no time, which leaves all that the host does for a GPU.

With --no-tokenizing, each text is tokenized only the first time that it is seen.
"""

import sys
from collections.abc import Sequence

from rerankq import Config
from rerankq.backends.local.loading import GPU_SWITCH_INTERVAL_S
from rerankq.backends.local.tokenizer import Slot, TextTokenizer
from rerankq.cli.process import run_service
from rerankq.engines.attention import BatchShape
from rerankq.engines.batch import Layout, PromptOutput, UnpaddedEngine
from rerankq.engines.registry import EngineFactory
from rerankq.server.app import WorkerService

FILL, TOKENS = TextTokenizer.fill, {}


class NoOpEngine(UnpaddedEngine):
    def run_layout(self, layout: Layout, token_ids: list[int] | None) -> list[PromptOutput]:
        """Still builds the array that a GPU would be sent. The logits differ, so there is sorting to do."""
        BatchShape.of(layout).flatten(layout)
        return list(map(PromptOutput, (layout.segments[:, 1:2] % 17 - 8.0).tolist()))


def without_tokenizing(
    tokenizer: TextTokenizer, slot: Slot, texts: Sequence[str], max_tokens: int
) -> list[bytes]:
    if new := [text for text in texts if text not in TOKENS]:
        TOKENS.update(zip(new, FILL(tokenizer, slot, new, max_tokens), strict=True))
    return [TOKENS[text] for text in texts]


if __name__ == "__main__":
    engines = [EngineFactory("no-op", lambda *_: True, lambda *_: NoOpEngine())]
    if "--no-tokenizing" in sys.argv:
        TextTokenizer.fill = without_tokenizing
    sys.setswitchinterval(GPU_SWITCH_INTERVAL_S)
    run_service(WorkerService(Config(), engines).run)
