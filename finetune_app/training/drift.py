"""How far each stage's weights have moved from where the run started."""

from collections.abc import Sequence

import torch

from finetune_app.engines.engine import Engine
from finetune_app.models.stages import Stage
from finetune_app.runtime.transfer import to_device


class Drift:
    """Reads only the parameters that have been trained: the others have not moved."""

    def __init__(self, engine: Engine, stages: Sequence[Stage]) -> None:
        self._engine, self._stages = engine, stages
        self._start_squares: dict[str, float] = {}

    def measure(self) -> dict[str, float]:
        """The distance moved, as a fraction of the length of the starting weights."""
        engine = self._engine
        distances = {
            name: torch.dist(now, to_device(engine.starting_elements(name), now.device))
            for name, now in engine.shards.tensors(sorted(engine.trained)).items()
        }
        on_host = torch.stack(list(distances.values())).tolist() if distances else []  # one wait
        distance = dict(zip(distances, on_host, strict=True))
        squares = torch.zeros(len(self._stages), 2, dtype=torch.float64)
        for row, stage in zip(squares, self._stages, strict=True):
            if trained := [name for name in stage.parameters if name in distance]:
                row[0] = sum(distance[name] ** 2 for name in trained)
                row[1] = self._start_square(stage)
        moved, length = engine.shards.total(squares).sqrt().T
        fractions = (moved / length.clamp(min=1e-12)).tolist()
        return dict(zip((stage.name for stage in self._stages), fractions, strict=True))

    def _start_square(self, stage: Stage) -> float:
        if stage.name not in self._start_squares:
            starts = map(self._engine.starting_elements, stage.parameters)
            self._start_squares[stage.name] = sum(float(s.float().norm()) ** 2 for s in starts)
        return self._start_squares[stage.name]
