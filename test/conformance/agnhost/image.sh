#!/usr/bin/env bash
# Makes an image of the stand-in and this machine's bash, at the paths where the suite calls them.
# Usage: image.sh NAME
set -euo pipefail
cd "$(dirname "$0")"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
go test .
CGO_ENABLED=0 go build -ldflags '-s -w' -o "$work/agnhost" .
PARTS=$work ../../engine/image.sh plait.test/bash "$BASH"
docker build --quiet --tag "$1" --file - "$work" >/dev/null <<END
FROM plait.test/bash
COPY --from=plait.test/bash /usr/local/bin/bash /bin/bash
COPY agnhost /agnhost
ENTRYPOINT ["/agnhost"]
CMD ["pause"]
END
