#!/usr/bin/env bash
# Assembles stand-ins for the Debian, Go, busybox and pause images.
set -euo pipefail
here=$(dirname "$0")

inputs=$({ echo "$BASE_ROOT" && go version && cat go.sum "$here"/{base-images.sh,image.sh}; } | sha256sum | cut -c1-12)
if docker image inspect "plait.test/made-from:$inputs" >/dev/null 2>&1; then exit; fi
docker image prune --force >/dev/null
work=$(mktemp -d "$PARTS/images.XXXXXX")
trap 'rm -rf "$work"' EXIT

echo "Assembling the base images."
docker import --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' "$BASE_ROOT" "$BASE_IMAGE" >/dev/null
"$here/image.sh" "$WORKLOAD_IMAGE" "$PARTS/docker/bin/busybox"

echo '#include <unistd.h>
#include <signal.h>
int main(void) { signal(SIGTERM, _exit); for (;;) pause(); }' | gcc -static -O -x c -o "$work/pause" -
"$here/image.sh" "$PAUSE_IMAGE" "$work/pause"

mkdir -p "$work/go"
cp -rL "$(go env GOROOT)" "$work/go/toolchain"
GOPROXY=file://$(go env GOMODCACHE)/cache/download GOMODCACHE=$work/go/modules GOFLAGS=-modcacherw go mod download
docker build --quiet --tag "$BUILD_IMAGE" --file - "$work/go" >/dev/null <<END
FROM $BASE_IMAGE
COPY toolchain /usr/local/go
COPY modules/cache/download /modules
ENV PATH=/usr/local/go/bin:\$PATH GOPROXY=file:///modules GOTOOLCHAIN=local
END
docker tag "$WORKLOAD_IMAGE" "plait.test/made-from:$inputs"
