"""The bytes that one bf16 step of ViT-B moves between two CPU ranks, with its top quarter thawed.

torchrun --standalone --nproc-per-node 2 benchmarks/traffic.py engine=fsdp1 [more overrides]

Only weights and gradients travel, so small images and random weights do. Needs Linux.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.photos import make_photos
from support.traffic import last_step_bytes

from finetune_app.cli.compose import compose
from finetune_app.core.world import join_world


def main() -> None:
    world = join_world()
    with tempfile.TemporaryDirectory() as own, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(world.on_main(lambda: own))
        world.on_main(lambda: make_photos(folder / "photos", {"red": 10, "blue": 10}))
        overrides = [
            *("data=folder", f"data.root={folder / 'photos'}", "data.image_size=16"),
            *("model=vit_base", "model.pretrained=false", "precision=bf16", "data.batch_size=2"),
            *("thaw.phases=[{thaw:['top:25%',head],steps:3}]", "cache.trunk=false", "tracker=none"),
            *(f"run.dir={folder / 'run'}", f"cache.dir={folder / 'cache'}", *sys.argv[1:]),
        ]
        moved = last_step_bytes(world, compose(overrides))
    if world.is_main:
        print(f"{moved / 1e6:.1f} MB a step")
    world.leave()


if __name__ == "__main__":
    main()
