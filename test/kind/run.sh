#!/usr/bin/env bash
# Builds the image from the Dockerfile, and runs a command that tests it on kind.
# With a Docker engine that can pull, it uses the stock images. Otherwise offline/
# starts an engine of its own, and assembles stand-ins for them.
# Usage: run.sh [COMMAND...]   The default runs the tests in this directory, except for conformance and the chart's.
set -euo pipefail
cd "$(dirname "$0")/../.."

export PATH=$PATH:/usr/sbin:/sbin:${XDG_CACHE_HOME:-$HOME/.cache}/plait/bin
export NODE_IMAGE=${NODE_IMAGE:-docker.io/kindest/node:v1.34.3} WORKLOAD_IMAGE=${WORKLOAD_IMAGE:-docker.io/library/busybox:1.36}

if [[ ${1:-} == --prepared ]]; then
	shift
else
	test/tools.sh kind
	if ! docker info >/dev/null 2>&1 || ! docker pull "$NODE_IMAGE" || ! docker pull "$WORKLOAD_IMAGE"; then
		echo "No Docker engine here can pull images, so the test starts one and assembles its own."
		exec test/kind/offline/run.sh "$@"
	fi
fi
make --no-print-directory image IMAGE=plait:dev
if (($#)); then exec "$@"; fi
go test -tags kind -count=1 -timeout 25m -v -skip '^TestConformance$|^TestChart' ./test/kind
