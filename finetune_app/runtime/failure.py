"""Show why a launch failed, as the last thing on the screen."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from finetune_app.runtime.terminal import printable, say


def show_failure(message: str) -> None:
    """Under torchrun, the message goes into the block that torchrun prints when a rank fails.

    A rank cannot turn that block off, but it can fill it through torchrun's error file.
    """
    text, handed_over = f"Error: {message}", False
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun prints the earliest failure last, and counts in whole seconds.
        details = {"timestamp": str(int(time.time()) - 1)}
        record = {"message": {"message": f"\n{printable(text)}", "extraInfo": details}}
        with suppress(OSError):
            Path(error_file).write_text(json.dumps(record))
            handed_over = _block_will_follow()
    if not handed_over:
        say(text, stderr=True)


def _block_will_follow() -> bool:
    """A restart prints no block, and with several nodes this one's torchrun may be ended first."""
    restarts, allowed = (
        os.environ.get(f"TORCHELASTIC_{n}") for n in ("RESTART_COUNT", "MAX_RESTARTS")
    )
    return restarts == allowed and os.environ.get("GROUP_WORLD_SIZE") == "1"
