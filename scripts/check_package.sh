#!/usr/bin/env bash
# Install a wheel or a git URL, then train and run every command from another folder.
# Usage: scripts/check_package.sh WHEEL_OR_URL
set -euo pipefail
package=$1
python=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# The dependencies are borrowed from .venv, which saves gigabytes. The checkout stays out of sight.
"$python" -m venv venv
site='import site; print(site.getsitepackages()[0])'
"$python" -c "$site" > "$(venv/bin/python -c "$site")/dependencies.pth"
venv/bin/pip install --quiet --no-deps --ignore-installed "$package"
PATH=$work/venv/bin:$PATH
python -c "import finetune_app; assert finetune_app.__file__.startswith('$work')"

python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
    -m finetune_app +experiment=quickstart \
    run.dir=run run.max_steps=20 cache.dir=cache tracker.offline=true
finetune-app resume run run.max_steps=22 | grep "Resuming at step 20"
test -s run/suspects.csv
mkdir -p images/0
python -c "from PIL import Image; Image.new('L', (8, 8)).save('images/0/blank.png')"
finetune-app plan +experiment=quickstart cache.dir=cache | grep "Phase 0"
finetune-app predict run/model images | grep blank.png
finetune-app evaluate run/model images | grep '"accuracy"'
finetune-app embed run/model images --output embeddings.npz
finetune-app explain run/model images | grep blank-heat.png
finetune-app export run/model --output model.onnx
finetune-app report run
