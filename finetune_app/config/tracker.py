"""The `tracker` keys."""

from dataclasses import field

from finetune_app.config.fields import POSITIVE, one_of, section, setting


@section
class TrackerConfig:
    """What goes to Weights & Biases, and where."""

    name: str = setting("wandb", one_of("wandb", "none"))
    project: str = "${oc.env:WANDB_PROJECT,finetune-app}"
    entity: str | None = None
    # Default under --multirun: the name of the sweep's folder.
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    # Log offline even with a login.
    offline: bool = False
    # Seconds to wait for the server, at the start and at the end.
    timeout: float = setting(30.0, POSITIVE)
    # Let W&B collect CPU, GPU and host statistics.
    system_metrics: bool = False
    # Upload model/ as an artifact, and thumbnails of the most confident mistakes.
    upload_model: bool = False
    upload_images: bool = False
