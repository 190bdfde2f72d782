#!/usr/bin/env bash
# Prints the krew manifest for plaitctl's archives.
# Usage: krew.sh VERSION URL ARCHIVE...   URL is that of the directory where the archives will be published.
set -euo pipefail

version=$1
url=$2
shift 2

cat <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: plait
spec:
  version: v$version
  homepage: https://github.com/plait-net/plait
  shortDescription: Inspect and debug the Plait pod network
  description: |
    Shows the state of Plait's agents, traces a packet from pod to pod, and
    names the policy that dropped a connection. It runs its commands in the
    agents' pods, so it needs the right to exec there.
  platforms:
END
for archive; do
	name=${archive##*/}
	platform=${name#"plaitctl-$version-"}
	IFS=-. read -r os arch _ <<<"$platform"
	program=plaitctl
	if [[ $os == windows ]]; then program+=.exe; fi
	sum=$(sha256sum <"$archive")
	cat <<END
    - selector:
        matchLabels: {os: $os, arch: $arch}
      uri: $url/$name
      sha256: "${sum%% *}"
      bin: $program
END
done
