#!/usr/bin/env bash
# Fails if a Go program that was written against a release would no longer compile.
# Usage: apidiff.sh COMMIT...
set -euo pipefail
cd "$(dirname "$0")/.."

export PATH=$PATH:${XDG_CACHE_HOME:-$HOME/.cache}/plait/bin
module=$(go list -m)
apidiff() { command apidiff "$@" 2> >(grep -v '^Ignoring internal package ' >&2); }

for commit; do
	release=$(test/release.sh "$commit")
	if [[ ! -s $release/api ]]; then
		(cd "$release" && apidiff -m -w api.part "$module" && mv api.part api)
	fi
	# Its status does not tell whether it found anything.
	report=$(apidiff -m -incompatible "$release/api" "$module")
	if grep -v -e '^- \./test/' -e "^- package $module/test/" -e '^$' <<<"$report"; then
		echo "these changes break programs that were written against the release $commit" >&2
		exit 1
	fi
	echo "The Go API of the release $commit is whole."
done
