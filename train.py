"""Train a model: torchrun --nproc-per-node 2 train.py +experiment=quickstart"""

from finetune_app.cli.train import train

if __name__ == "__main__":
    train()
