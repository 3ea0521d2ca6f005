"""Puts a recorder in front of each model of a stage."""

from dataclasses import replace

from rerankq.config import Config, ModelConfig
from rerankq.offline.running.recording import Recorder
from rerankq.offline.running.store import Store, key_of
from rerankq.offline.running.tracing import TracedStage, traces
from rerankq.ranking.ordering import Ordering
from rerankq.ranking.pointwise import Pointwise
from rerankq.ranking.protocol import Comparison, Judge, Score, Scorer, Scoresheet
from rerankq.ranking.stage import Method, Stage

# What tells servers' models apart where they have no revision, and so no fingerprint.
SHAPES_ANSWERS = {"model", "base_url", "params", "profile", "tokenizer", "context_tokens"}


class _Recorded:
    def __init__(self, model: Scorer | Judge, recorder: Recorder) -> None:
        self.name = model.name
        self.fingerprint = model.fingerprint
        self.takes_instruction = model.takes_instruction
        self.can_read = model.can_read
        self.expected_seconds = model.expected_seconds
        self._recorder = recorder


class RecordedJudge(_Recorded):
    def __init__(self, judge: Judge, recorder: Recorder) -> None:
        super().__init__(judge, recorder)
        self._judge = judge

    async def compare(self, sheet: Scoresheet, comparisons: list[Comparison]) -> None:
        await self._recorder.fill(sheet, comparisons, self._judge.compare)


class RecordedScorer(_Recorded):
    def __init__(self, scorer: Scorer, recorder: Recorder) -> None:
        super().__init__(scorer, recorder)
        self.gives_probabilities = scorer.gives_probabilities
        self.calibration_fingerprints = scorer.calibration_fingerprints
        self._scorer = scorer

    async def score(self, sheet: Scoresheet) -> None:
        singles = [Comparison([position]) for position in sheet.unscored()]
        try:
            await self._recorder.fill(sheet, singles, self._ask)
        finally:
            for each in singles:
                if each.weights:
                    score = Score(each.weights[0], each.truncated[0], each.query_truncated)
                    sheet.scores[each.positions[0]] = score
            # These may yet get a fallback score.
            trace = traces.get()[-1]
            trace.doubtful.update(trace.order[position] for position in sheet.unusable)

    async def _ask(self, sheet: Scoresheet, singles: list[Comparison]) -> None:
        """Narrows the recorder's sheet to the singles for as long as the model has it."""
        pool = sheet.passages
        sheet.passages = [pool[each.positions[0]] for each in singles]
        try:
            await self._scorer.score(sheet)
        finally:
            sheet.passages = pool
            sheet.unusable = [singles[place].positions[0] for place in sheet.unusable]
            for place, score in sheet.scores.items():
                single = singles[place]
                single.weights, single.truncated = [score.value], [score.truncated]
                single.query_truncated = score.query_truncated


def recorded(stage: Stage, config: Config, store: Store, *, replays: bool) -> TracedStage:
    def wrap(method: Method, model: ModelConfig) -> Method:
        fingerprint = method.model.fingerprint
        identity = fingerprint or model.model_dump_json(include=SHAPES_ANSWERS) + repr(config.profiles)
        recorder = Recorder(
            store,
            identity=key_of(identity, stage.config.mode, stage.config.readout, stage.config.group_size).hex(),
            is_pinned=fingerprint is not None,
            server_slots=model.max_concurrency if model.base_url else None,
            replays=replays,
        )
        if isinstance(method, Pointwise):
            return replace(method, model=RecordedScorer(method.model, recorder))
        assert isinstance(method, Ordering)
        return replace(method, model=RecordedJudge(method.model, recorder))

    models = [config.models[name] for name in stage.config.models]
    return TracedStage(stage.config, list(map(wrap, stage.methods, models)), stage.calibration)
