"""CUDA graphs of a packed model's forward pass, on buckets of tokens, and transfers to and from the GPU.

Layers are compiled and graphs recorded at start-up. A batch then costs the host one copy and one launch.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from rerankq.engines.attention import AttentionPlan, BatchShape, PackedBatch
from rerankq.engines.batch import Integers, Layout

MIN_BUCKET_STEP = 128
# So that the smallest bucket that holds a large batch is at most an eighth too large.
BUCKETS_PER_DOUBLING = 8
# A batch of many very short prompts goes in a larger bucket, which has more blocks.
TOKENS_PER_BLOCK = 32

Replay = Callable[[], torch.Tensor]


class Bucket(NamedTuple):
    """One recorded graph, and the tensor that it reads."""

    shape: BatchShape
    inputs: torch.Tensor
    replay: Replay


class CudaGraphs:
    """A graph for each bucket. They share their memory, so one's output must be used before another runs."""

    def __init__(
        self, forward: Callable[[PackedBatch], torch.Tensor], device: torch.device, max_tokens: int
    ) -> None:
        self._buckets: list[Bucket] = []
        recorder = GraphRecorder()
        # The largest first, so that the others fit in its memory.
        for tokens in reversed(bucket_sizes(max_tokens)):
            shape = BatchShape(tokens, tokens // TOKENS_PER_BLOCK, tokens // TOKENS_PER_BLOCK)
            inputs = torch.zeros(shape.size, dtype=torch.int64, device=device)
            batch = shape.view(inputs)
            batch.plan.is_recorded = True
            self._buckets.insert(0, Bucket(shape, inputs, recorder.record(partial(forward, batch))))

    def run(self, layout: Layout) -> tuple[torch.Tensor, AttentionPlan] | None:
        """The model's output, with the bucket's padding. None for a batch that no graph can run."""
        needed = BatchShape.of(layout)
        bucket = next((bucket for bucket in self._buckets if bucket.shape.holds(needed)), None)
        if bucket is None or layout.kv_caches:
            return None
        bucket.inputs.copy_(upload(bucket.shape.flatten(layout), bucket.inputs.device))
        return bucket.replay(), bucket.shape.view(bucket.inputs).plan


class GraphRecorder:
    """Records CUDA graphs into one memory pool."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, forward: Replay) -> Replay:
        forward()  # Compiling, and each library's first allocation, cannot be recorded.
        graph = torch.cuda.CUDAGraph()
        # Some versions of torch leave the thread on the recording's stream if that fails.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            output = forward()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay


def bucket_sizes(max_tokens: int) -> list[int]:
    sizes = [MIN_BUCKET_STEP]
    while sizes[-1] < max_tokens:
        doubling = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(sizes[-1] + max(doubling // BUCKETS_PER_DOUBLING, MIN_BUCKET_STEP))
    return sizes


def compile_for_recording(layers: Iterable[nn.Module]) -> None:
    """Layers that are alike share their code. Other passes stay eager, so that no request waits for it."""
    for layer in layers:
        layer.forward = partial(_either, layer.forward, torch.compile(layer.forward))


def _either(eager: Any, compiled: Any, *arguments: Any, plan: AttentionPlan, **options: Any) -> Any:
    return (compiled if plan.is_recorded else eager)(*arguments, plan=plan, **options)


# Transfers, through pinned memory so that the host does not wait for the GPU


def upload(numbers: Integers, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(numbers)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: torch.Tensor) -> Callable[[], Any]:
    """Starts the copy. The function waits for it, though not for work queued later, and gives a list."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, arrival = tensor.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
    arrival.record()

    def wait() -> Any:
        arrival.synchronize()
        return copy.tolist()

    return wait
