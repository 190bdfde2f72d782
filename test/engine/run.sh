#!/usr/bin/env bash
# Runs a command beside a Docker engine of its own, in namespaces with no way out. The engine
# cannot pull, so it has stand-ins, made from apt and the Go proxy, for the images that the
# Dockerfile and the tests start from: $BASE_IMAGE, $BUILD_IMAGE, $WORKLOAD_IMAGE and $PAUSE_IMAGE.
# Usage: run.sh COMMAND...
set -euo pipefail
cd "$(dirname "$0")/../.."

if ((EUID != 0)); then
	echo "starting a Docker engine needs root: run this with sudo" >&2
	exit 1
fi
export PARTS=${XDG_CACHE_HOME:-$HOME/.cache}/plait/engine
mkdir -p "$PARTS"
# Two engines cannot share the stored images, so a second run waits here.
exec {lock}>"$PARTS/lock"
flock "$lock"

test/unpack.sh --alone "$PARTS/docker" docker.io tini containerd runc busybox-static
export PATH=$PARTS/docker/usr/bin:$PARTS/docker/usr/sbin:$PATH
BASE_ROOT=$(test/engine/debian-root.sh Dockerfile)
export BASE_ROOT
go mod download

# Each hierarchy gets a group below our own, so that the containers stay under our limits.
groups=()
while IFS=: read -r _ controllers path; do
	parent=/sys/fs/cgroup/${controllers#name=}$path
	[[ $controllers || -e /sys/fs/cgroup/cgroup.controllers ]] || continue
	group=${parent%/}/plait-engine-$$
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
	exec unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc test/engine/inside.sh "$@"
)
