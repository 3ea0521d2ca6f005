"""A local model as stages use it: text is tokenized, queued as a job, and read back as scores."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Self, TypeVar

from rerankq.backends.base import model_fingerprint
from rerankq.backends.local.generation import ConstrainedDecoder, generate_ranking, label_tokens
from rerankq.backends.local.loading import LoadedModel, choose_device, load_model
from rerankq.backends.local.prompts import PassagePrompts, PromptBuilder, PromptFrame
from rerankq.backends.local.warmup import check_tokenization
from rerankq.backends.model_files import find_checkpoint, without_waiting_at_exit
from rerankq.backends.profiles import format_for_stage
from rerankq.backends.windows import max_windows
from rerankq.concurrency import PrioritySemaphore
from rerankq.config import BaseStageConfig, Config, LocalModelConfig, PointwiseConfig
from rerankq.engines.registry import EngineFactory
from rerankq.prompt_formats import Readout
from rerankq.ranking.parsing import Permutation
from rerankq.ranking.types import (
    Comparison,
    ModelError,
    ModelInfo,
    Passage,
    Priority,
    Score,
    ScoreRequest,
    ScoreSink,
    yes_logit,
)
from rerankq.scheduler.scheduler import Scheduler, SchedulerPool
from rerankq.scheduler.types import Job, PriorityClass, Prompt, WorkItem

# A request with more prompts than this is huge: it goes in a slower queue, a slice at a time.
SLICE_PROMPTS = 256
CHARACTERS_PER_TOKEN = 4
TOKENIZING_THREADS = 4
# Looking up the words of this much text in the token cache is quicker than handing it to a thread.
MAX_INLINE_CHARACTERS = 16_000
GENERATION_STEPS_PER_LABEL, TOKENS_PER_STEP = 1.3, 4

T = TypeVar("T")


async def open_local_model(
    model: LocalModelConfig,
    config: Config,
    schedulers: SchedulerPool,
    resources: AsyncExitStack,
    *,
    engines: Sequence[EngineFactory] | None,
    tune_process: bool,
) -> "LocalModel":
    device = choose_device(model.device)
    scheduler = schedulers.for_device(str(device), queue_depth=2 if device.type == "cuda" else 1)
    files = await without_waiting_at_exit(find_checkpoint, model.model, model.revision)
    load = functools.partial(
        load_model, model, config.profiles, files=files, engines=engines, tune_process=tune_process
    )
    loaded = await asyncio.get_running_loop().run_in_executor(scheduler.device.threads, load)
    backend = LocalModel(model, loaded, scheduler, deduplicate=config.cache.enabled)
    resources.callback(backend.close)
    # This runs first, so that no batch is sent to a closed engine.
    resources.push_async_callback(scheduler.device.close)
    return backend


class LocalModel:
    """The back end of a model in this process, with its tokenizing threads and its device's scheduler."""

    def __init__(
        self, config: LocalModelConfig, loaded: LoadedModel, scheduler: Scheduler, *, deduplicate: bool
    ) -> None:
        self.config = config
        self.loaded = loaded
        self.scheduler = scheduler
        # Each reply that is being generated holds a KV cache on the device.
        self.generation_slots = {each: PrioritySemaphore(config.max_concurrency) for each in PriorityClass}
        self._deduplicate = deduplicate
        # A pool for each priority class, so that live requests never queue behind a bulk job's text.
        self._tokenizing = {
            each: ThreadPoolExecutor(TOKENIZING_THREADS, "tokenize") for each in PriorityClass
        }

    async def connect(self) -> Self:
        return self

    def variants(self) -> list[Self]:
        return [self]

    def scorer(self, stage: PointwiseConfig) -> "LocalScorer":
        return LocalScorer(self, stage)

    def judge(self, stage: BaseStageConfig) -> "LocalJudge":
        return LocalJudge(self, stage)

    def close(self) -> None:
        for threads in self._tokenizing.values():
            threads.shutdown(wait=False)
        self.loaded.scheduled.engine.close()

    def readout_for(self, stage: BaseStageConfig) -> Readout:
        if stage.mode == "listwise":
            return stage.readout or self.loaded.profile.listwise_readout
        if stage.readout == "text":
            raise ModelError(f"a local model's {stage.mode} answers are read from logits, not from text")
        return "logits"

    def prompt_builder(self, stage: BaseStageConfig) -> PromptBuilder:
        """Raises `ModelError` if the model's profile cannot serve the stage."""
        readout = self.readout_for(stage)
        form = format_for_stage(self.loaded.profile, stage, readout)
        builder = PromptBuilder(form, self.loaded.tokenizer, generates=readout == "text")
        builder.template(stage.group_size, form.takes_instruction)
        if self.config.self_check:
            check_tokenization(builder)
        return builder

    def info_for(self, builder: PromptBuilder, stage: BaseStageConfig) -> ModelInfo:
        loaded, form = self.loaded, builder.form
        texts = builder.template(stage.group_size, form.takes_instruction).texts
        fingerprint, *for_calibrations = (
            model_fingerprint(form, identity, texts, loaded.tokenizer.context_tokens)
            for identity in (loaded.identity, *loaded.calibration_identities)
        )
        return ModelInfo(
            name=loaded.name,
            fingerprint=fingerprint,
            takes_instruction=form.takes_instruction,
            can_read=loaded.languages.can_read,
            calibration_fingerprints=for_calibrations,
        )

    def new_job(self, prompts: Sequence[Prompt], priority: Priority, priority_class: PriorityClass) -> Job:
        return Job(self.loaded.scheduled, prompts, priority, priority_class, deduplicate=self._deduplicate)

    def on_thread(
        self, priority_class: PriorityClass, work: Callable[..., T], *arguments: object
    ) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._tokenizing[priority_class], work, *arguments)


