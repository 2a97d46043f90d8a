"""The typed schema of a run's config. Each key's meaning and limits stand beside its field."""

# ruff: noqa: F401

from finetune_app.core.config.data import DEFAULT_BATCH_SIZE, AugmentConfig, DataConfig
from finetune_app.core.config.fields import flatten
from finetune_app.core.config.schema import (
    DEFAULT_MODEL,
    CheckpointConfig,
    Config,
    EngineConfig,
    ModelConfig,
    PhaseConfig,
    RunConfig,
    TaskConfig,
    ThawConfig,
    TrackerConfig,
    TrainConfig,
    WrapConfig,
)
