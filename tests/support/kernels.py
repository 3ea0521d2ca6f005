"""Sends a CPU down the CUDA path: Triton's interpreter runs the kernel, and a trace stands for a graph."""

import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx
from triton.runtime.interpreter import InterpretedFunction

from rerankq.engines import attention, packed
from rerankq.engines.cuda import graphs, kernels


def interpret_the_kernel(monkeypatch, engine):
    engine.has_kernel = True
    # Triton's own are compiled functions, which only a process that interprets everything can call.
    monkeypatch.setattr(tl, "max", lambda rows, axis: tl.reduce(rows, axis, tl.standard._elementwise_max))
    monkeypatch.setattr(tl, "sum", lambda rows, axis: tl.reduce(rows, axis, tl.standard._sum_combine))
    monkeypatch.setattr(kernels, "attend_blocks", InterpretedFunction(kernels.attend_blocks.fn))
    monkeypatch.delattr(attention, "_attend")


class Tracer:
    """Like a CUDA graph, it replays tensor operations alone, and refuses a pass that reads a value back."""

    def record(self, forward):
        return make_fx(lambda: forward())()


def trace_in_place_of_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "GraphRecorder", Tracer)
    monkeypatch.setattr(packed, "compile_for_recording", lambda layers: None)
