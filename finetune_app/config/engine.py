"""The `engine` and `wrap` keys."""

from finetune_app.config.fields import POSITIVE, SWITCH, one_of, section, setting


@section
class WrapConfig:
    """Which modules become FSDP units."""

    policy: str = setting("stages", one_of("stages", "blocks", "size", "root"))
    # The smallest unit under the size policy.
    min_parameters: int = setting(1_000_000, POSITIVE)


@section
class EngineConfig:
    """How the model is spread over the ranks. This changes a step only in its rounding."""

    # auto is single in one process, and fsdp1 in several.
    name: str = setting("auto", one_of("auto", "fsdp1", "fsdp2", "ddp", "single"))
    # grad_op keeps units gathered until their backward pass; hybrid shards within groups.
    sharding: str = setting("full", one_of("full", "grad_op", "hybrid"))
    # The ranks in one such group. Default: a node's.
    shard_size: int | None = setting(None, POSITIVE)
    # Whether frozen FSDP units stay gathered, at no traffic. auto: if they fill at most an
    # eighth of a rank's memory, and without cpu_offload.
    keep_frozen: str = setting("auto", SWITCH)
    # What FSDP sends. auto is the 16-bit type under bf16 or fp16.
    communication: str = setting("auto", one_of("auto", "fp32"))
    # Keep shards and optimizer state in host memory.
    cpu_offload: bool = False
    # Recompute each block in the backward pass.
    activation_checkpointing: bool = False
    # Compile each block with torch.compile.
    compile: bool = False
