#!/bin/sh
# Each branch ends in exec, so that `docker stop` signals the program and not this shell.
set -eu

case "${1:-}" in
    train | resume | plan | report | zero-shot) exec finetune-app "$@" ;;
    predict | evaluate | compare | embed | explain | export | suggest) exec finetune-app "$@" ;;
    -h | --help) exec python -m finetune_app --help ;;
esac

ranks=${NPROC_PER_NODE:-$(python -c "import torch; print(torch.cuda.device_count() or 1)")}
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" -m finetune_app "$@"
