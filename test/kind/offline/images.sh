#!/usr/bin/env bash
# Assembles stand-ins for the Debian, Go, busybox and kind node images.
set -euo pipefail
here=$(dirname "$0")

inputs=$({ echo "$ROOT" && go version && cat go.sum "$here"/{images.sh,node.Dockerfile,node-entrypoint}; } | sha256sum | cut -c1-12)
if docker image inspect "plait.test/made-from:$inputs" >/dev/null 2>&1; then exit; fi
docker image prune --force >/dev/null
work=$(mktemp -d "$PARTS/images.XXXXXX")
trap 'rm -rf "$work"' EXIT
path='ENV PATH=/usr/local/go/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin'

# image NAME PROGRAM... makes an image of programs and the libraries that they load.
image() {
	local name=$1 root program
	root=$(mktemp -d "$work/root.XXXXXX")
	shift
	mkdir -p "$root"/{usr/local/bin,tmp,lib64}
	cp -L /lib64/ld-linux-x86-64.so.2 "$root/lib64/" # conda-forge's builds name it though they are static
	for program; do
		cp -L "$program" "$root/usr/local/bin/"
		{ ldd "$program" 2>/dev/null || true; } | awk '$3 ~ /^\// {print $3}' | xargs -r cp -L --parents -t "$root"
	done
	if [[ $1 == */busybox ]]; then
		for program in $("$1" --list); do [[ $program == busybox ]] || ln -s busybox "$root/usr/local/bin/$program"; done
	fi
	tar -C "$root" -c . | docker import --change "$path" --change "CMD [\"$(basename "$1")\"]" - "$name" >/dev/null
	rm -rf "$root"
}

echo "Assembling the base images."
docker import --change "$path" "$ROOT" "$BASE_IMAGE" >/dev/null
image "$WORKLOAD_IMAGE" "$PARTS/docker/bin/busybox"
mkdir -p "$work/go"
cp -rL "$(go env GOROOT)" "$work/go/toolchain"
GOPROXY=file://$(go env GOMODCACHE)/cache/download GOMODCACHE=$work/go/modules GOFLAGS=-modcacherw go mod download
docker build --quiet --tag "$BUILD_IMAGE" --file - "$work/go" >/dev/null <<END
FROM $BASE_IMAGE
COPY toolchain /usr/local/go
COPY modules/cache/download /modules
ENV GOPROXY=file:///modules GOTOOLCHAIN=local
END

echo "Assembling the node image."
node=$work/node
mkdir -p "$node"/{kind/images,kind/manifests,usr/bin,usr/local/bin}
cp -r --no-preserve=mode "$KIND_SOURCE/images/base/files/." "$node/"
cp -L "$(command -v kubeadm)" "$(command -v kubelet)" "$(command -v kubectl)" "$node/usr/bin/"
cp "$here/node-entrypoint" "$node/usr/local/bin/"
echo -n "${NODE_IMAGE##*:}" >"$node/kind/version"
printf '%s\n' 'apiVersion: storage.k8s.io/v1' 'kind: StorageClass' 'metadata: {name: standard}' 'provisioner: kubernetes.io/no-provisioner' \
	>"$node/kind/manifests/default-storage.yaml"

echo '#include <unistd.h>
#include <signal.h>
int main(void) { signal(SIGTERM, _exit); for (;;) pause(); }' | gcc -static -O -x c -o "$work/pause" -
names=("$(sed -n 's/.*sandbox_image = "\(.*\)"/\1/p' "$node/etc/containerd/config.toml")")
image "${names[0]}" "$work/pause"
for name in $(kubeadm config images list --kubernetes-version "${NODE_IMAGE##*:}"); do
	case $name in
	*/kube-proxy:*) image "$name" "$(command -v kube-proxy)" "$(command -v nft)" ;;
	*/kube-*) image "$name" "$(command -v "$(basename "${name%:*}")")" ;;
	*/etcd:*) image "$name" "$(command -v etcd)" ;;
	*) continue ;;
	esac
	names+=("$name")
done
docker save --output "$node/kind/images/control-plane.tar" $(printf '%s\n' "${names[@]}" | grep -v -e pause -e kube-proxy)
docker save --output "$node/kind/images/all-nodes.tar" $(printf '%s\n' "${names[@]}" | grep -e pause -e kube-proxy)
docker build --quiet --build-arg BASE_IMAGE --tag "$NODE_IMAGE" --file "$here/node.Dockerfile" "$node" >/dev/null
docker tag "$WORKLOAD_IMAGE" "plait.test/made-from:$inputs"
