"""Count the images that pass through a frozen trunk on their way to a cache."""

import json
from collections import Counter

from finetune_app.engines.engine import Engine

_FROZEN = Engine.frozen


class TrunkLog:
    """Stands in for `Engine.frozen`, and notes each pass in a file that all ranks share."""

    def __init__(self, path):
        self.path = path
        path.write_text("")

    @property
    def patch(self):
        return "finetune_app.engines.engine.Engine.frozen", self

    def images(self):
        """By the stages below where they started and stopped."""
        counts = Counter()
        for start, stop, count in map(json.loads, self.path.read_text().splitlines()):
            counts[start, stop] += count
        return counts

    def __get__(self, engine, _owner):
        def frozen(start, precision, stop=None):
            network = _FROZEN(engine, start, precision, stop)

            def counting(inputs):
                if len(inputs) > 1:  # one image only shows the shape
                    entry = start and start.frozen_stages, stop.frozen_stages, len(inputs)
                    with self.path.open("a") as file:
                        print(json.dumps(entry), file=file)
                return network(inputs)

            return counting if stop else network

        return frozen
