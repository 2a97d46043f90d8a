"""The installed twin of train.py: torchrun -m finetune_app +experiment=quickstart"""

from finetune_app.cli.train import train

if __name__ == "__main__":
    train()
