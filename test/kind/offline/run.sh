#!/usr/bin/env bash
# Runs the kind tests where no image can be pulled: gathers their parts from apt,
# conda-forge and the Go proxy, and then goes on in namespaces with no way out.
set -euo pipefail
cd "$(dirname "$0")/../../.."

if ((EUID != 0)); then
	echo "starting a Docker engine needs root: run this with sudo, or give your user an engine that can pull" >&2
	exit 1
fi
cache=${XDG_CACHE_HOME:-$HOME/.cache}/plait
export PARTS=$cache/kind-offline
mkdir -p "$PARTS"
test/tools.sh kind-offline new-etcd
test/unpack.sh --alone "$PARTS/docker" docker.io tini containerd runc busybox-static
export PATH=$cache/new-etcd:$PARTS/docker/usr/bin:$PARTS/docker/usr/sbin:$PATH

# The root holds the packages that the two Dockerfiles install, downloaded and not yet installed.
packages=$(sed -n 's/^ARG PACKAGES="\(.*\)"/\1/p' Dockerfile test/kind/offline/node.Dockerfile | xargs)
export ROOT=$PARTS/debian-$(sha256sum <<<"$packages" | cut -c1-12).tar
if [[ ! -e $ROOT ]]; then
	echo "Making a Debian root."
	mmdebstrap --quiet --mode=root --variant=minbase --format=tar --skip=cleanup/apt \
		--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='force-unsafe-io' --aptopt='Acquire::Retries "0"' \
		--customize-hook="APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG apt-get install -qq --download-only --no-install-recommends $packages" \
		bookworm "$ROOT.part"
	mv "$ROOT.part" "$ROOT"
fi

KIND_SOURCE=$(cd / && go mod download -json "sigs.k8s.io/kind@$(kind version | cut -d' ' -f2)" | sed -n 's/.*"Dir": "\(.*\)",/\1/p')
export KIND_SOURCE
go mod download

# Each hierarchy gets a group below our own, so that the nodes stay under our limits.
groups=()
while IFS=: read -r _ controllers path; do
	parent=/sys/fs/cgroup/${controllers#name=}$path
	[[ $controllers || -e /sys/fs/cgroup/cgroup.controllers ]] || continue
	group=${parent%/}/plait-kind-$$
	mkdir "$group"
	groups+=("$group")
	if [[ $controllers == cpuset ]]; then cp "$parent"/cpuset.{cpus,mems} "$group/"; fi
done </proc/self/cgroup
remove_groups() {
	for _ in {1..50}; do
		find "${groups[@]}" -depth -type d -delete 2>/dev/null || true
		ls -d "${groups[@]}" 2>/dev/null | grep -q . || break
		sleep 0.2
	done
}
trap remove_groups EXIT
(
	for group in "${groups[@]}"; do echo $BASHPID >"$group/cgroup.procs"; done
	exec unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc test/kind/offline/engine.sh
)
