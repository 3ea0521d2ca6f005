"""Peers with runtimes of their own: ONNX Runtime, OpenVINO and infinity-emb."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, product
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.peers.tuning import Pairs, in_sorted_batches


def exported(model: str, folder: str) -> Path:
    import torch

    if not (path := Path(folder) / "model.onnx").exists():
        inputs = dict(
            AutoTokenizer.from_pretrained(model)(["a", "b c"], ["d", "e"], padding=True, return_tensors="pt")
        )
        names = ["input_ids", "attention_mask", "token_type_ids"]
        torch.onnx.export(
            AutoModelForSequenceClassification.from_pretrained(model, attn_implementation="eager"),
            tuple(inputs[name] for name in names),
            path,
            input_names=names,
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
            opset_version=17,
            dynamo=False,
        )
    return path


class _Runtime:
    def __init__(self, model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)

    def logits(self, pairs: Pairs, setting: tuple[int, int]) -> list[float]:
        batch_size, streams = setting
        columns = self._tokenizer(
            *map(list, zip(*pairs, strict=True)), truncation="only_second", max_length=512
        )
        encoded = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

        def run(batches: list[list[dict]]) -> list[list[float]]:
            return self._run(
                [dict(self._tokenizer.pad(batch, return_tensors="np")) for batch in batches], streams
            )

        return in_sorted_batches(encoded, batch_size, run)


class OnnxRuntime(_Runtime):
    """With its optimizer's fused attention, and the cores given to one batch or shared between two."""

    settings = tuple(product((1, 4), (1, 2)))

    def __init__(self, model: str, folder: str, int8: bool = False) -> None:
        import onnxruntime
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        super().__init__(model)
        path = Path(folder) / f"fused-{int8}.onnx"
        optimize_model(str(exported(model, folder)), opt_level=0).save_model_to_file(str(path))
        if int8:
            options = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
            quantize_dynamic(path, path, **options)
        self._sessions = {}
        for streams in (1, 2):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = max(len(os.sched_getaffinity(0)) // streams, 1)
            self._sessions[streams] = onnxruntime.InferenceSession(path, options)

    def _run(self, batches: list[dict], streams: int) -> list[list[float]]:
        with ThreadPoolExecutor(streams) as pool:
            return list(
                pool.map(lambda batch: self._sessions[streams].run(None, batch)[0][:, 0].tolist(), batches)
            )


class OpenVino(_Runtime):
    """In fp32, with the cores given to one batch or shared between two."""

    settings = tuple(product((1, 4), (1, 2)))

    def __init__(self, model: str, folder: str) -> None:
        import openvino

        super().__init__(model)
        self._queues = {}
        for streams in (1, 2):
            options = {"NUM_STREAMS": streams, "INFERENCE_PRECISION_HINT": "f32"}
            compiled = openvino.Core().compile_model(exported(model, folder), "CPU", options)
            self._queues[streams] = openvino.AsyncInferQueue(compiled, streams)

    def _run(self, batches: list[dict], streams: int) -> list[list[float]]:
        queue, logits = self._queues[streams], {}
        queue.set_callback(lambda done, at: logits.update({at: done.get_output_tensor().data[:, 0].tolist()}))
        for place, batch in enumerate(batches):
            queue.start_async(batch, place)
        queue.wait_all()
        return [logits[place] for place in range(len(batches))]


class Infinity:
    """Its batching engine on torch, with each request as a call of its own."""

    settings = (4, 32)

    def __init__(self, model: str) -> None:
        from infinity_emb import AsyncEmbeddingEngine, EngineArgs

        options = {"engine": "torch", "device": "cpu", "dtype": "float32", "bettertransformer": False}
        self._loop = asyncio.Runner()
        self._engines = {
            size: AsyncEmbeddingEngine.from_args(
                EngineArgs(model_name_or_path=model, batch_size=size, model_warmup=False, **options)
            )
            for size in self.settings
        }
        for engine in self._engines.values():
            self._loop.run(engine.astart())

    def logits(self, pairs: Pairs, batch_size: int) -> list[float]:
        async def rank(query: str, own: Pairs) -> list[float]:
            documents = [document for _, document in own]
            ranking, _ = await self._engines[batch_size].rerank(query=query, docs=documents, raw_scores=True)
            return [float(each.relevance_score) for each in sorted(ranking, key=lambda each: each.index)]

        async def rank_all() -> list[list[float]]:
            return await asyncio.gather(
                *(rank(query, list(own)) for query, own in groupby(pairs, lambda p: p[0]))
            )

        return [logit for logits in self._loop.run(rank_all()) for logit in logits]