class LocalScorer:
    """A local model as a pointwise scorer."""

    def __init__(self, model: LocalModel, stage: PointwiseConfig) -> None:
        self.builder = builder = model.prompt_builder(stage)
        self.info = model.info_for(builder, stage)
        self.output = builder.output_spec(builder.form.answers, check=model.config.self_check)
        self._model = model
        self._template_tokens = builder.template(1, builder.form.takes_instruction).own_tokens
        self._max_tokens = stage.max_document_tokens * max_windows(
            stage.max_chunks_per_doc, stage.truncation == "best_window"
        )

    def expected_seconds(self, passages: list[Passage]) -> float:
        tokens = _estimate_tokens(passages, self._max_tokens) + len(passages) * self._template_tokens
        return self._model.loaded.scheduled.latency.seconds(tokens)

    async def score(self, request: ScoreRequest, sink: ScoreSink) -> None:
        query, model = request.query, self._model
        slices = _slices(request)
        priority_class = _priority_class(request.priority, is_huge=len(slices) > 1)

        def tokenize(
            passages: list[Passage], frame: PromptFrame | None
        ) -> tuple[PromptFrame, list[PassagePrompts]]:
            frame = frame or self.builder.frame(query)
            return frame, self.builder.prompts(frame, passages, self.output, query.max_chunks)

        frame = None
        for positions in slices:
            passages = [request.passages[position] for position in positions]
            characters = len(query.text) + sum([len(passage.text) for passage in passages])
            if model.loaded.tokenizer.text.has_cache and characters <= MAX_INLINE_CHARACTERS:
                frame, prompts = tokenize(passages, frame)
            else:
                frame, prompts = await model.on_thread(priority_class, tokenize, passages, frame)
            job = model.new_job(
                [chunk for chunks, _ in prompts for chunk in chunks], request.priority, priority_class
            )
            try:
                await model.scheduler.run(job)
            finally:
                self._record(job, zip(positions, prompts, strict=True), frame.budget.query_truncated, sink)
            if not job.is_complete:
                return

    def logit(self, logits: list[float]) -> float:
        is_classifier = not self.output.answer_ids  # Its labels are in the order no, yes.
        return yes_logit(logits[::-1] if is_classifier else logits, self.builder.form.offset)

    def _record(
        self, job: Job, prompts: Iterable[tuple[int, PassagePrompts]], query_truncated: bool, sink: ScoreSink
    ) -> None:
        """Gives each passage whose windows were all scored the best of their logits."""
        sink.stats.calls += len(job.own_items)
        logits = [None if item.logits is None else self.logit(item.logits) for item in job.items]
        uncounted, end = set(job.own_items), 0
        has_shared_items = len(uncounted) < len(logits)
        for position, (chunks, cut) in prompts:
            start, end = end, end + len(chunks)
            logit = logits[start] if len(chunks) == 1 else _best(logits[start:end])
            if logit is None:
                continue
            if not math.isfinite(logit):
                sink.failure = "model_error"
                sink.unusable.append(position)
                continue
            if cut:
                sink.scores[position] = cut.score(logit, logits[start:end].index(logit), query_truncated)
            else:
                sink.scores[position] = Score(logit, False, query_truncated)
            if has_shared_items:
                if uncounted.isdisjoint(job.items[start:end]):
                    sink.stats.cached += 1
                uncounted.difference_update(job.items[start:end])


