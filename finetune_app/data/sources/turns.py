"""Let a library download a data set once, however many ranks ask for it."""

from collections.abc import Callable
from typing import TypeVar

from finetune_app.runtime.world import World

T = TypeVar("T")


def in_turns(world: World, open_data: Callable[[bool], T]) -> T:
    """Rank 0 goes first, then one rank on each node, which may not share its disk, then the rest.

    `open_data` is told whether it may have to download.
    """
    own_turn = 0 if world.is_main else 1 if world.local_rank == 0 else 2
    for turn in range(3):
        if turn == own_turn:
            opened = open_data(turn < 2)
        world.barrier()
    return opened
