#!/usr/bin/env bash
# Build the Dockerfile with buildah and train in it, with no Docker engine and no registry.
# Run as root, with Debian's buildah, debootstrap and procps installed.
#
#   BASE_FOLDER   a root file system to use as the base, in place of a new Debian one
#   EXTRA_FLAGS   more flags for each build step and run, such as --volume for pip's settings
set -euo pipefail
cd "$(dirname "$0")/.."
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=${STORAGE_DRIVER:-vfs}
read -r -a extra <<< "${EXTRA_FLAGS:-}"
work=$(mktemp -d)
buildah=(buildah --root "$work/storage" --runroot "$work/state")
trap '"${buildah[@]}" rm --all > /dev/null; rm -rf "$work"' EXIT

base=${BASE_FOLDER:-$work/base}
[ -d "$base" ] || debootstrap --variant=minbase --include=python3-venv,ca-certificates bookworm "$base"
container=$("${buildah[@]}" from scratch)
"${buildah[@]}" add --quiet "$container" "$base" /
"${buildah[@]}" config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$container"
"${buildah[@]}" commit --quiet --rm "$container" stand-in-base
"${buildah[@]}" build "${extra[@]}" --build-arg BASE_IMAGE=localhost/stand-in-base --tag finetune-app .

container=$("${buildah[@]}" from localhost/finetune-app)
install -d -o 1000 "$work/runs"
run=("${buildah[@]}" run "${extra[@]}" --volume "$work/runs:/work/runs")
# `buildah run` ignores the image's entrypoint, so it is read back and given by hand.
entrypoint=$("${buildah[@]}" inspect --format '{{index .OCIv1.Config.Entrypoint 0}}' "$container")
quickstart=("$entrypoint" +experiment=quickstart tracker.offline=true run.dir=runs/check)
[ "$("${run[@]}" "$container" -- id -u)" = 1000 ]

# As `docker stop` does, signal only the container's first process. Two ranks stop, one resumes.
"${run[@]}" --env NPROC_PER_NODE=2 "$container" -- "${quickstart[@]}" &
job=$!
until grep --quiet --no-messages '"phase": 1' "$work/runs/check/events.jsonl"; do
    kill -0 "$job"
    sleep 1
done
first=$job
until [ "$(ps -o comm= -p "$first")" = torchrun ] || [ "$(ps -o comm= -p "$first")" = pt_elastic ]; do
    first=$(pgrep --newest --parent "$first")
done
kill -TERM "$first"
wait "$job" || true
grep '"status": "interrupted"' "$work/runs/check/summary.json"

"${run[@]}" "$container" -- "${quickstart[@]}"
grep '"event": "resume"' "$work/runs/check/events.jsonl"
grep '"status": "finished"' "$work/runs/check/summary.json"
"${run[@]}" "$container" -- "$entrypoint" report runs/check

# Predict from a folder that is mounted read-only.
install -d "$work/photos"
cp docs/report.png "$work/photos"
"${run[@]}" --volume "$work/photos:/work/photos:ro" "$container" -- \
    "$entrypoint" predict runs/check/model photos --output runs/predictions.csv
grep '^photos/report.png,[0-9],' "$work/runs/predictions.csv"

"${run[@]}" --volume "$PWD/scripts:/scripts:ro" "$container" -- python /scripts/check_extras.py
