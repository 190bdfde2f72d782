#!/usr/bin/env bash
# Prints the version of this checkout. It is valid as SemVer and as an image's tag; docs/releases.md lists its forms.
# Usage: version.sh [VERSION]   With a version, it only checks that a release may have it.
set -euo pipefail
cd "$(dirname "$0")/../.."

# This is SemVer without "+", which an image's tag cannot hold, and without a second "-", which Debian reads as a revision.
number='(0|[1-9][0-9]*)'
word="($number|[0-9]*[A-Za-z][0-9A-Za-z]*)"
valid="$number\.$number\.$number(-$word(\.$word)*)?"
# The first release has no tag. This is the version of its chart.
first_release=0.1.0

if (($#)); then
	if [[ ! $1 =~ ^$valid$ ]]; then
		echo "a release cannot have the version \"$1\": it must be like 1.2.3 or 1.2.3-rc.1" >&2
		exit 1
	fi
	exit
fi

# Without .git of its own, git would answer for any repository that the source was unpacked in.
if [[ ! -e .git ]] || ! commit=$(git rev-parse --verify HEAD); then
	echo 0.0.0-unknown
	exit
fi
build=g${commit:0:7}
changes=$(git --no-optional-locks status --porcelain)
if [[ $changes ]]; then build+=.dirty; fi

tags=$(git -c versionsort.suffix=- tag --merged HEAD --no-column --sort=version:refname)
tag=$(sed -En "/^v$valid$/p" <<<"$tags" | tail -n 1)
if [[ $tag ]]; then
	last=${tag#v}
	count=$(git rev-list --count "refs/tags/$tag..HEAD")
elif [[ $(git rev-parse --is-shallow-repository) == true ]]; then
	# The last release may lie in the history that is missing.
	echo "0.0.0-shallow.$build"
	exit
else
	last=$first_release
	count=$(git rev-list --count HEAD)
fi

# A build between two releases sorts after the last one, and before any that can come next.
if ((count == 0)) && [[ ! $changes ]]; then
	echo "$last"
elif [[ $last == *-* ]]; then
	echo "$last.dev.$count.$build"
else
	echo "${last%.*}.$((${last##*.} + 1))-0.dev.$count.$build"
fi
