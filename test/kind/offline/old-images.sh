#!/usr/bin/env bash
# Assembles stand-ins for the Debian and Go images that the Dockerfile of $OLD_RELEASE starts from.
set -euo pipefail

inputs=$({ echo "$OLD_ROOT" && go version && cat "$OLD_RELEASE/go.sum" "$0"; } | sha256sum | cut -c1-12)
if docker image inspect "plait.test/old-made-from:$inputs" >/dev/null 2>&1; then exit; fi
work=$(mktemp -d "$PARTS/images.XXXXXX")
trap 'rm -rf "$work"' EXIT

echo "Assembling the base images of the old release."
docker import --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' "$OLD_ROOT" "$OLD_BASE_IMAGE" >/dev/null
GOPROXY=file://$(go env GOMODCACHE)/cache/download GOMODCACHE=$work GOFLAGS=-modcacherw go -C "$OLD_RELEASE" mod download
docker build --quiet --tag "$OLD_BUILD_IMAGE" --file - "$work/cache" >/dev/null <<END
FROM $BUILD_IMAGE
COPY download /modules
END
docker tag "$WORKLOAD_IMAGE" "plait.test/old-made-from:$inputs"
