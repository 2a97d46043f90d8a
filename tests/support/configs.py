"""`compose` in a third of the time, as the suite needs about a thousand configs.

Hydra first merges the files that the groups choose, and then sets the other keys. Few tests differ
in their groups, so the first half is kept.
"""

import functools
import pickle

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from finetune_app.cli.compose import (
    CONF,
    explaining_config_errors,
    key_of,
    quote_overrides,
    to_config,
)


@functools.cache
def _merged(choices):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return pickle.dumps(hydra.compose("config", list(choices)))


@functools.cache
def _parsed(word):
    return OverridesParser.create().parse_override(word)


def quickly_composed(words):
    choices = tuple(word for word in words if (CONF / key_of(word)).is_dir())
    others = quote_overrides([word for word in words if word not in choices])
    with explaining_config_errors():
        composed = pickle.loads(_merged(choices))
        ConfigLoaderImpl._apply_overrides_to_config(list(map(_parsed, others)), composed)
    return to_config(composed)
