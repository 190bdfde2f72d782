#!/usr/bin/env bash
# Prints the directory of a release, with its source, and with its programs in bin.
# The first call takes the release from this repository's history, and builds it.
# Usage: release.sh COMMIT
set -euo pipefail
cd "$(dirname "$0")/.."

commit=$1
dir=${XDG_CACHE_HOME:-$HOME/.cache}/plait/releases/$commit
if [[ ! -d $dir ]]; then
	if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
		echo "the release $commit is not in this clone; get the whole history with: git fetch --unshallow" >&2
		exit 1
	fi
	echo "Building the release $commit into $dir." >&2
	mkdir -p "${dir%/*}"
	work=$(mktemp -d "$dir.XXXXXX")
	trap 'rm -rf "$work"' EXIT
	git archive "$commit" | tar -x -C "$work"
	GOFLAGS=-buildvcs=false make --no-print-directory -s -C "$work" build VERSION="$commit" >&2
	chmod 755 "$work"
	mv "$work" "$dir"
fi
echo "$dir"