class LocalJudge:
    """A local model as a judge, whose answer is its labels' logits or a ranking that it generates."""

    def __init__(self, model: LocalModel, stage: BaseStageConfig) -> None:
        self._builder = builder = model.prompt_builder(stage)
        self.info = model.info_for(builder, stage)
        self._model = model
        self._stage = stage
        labels = builder.form.labels_for(stage.group_size)
        answers = () if builder.generates else builder.form.answers or labels
        self._output = builder.output_spec(answers, check=model.config.self_check)
        self._label_tokens = label_tokens(builder, labels) if builder.generates else []

    def expected_seconds(self, passages: list[Passage]) -> float:
        loaded = self._model.loaded
        template = self._builder.template(self._stage.group_size, self.info.takes_instruction)
        tokens = template.own_tokens + _estimate_tokens(passages, self._stage.max_document_tokens)
        seconds = loaded.scheduled.latency.seconds(min(tokens, loaded.tokenizer.context_tokens))
        if self._builder.generates:
            seconds += (
                GENERATION_STEPS_PER_LABEL * len(passages) * loaded.scheduled.latency.seconds(TOKENS_PER_STEP)
            )
        return seconds

    async def compare(self, request: ScoreRequest, comparisons: list[Comparison], sink: ScoreSink) -> None:
        is_huge = max(len(request.passages), len(comparisons)) > SLICE_PROMPTS
        priority_class = _priority_class(request.priority, is_huge=is_huge)
        if self._builder.generates:
            await asyncio.gather(
                *(self._generate(request, each, priority_class, sink) for each in comparisons)
            )
            return
        for start in range(0, len(comparisons), SLICE_PROMPTS):
            some = comparisons[start : start + SLICE_PROMPTS]
            prompts = await self._model.on_thread(priority_class, self._prompts, request, some)
            job = self._model.new_job(prompts, request.priority, priority_class)
            try:
                await self._model.scheduler.run(job)
            finally:
                sink.stats.calls += len(job.own_items)
                for comparison, item in zip(some, job.items, strict=True):
                    if logits := _finite_logits(item, sink):
                        comparison.scores = logits[: len(comparison.positions)]
            if not job.is_complete:
                return

    def _prompts(self, request: ScoreRequest, comparisons: list[Comparison]) -> list[Prompt]:
        sizes = {len(comparison.positions) for comparison in comparisons}
        frames = {size: self._builder.frame(request.query, size) for size in sizes}
        prompts = []
        for comparison in comparisons:
            frame = frames[len(comparison.positions)]
            passages = [request.passages[position] for position in comparison.positions]
            prompt, comparison.excerpts = self._builder.group_prompt(
                frame, passages, self._output, request.long_documents
            )
            comparison.query_truncated = frame.budget.query_truncated
            prompts.append(prompt)
        return prompts

    async def _generate(
        self, request: ScoreRequest, comparison: Comparison, priority_class: PriorityClass, sink: ScoreSink
    ) -> None:
        """Each step is a job of its own, so steps of all requests share batches and yield to other work."""
        model, count = self._model, len(comparison.positions)
        [prompt] = await model.on_thread(priority_class, self._prompts, request, [comparison])

        async def run_step(step: Prompt) -> list[float] | None:
            job = model.new_job([step], request.priority, priority_class)
            await model.scheduler.run(job)
            return _finite_logits(job.items[0], sink)

        decoder, order = ConstrainedDecoder(prompt, count, run_step), []
        try:
            async with model.generation_slots[priority_class].held(request.priority.due_at()):
                async for place in generate_ranking(self._label_tokens[:count], decoder.choose):
                    order.append(place)
        finally:
            if decoder.has_started:
                sink.stats.calls += 1
            if order:
                # The best come first, so a reply that was stopped early is still worth having.
                comparison.scores = Permutation.starting_with(
                    order, count, repaired=decoder.was_overruled
                ).scores()
                sink.stats.replies += 1
                if decoder.was_overruled:
                    sink.stats.repaired += 1
                if len(order) < count:
                    sink.mark_incomplete()


def _priority_class(priority: Priority, *, is_huge: bool) -> PriorityClass:
    if priority.bulk:
        return PriorityClass.BULK
    return PriorityClass.HUGE if is_huge else PriorityClass.LIVE


def _estimate_tokens(passages: list[Passage], max_each: int) -> float:
    return sum(min(len(passage.text) / CHARACTERS_PER_TOKEN, max_each) for passage in passages)


def _slices(request: ScoreRequest) -> list[list[int]]:
    """The request's positions, in runs of about SLICE_PROMPTS prompts at most."""
    query = request.query
    if len(request.passages) * query.max_chunks <= SLICE_PROMPTS:
        return [list(request.passages)]
    slices: list[list[int]] = []
    room = 0
    for position, passage in request.passages.items():
        if room <= 0:
            slices.append([])
            room = SLICE_PROMPTS
        slices[-1].append(position)
        chunks = len(passage.text) // (CHARACTERS_PER_TOKEN * query.max_document_tokens) + 1
        room -= min(chunks, query.max_chunks)
    return slices


def _best(logits: list[float | None]) -> float | None:
    """The largest. NaN if any is not finite, and else None if any is missing."""
    found = [logit for logit in logits if logit is not None]
    if not all(map(math.isfinite, found)):
        return math.nan
    return max(found) if len(found) == len(logits) else None


def _finite_logits(item: WorkItem, sink: ScoreSink) -> list[float] | None:
    if item.logits and not all(map(math.isfinite, item.logits)):
        sink.failure = "model_error"
        return None
    return item.logits
