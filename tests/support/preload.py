"""What the fork server imports once, so that no rank and no launch spends seconds on it."""

import gc
from importlib import import_module

MODULES = (
    *("finetune_app.cli.commands", "finetune_app.cli.train", "finetune_app.run.train"),
    *("finetune_app.report.page", "finetune_app.inference.api"),
    # A run imports these as it goes.
    *("timm", "torch._dynamo", "wandb", "scipy.optimize", "scipy.sparse.csgraph", "scipy.stats"),
    # A child imports the module of the function that it is given.
    *("pytest", "hypothesis.strategies", "sklearn.metrics", "support.runs"),
)

gc.disable()
for module in MODULES:
    import_module(module)
# Hydra scans for plugins, and its parser learns its grammar, on first use.
import_module("finetune_app.cli.compose").compose(
    ["tracker=none", "run.dir=a/b", "optim.lr=0.01", "thaw.phases=[{thaw:[head,stem],steps:4}]"]
)
gc.freeze()  # or each child's first full collection would copy all of the server's memory
gc.enable()
