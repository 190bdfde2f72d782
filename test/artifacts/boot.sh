#!/usr/bin/env bash
# Boots systemd as a container, in the network namespace of a node of the lab, and ends when that has shut down.
# Usage: boot.sh ROOT CGROUP NAME
set -euo pipefail
root=$1
cgroup=$2
name=$3

if [[ ! ${PLAIT_LAB_INSIDE:-} ]]; then
	echo "this is for the tests in test/artifacts to call" >&2
	exit 1
fi
if (($$ != 1)); then
	echo $$ >"$cgroup/cgroup.procs"
	exec unshare --mount --uts --ipc --cgroup --pid --fork --kill-child "$0" "$@"
fi

echo "$name" >/proc/sys/kernel/hostname
cd "$root"

# Of the kernel's settings, the container may change only those of its network namespace.
mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
mount -t sysfs sysfs sys
mount -o remount,bind,ro sys
mount -t cgroup2 cgroup2 sys/fs/cgroup

mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/{net,pts,shm}
cp -a /dev/{null,zero,full,random,urandom,tty} dev/
cp -a /dev/net/tun dev/net/
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx

pivot_root . mnt
umount --lazy /mnt
exec env -i container=plait-lab /usr/bin/setpriv --bounding-set=-sys_module,-sys_time,-sys_rawio,-syslog,-audit_control \
	/usr/lib/systemd/systemd
