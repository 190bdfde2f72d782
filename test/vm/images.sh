#!/usr/bin/env bash
# Builds Plait's image, and saves it with the others that a guest needs. It runs under test/engine/run.sh.
# Usage: images.sh ARCHIVE
set -euo pipefail

make --no-print-directory image IMAGE=plait:dev
docker save --output "$1" plait:dev "$WORKLOAD_IMAGE" "$PAUSE_IMAGE"
