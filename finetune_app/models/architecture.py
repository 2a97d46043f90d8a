"""What it takes to build a model again, without its weights."""

from dataclasses import dataclass, replace
from typing import Any

from finetune_app.heads.head import Head
from finetune_app.heads.registry import stored_head
from finetune_app.runtime.secrets import hidden, restored


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters that a model has during training."""

    layers: list[str]
    rank: int
    scale: float


@dataclass(frozen=True)
class Architecture:
    """A library's name for a network, with its constructor's arguments."""

    library: str
    name: str
    args: dict[str, Any]
    adapters: Adapters | None = None
    licence: str | None = None  # of the starting weights, in the hub's spelling
    head: Head | None = None  # None is the library's own

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Architecture":
        """The reverse of `asdict`, with the secrets that the environment still holds."""
        adapters = record.get("adapters") and Adapters(**record["adapters"])
        args, head = restored(record["args"]), stored_head(record.get("head"))
        return cls(record["library"], record["name"], args, adapters, record.get("licence"), head)

    def without_secrets(self) -> "Architecture":
        """Only the user's own constructor takes any. A library's `mask_token` is none."""
        return replace(self, args=hidden(self.args)) if self.library == "custom" else self
