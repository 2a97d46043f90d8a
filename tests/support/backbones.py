"""Build a backbone, or write it as a model folder, without a run."""

from finetune_app.models.build import build_backbone
from finetune_app.models.model_folder import write_model
from finetune_app.tasks.registry import new_task

CLASSES = ["blue", "green", "red"]


def build(folder, config, size=32, classes=CLASSES, **options):
    return build_backbone(config, classes, size, folder / "scratch", **options)


def write(folder, backbone, classes=CLASSES, preprocessing=None):
    preprocessing = preprocessing or backbone.preprocessing
    weights = backbone.module.state_dict()
    task = new_task("single_label", classes).to_record()
    write_model(folder, weights, backbone.architecture, preprocessing, classes, task)
    return folder
