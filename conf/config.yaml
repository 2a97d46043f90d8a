# The keys and their defaults are in finetune_app/core/config/.
defaults:
  - schema
  - task: single_label
  - wrap: stages
  - thaw: gradual
  - model: default  # after thaw, so that a model can choose its schedule
  - engine: auto
  - data: digits
  - optim: adamw
  - tracker: wandb
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# Every rank runs Hydra, so Hydra writes nothing: rank 0 makes the one run folder.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${scratch_dir:}
  callbacks:
    sweep:
      _target_: finetune_app.cli.sweeps.ShowTable
  help:
    template: |
      Fine-tune a pretrained image classifier by gradual unfreezing.

        torchrun --nproc-per-node 2 train.py +experiment=quickstart
        torchrun --nproc-per-node 2 train.py +experiment=folder data.root=photos/

      Choose with group=option, and add an experiment with +experiment=name:

      $APP_CONFIG_GROUPS
      Set any key with key=value. --cfg job prints them all, --config-dir adds
      your own configs, and --multirun sweeps over key=a,b.
