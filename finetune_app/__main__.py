"""The installed twin of train.py: torchrun -m finetune_app +experiment=quickstart"""

from finetune_app.cli.training import train

if __name__ == "__main__":
    train()
