#!/usr/bin/env bash
# Runs the kind tests where no image can be pulled: gathers the parts of a node from apt,
# conda-forge and the Go proxy, and then goes on beside an engine of its own.
# Usage: run.sh [COMMAND...]   The command is for ../run.sh.
set -euo pipefail
cd "$(dirname "$0")/../../.."

if [[ ${1:-} == --inside ]]; then
	export NODE_IMAGE=plait.test/node:v1.34.3 KIND_PATCH=$PWD/test/kind/offline/cluster.yaml
	export KIND_PATCH_WITHOUT_PROXY=$PWD/test/kind/offline/cluster-without-proxy.yaml
	test/kind/offline/images.sh
	if [[ ${OLD_RELEASE:-} ]]; then
		export OLD_BASE_IMAGE=plait.test/old-debian OLD_BUILD_IMAGE=plait.test/old-golang
		test/kind/offline/old-images.sh
	fi
	exec test/kind/run.sh --prepared "${@:2}"
fi

if ((EUID != 0)); then
	echo "starting a Docker engine needs root: run this with sudo, or give your user an engine that can pull" >&2
	exit 1
fi
test/tools.sh kind-offline new-etcd
export PATH=${XDG_CACHE_HOME:-$HOME/.cache}/plait/new-etcd:$PATH
NODE_ROOT=$(test/engine/debian-root.sh test/kind/offline/node.Dockerfile)
KIND_SOURCE=$(cd / && go mod download -json "sigs.k8s.io/kind@$(kind version | cut -d' ' -f2)" | sed -n 's/.*"Dir": "\(.*\)",/\1/p')
export NODE_ROOT KIND_SOURCE
if [[ ${OLD_RELEASE:-} ]]; then
	OLD_ROOT=$(test/engine/debian-root.sh "$OLD_RELEASE/Dockerfile")
	export OLD_ROOT
	go -C "$OLD_RELEASE" mod download
fi
exec test/engine/run.sh test/kind/offline/run.sh --inside "$@"
