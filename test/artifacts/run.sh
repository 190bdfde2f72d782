#!/usr/bin/env bash
# Tests the release in dist. Arguments go to "go test".
# Usage: VERSION=1.2.3 run.sh [FLAG...]
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ ! -e dist/plait-$VERSION.tgz ]]; then
	echo "dist has no release of the version $VERSION; build it with: make release" >&2
	exit 1
fi
if ((EUID != 0)) || [[ $(uname -m) != x86_64 ]]; then
	echo "this needs root, on an x86-64 machine with apt" >&2
	exit 1
fi

# The hosts have no way out, so the one that builds from source finds the modules in this machine's cache.
go mod download
PLAIT_HOST_ROOT=$(test/artifacts/debian.sh)
export PLAIT_HOST_ROOT
go test -tags artifacts -count=1 -timeout 30m -v ./test/artifacts "$@"
