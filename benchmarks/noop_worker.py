"""`rerankq serve` with a forward pass that takes no time, which leaves all that the host does for a GPU.

With --no-tokenizing, each text is tokenized only the first time that it is seen.
"""

import sys
from collections.abc import Sequence

from rerankq.cli.app import main
from rerankq.engines import registry
from rerankq.engines.batch import Layout
from rerankq.engines.plans import Shape
from rerankq.engines.unpadded import Output, UnpaddedEngine
from rerankq.models.local.devices import GPU_SWITCH_INTERVAL_S
from rerankq.models.local.text.plain_text import PlainText, Slot

FILL, TOKENS = PlainText.fill, {}


class NoOpEngine(UnpaddedEngine):
    def run_layout(self, layout: Layout, token_ids: list[int] | None) -> list[Output]:
        """Still builds the array that a GPU would be sent. The logits differ, so there is sorting to do."""
        Shape.of(layout).flatten(layout)
        return list(map(Output, (layout.segments[:, 1:2] % 17 - 8.0).tolist()))


def without_tokenizing(plain: PlainText, slot: Slot, texts: Sequence[str], max_tokens: int) -> list[bytes]:
    if new := [text for text in texts if text not in TOKENS]:
        TOKENS.update(zip(new, FILL(plain, slot, new, max_tokens), strict=True))
    return [TOKENS[text] for text in texts]


if __name__ == "__main__":
    registry.ENGINES = [registry.EngineFactory("no-op", lambda *_: True, lambda *_: NoOpEngine())]
    if "--no-tokenizing" in sys.argv:
        sys.argv.remove("--no-tokenizing")
        PlainText.fill = without_tokenizing
    sys.setswitchinterval(GPU_SWITCH_INTERVAL_S)
    main()
