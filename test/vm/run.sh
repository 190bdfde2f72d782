#!/usr/bin/env bash
# Builds the image from the Dockerfile, puts it on the disk of a Debian 13 node, and runs the
# tests in this directory on two such nodes in QEMU. Arguments go to "go test".
set -euo pipefail
cd "$(dirname "$0")/../.."

if ((EUID != 0)) || [[ $(uname -m) != x86_64 ]]; then
	echo "this needs root, on an x86-64 machine with Debian" >&2
	exit 1
fi
cache=${XDG_CACHE_HOME:-$HOME/.cache}/plait
export PATH=$PATH:/usr/sbin:/sbin:$cache/bin
test/tools.sh api vm kind kind-offline

debian=$(test/vm/debian.sh)
# The disk is made of hard links to Debian's files, so it is put together beside them.
PLAIT_VM_DIR=$(mktemp -d "$cache/vm/run.XXXXXX")
export PLAIT_VM_DIR
trap 'rm -rf "$PLAIT_VM_DIR"' EXIT

test/engine/run.sh test/vm/images.sh "$PLAIT_VM_DIR/images.tar"
test/vm/disk.sh "$debian" "$PLAIT_VM_DIR"
CGO_ENABLED=0 go build -o "$PLAIT_VM_DIR/" ./cmd/plaitctl
go test -tags vm -count=1 -timeout 90m -v ./test/vm "$@"
