"""Peers with runtimes of their own: ONNX Runtime and OpenVINO."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.peers.tuning import Pairs, in_sorted_batches

CORES = len(os.sched_getaffinity(0))
# All cores on one batch, two batches side by side, and a batch for each core.
STREAMS = sorted({1, min(2, CORES), CORES})


def exported(model: str, folder: str) -> Path:
    if not (path := Path(folder) / "model.onnx").exists():
        inputs = dict(
            AutoTokenizer.from_pretrained(model)(["a", "b c"], ["d", "e"], padding=True, return_tensors="pt")
        )
        names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in inputs]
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
    """A setting is a batch size and a number of streams."""

    settings = tuple(product((1, 2, 4, 8), STREAMS))
    compiles_shapes = True

    def __init__(self, model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)

    def logits(self, pairs: Pairs, setting: tuple[int, int]) -> list[float]:
        batch_size, streams = setting
        return in_sorted_batches(
            self._encode(pairs), batch_size, lambda batches: self._run(list(map(self._pad, batches)), streams)
        )

    def _encode(self, pairs: Pairs) -> list[dict]:
        columns = self._tokenizer(
            *map(list, zip(*pairs, strict=True)), truncation="only_second", max_length=512
        )
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _pad(self, batch: list[dict]) -> dict:
        return dict(self._tokenizer.pad(batch, return_tensors="np"))


class OnnxRuntime(_Runtime):
    """With its optimizer's fused attention. Its int8 is dynamic."""

    def __init__(self, model: str, folder: str, precision: str) -> None:
        import onnxruntime
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        super().__init__(model)
        path = Path(folder) / f"fused-{precision}.onnx"
        optimize_model(str(exported(model, folder)), opt_level=0).save_model_to_file(str(path))
        if precision == "int8":
            options = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
            quantize_dynamic(path, path, **options)
        self._sessions, self._pools = {}, {streams: ThreadPoolExecutor(streams) for streams in STREAMS}
        for streams in STREAMS:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = CORES // streams
            self._sessions[streams] = onnxruntime.InferenceSession(path, options)

    def _run(self, batches: list[dict], streams: int) -> list[list[float]]:
        session = self._sessions[streams]
        return list(
            self._pools[streams].map(lambda batch: session.run(None, batch)[0][:, 0].tolist(), batches)
        )


class OpenVino(_Runtime):
    """At its default precision, in fp32, or in int8 by NNCF's transformer preset, calibrated on `sample`."""

    def __init__(self, model: str, folder: str, precision: str, sample: Pairs = ()) -> None:
        import openvino

        super().__init__(model)
        graph = self._graph(model, folder)
        if precision == "int8":
            import nncf

            batches = nncf.Dataset([self._pad([encoded]) for encoded in self._encode(sample)])
            graph = nncf.quantize(graph, batches, model_type=nncf.ModelType.TRANSFORMER)
        options, self._queues = {"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {}, {}
        for streams in STREAMS:
            compiled = openvino.Core().compile_model(graph, "CPU", options | {"NUM_STREAMS": streams})
            self._queues[streams] = openvino.AsyncInferQueue(compiled, streams)
        if precision == "auto":
            chosen = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
            precision = {"f32": "fp32", "f16": "fp16"}.get(chosen, chosen)
        self.precision = precision

    def _graph(self, model: str, folder: str) -> object:
        import openvino

        return openvino.Core().read_model(exported(model, folder))

    def _run(self, batches: list[dict], streams: int) -> list[list[float]]:
        queue, logits = self._queues[streams], {}
        queue.set_callback(lambda done, at: logits.update({at: done.get_output_tensor().data[:, 0].tolist()}))
        for place, batch in enumerate(batches):
            queue.start_async(batch, place)
        queue.wait_all()
        return [logits[place] for place in range(len(batches))]


class OpenVinoLlm(OpenVino):
    """With no KV cache, and only the two answers' logits at the last position."""

    settings = tuple(product((1, 2, 4), STREAMS))

    def __init__(self, model: str, folder: str, precision: str, prompt: str, answers: list[str]) -> None:
        self._prompt, self._answers = prompt, answers
        super().__init__(model, folder, precision)

    def _graph(self, model: str, folder: str) -> object:
        import openvino

        stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        scorer = _YesMinusNo(stock, self._tokenizer.convert_tokens_to_ids(self._answers)).eval()
        example = torch.ones(3, 9, dtype=torch.int64), torch.tensor([8, 5, 2])
        any_size = torch.export.Dim.DYNAMIC
        shapes = {0: any_size, 1: any_size}, {0: any_size}
        return openvino.convert_model(torch.export.export(scorer, example, dynamic_shapes=shapes))

    def _encode(self, pairs: Pairs) -> list[dict]:
        prompts = [self._prompt.format(query=query, document=document) for query, document in pairs]
        return [{"input_ids": ids} for ids in self._tokenizer(prompts, add_special_tokens=False).input_ids]

    def _pad(self, batch: list[dict]) -> dict:
        rows = [each["input_ids"] for each in batch]
        padded = [row + [0] * (len(rows[0]) - len(row)) for row in rows]
        return {"input_ids": np.array(padded), "last": np.array([len(row) - 1 for row in rows])}


class _YesMinusNo(torch.nn.Module):
    """Padding comes after the token that is read, so attention needs no mask but the causal one."""

    def __init__(self, stock: torch.nn.Module, answer_ids: list[int]) -> None:
        super().__init__()
        yes, no = stock.get_output_embeddings().weight.detach()[answer_ids]
        self.body, self.direction = stock.base_model, torch.nn.Buffer((yes - no)[:, None])

    def forward(self, input_ids: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        hidden = self.body.embed_tokens(input_ids)
        rotations = self.body.rotary_emb(hidden, torch.arange(input_ids.shape[1])[None])
        causal = torch.full((input_ids.shape[1], input_ids.shape[1]), -torch.inf).triu(1)[None, None]
        for layer in self.body.layers:
            hidden = layer(hidden, attention_mask=causal, position_embeddings=rotations)
        return self.body.norm(hidden[torch.arange(input_ids.shape[0]), last]) @ self.direction
