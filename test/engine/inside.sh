#!/usr/bin/env bash
# Runs inside the namespaces that run.sh makes: starts Docker, and then the command.
set -euo pipefail
here=$(dirname "$0")
if (($$ != 1)); then
	echo "this is for run.sh to call" >&2
	exit 1
fi

ip link set lo up
hierarchies=$(cut -d: -f2 /proc/self/cgroup)
mount -t sysfs sysfs /sys 2>/dev/null || true
if [[ $hierarchies ]]; then
	mount -t tmpfs tmpfs /sys/fs/cgroup
	for controllers in $hierarchies; do
		mkdir "/sys/fs/cgroup/${controllers#name=}"
		mount -t cgroup -o "$([[ $controllers != name=* ]] || echo none,)$controllers" cgroup "/sys/fs/cgroup/${controllers#name=}"
	done
else
	mount -t cgroup2 cgroup2 /sys/fs/cgroup
fi
mount -t tmpfs tmpfs /run
for dir in /etc /usr/lib /opt; do # Docker writes into these
	mkdir -p /run/overlays$dir/{upper,work}
	mount -t overlay -o "lowerdir=$dir,upperdir=/run/overlays$dir/upper,workdir=/run/overlays$dir/work" overlay $dir
done
rm -f /etc/resolv.conf /etc/docker/daemon.json
echo 'nameserver 127.0.0.1' >/etc/resolv.conf
for dir in /proc/sys/{kernel,vm,fs}; do mount --bind -o ro "$dir" "$dir"; done
mount --make-rshared /

# Docker 20.10 asks for every capability for a privileged container, even those that we lack.
cat >/run/runc-with-our-capabilities <<END
#!/bin/bash
for argument; do
	case \${previous:-} in
	--bundle) sed -i 's/"CAP_SYS_RESOURCE",//g' "\$argument/config.json" ;;
	--process) sed -i 's/"CAP_SYS_RESOURCE",//g' "\$argument" ;;
	esac
	previous=\$argument
done
exec $(command -v runc) "\$@"
END
chmod +x /run/runc-with-our-capabilities

unset DOCKER_HOST DOCKER_CONTEXT {http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY
export DOCKER_CONFIG=/run/docker-config DOCKER_BUILDKIT=1 GOPROXY=off
dockerd --data-root "$PARTS/data" --dns 127.0.0.1 --exec-opt native.cgroupdriver=cgroupfs \
	--add-runtime ours=/run/runc-with-our-capabilities --default-runtime ours >"$PARTS/dockerd.log" 2>&1 &
for _ in {1..300}; do docker info >/dev/null 2>&1 && break || sleep 0.1; done
docker info >/dev/null || { tail "$PARTS/dockerd.log" && exit 1; }
docker ps -aq | xargs -r docker rm -fv >/dev/null

export BASE_IMAGE=plait.test/debian BUILD_IMAGE=plait.test/golang WORKLOAD_IMAGE=plait.test/busybox:1
export PAUSE_IMAGE=plait.test/pause:1
"$here/base-images.sh"
"$@"
