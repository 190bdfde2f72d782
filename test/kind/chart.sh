#!/usr/bin/env bash
# Tests the packaged chart and the image's archive on kind, with an upgrade from an old release's chart and image.
# Usage: [TESTS=REGEXP] chart.sh COMMIT
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ $1 != --inside ]]; then
	test/tools.sh helm
	OLD_RELEASE=$(test/release.sh "$1")
	export OLD_RELEASE
	exec test/kind/run.sh test/kind/chart.sh --inside
fi

make --no-print-directory -C "$OLD_RELEASE" image IMAGE=plait:old VERSION=old \
	BASE_IMAGE="${OLD_BASE_IMAGE:-}" BUILD_IMAGE="${OLD_BUILD_IMAGE:-}"
VERSION=$(deploy/release/version.sh)
export VERSION
make --no-print-directory release ONLY=image,chart IMAGE_REPOSITORY=plait
go test -tags kind -count=1 -timeout 40m -v -run "${TESTS:-^TestChart}" ./test/kind
