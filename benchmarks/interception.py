"""Puts a function between the scheduler and every engine, through the table of engines."""

from collections.abc import Callable, Sequence

from rerankq.engines.registry import ENGINES, EngineFactory
from rerankq.scheduler.types import Engine, Prompt

Run = Callable[[Sequence[Prompt]], list[list[float]]]


class Interceptor:
    """A table of engines that call `around` with their own `run` and each batch. It returns the logits."""

    def __init__(self) -> None:
        self.around: Callable[[Run, Sequence[Prompt]], list[list[float]]] = lambda run, prompts: run(prompts)
        self.engines = list(map(self._intercepted, ENGINES))
        """The table to give to a `Reranker`."""

    def _intercepted(self, factory: EngineFactory) -> EngineFactory:
        return factory._replace(build=lambda model, spec: InterceptedEngine(factory.build(model, spec), self))


class InterceptedEngine(Engine):
    def __init__(self, inner: Engine, interceptor: Interceptor) -> None:
        self.shares_prefixes, self.warm_up, self.close = inner.shares_prefixes, inner.warm_up, inner.close
        self._run, self._interceptor = inner.run, interceptor

    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        return self._interceptor.around(self._run, prompts)
