"""`rerankq serve` with a forward pass that takes no time, which leaves all that the host does for a GPU."""

from rerankq.cli.app import main
from rerankq.models.local import tuning
from rerankq.models.local.engines.packed import PackedEngine
from rerankq.models.local.engines.packing import Layout
from rerankq.models.local.engines.plans import Shape


def no_forward_pass(_engine: PackedEngine, layout: Layout) -> list[list[float]]:
    """Still builds the array that a GPU would be sent. The logits differ, so that there is sorting to do."""
    Shape.of(layout).flatten(layout)
    return (layout.segments[:, 1:2] % 17 - 8.0).tolist()


if __name__ == "__main__":
    PackedEngine._labels = no_forward_pass
    tuning.Halves = lambda engine: engine
    main()
