"""The typed schema of a run's config. Each key's meaning and limits stand beside its field."""

# ruff: noqa: F401

from finetune_app.config.data import AugmentConfig, DataConfig
from finetune_app.config.engine import EngineConfig, WrapConfig
from finetune_app.config.fields import flatten
from finetune_app.config.model import ModelConfig
from finetune_app.config.schema import CheckpointConfig, Config, RunConfig
from finetune_app.config.thaw import PhaseConfig, ThawConfig
from finetune_app.config.tracker import TrackerConfig
from finetune_app.config.train import TaskConfig, TrainConfig
