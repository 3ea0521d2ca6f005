"""Turns an ordering method's ranking into scores of 1 - rank / count."""

import math
from dataclasses import dataclass, field

from rerankq.config import StageConfig
from rerankq.logs import log
from rerankq.ranking.asking import plain_sheet, senseless
from rerankq.ranking.listwise import rank_listwise, window_starts
from rerankq.ranking.pairwise import preferences, rank_all_pairs, rank_pairwise_top
from rerankq.ranking.panel import Pace, Panel
from rerankq.ranking.protocol import Judge, Passage, Score, Scoresheet
from rerankq.ranking.setwise import rank_setwise


@dataclass(frozen=True)
class Ordering:
    model: Judge
    config: StageConfig
    pace: Pace = field(default_factory=Pace)

    def expected_seconds(self, passages: list[Passage]) -> float:
        return self._comparisons(len(passages)) * self.model.expected_seconds(
            passages[: self.config.group_size]
        )

    async def fill(self, sheet: Scoresheet) -> None:
        if len(sheet.passages) == 1:
            sheet.scores[0] = Score(1)
            return
        panel = Panel(self.model, sheet, self.pace)
        ranking = await self._rank(panel)
        truncated = {
            position
            for comparison in panel.answered
            for position, is_cut in zip(comparison.positions, comparison.truncated, strict=False)
            if is_cut
        }
        query_truncated = any(comparison.query_truncated for comparison in panel.answered)
        for rank, position in enumerate(ranking):
            sheet.scores[position] = Score(1 - rank / len(ranking), position in truncated, query_truncated)

    def relevance(self, value: float) -> float:
        return value

    async def check(self) -> None:
        [preference] = await preferences(Panel(self.model, plain_sheet(), Pace()), [(0, 1)])
        if preference is None:
            raise senseless("it gave no usable answer when asked to compare two passages")
        if preference < 0:
            raise senseless("it preferred a plainly irrelevant passage to a relevant one")
        if preference == 0:
            log.warning(
                "a model chose by position between a relevant and an irrelevant passage",
                model=self.model.name,
            )

    async def _rank(self, panel: Panel) -> list[int]:
        config = self.config
        if config.mode == "listwise":
            return await rank_listwise(panel, config.window_size, config.stride, config.sweeps)
        if config.mode == "setwise":
            return await rank_setwise(panel, config.set_size, config.top_k)
        return await (rank_all_pairs(panel) if config.all_pairs else rank_pairwise_top(panel, config.top_k))

    def _comparisons(self, count: int) -> float:
        config = self.config
        if config.mode == "listwise":
            return config.sweeps * len(window_starts(count, config.window_size, config.stride))
        if config.all_pairs:
            return count * (count - 1)
        games = count / (config.group_size - 1) + config.top_k * math.log(max(count, 1), config.group_size)
        return games * (2 if config.mode == "pairwise" else 1)
