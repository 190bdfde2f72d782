#!/usr/bin/env bash
# Assembles a stand-in for kind's node image.
set -euo pipefail
here=$(dirname "$0")
image=$here/../../engine/image.sh

inputs=$({ echo "$NODE_ROOT" && cat "$image" "$here"/{images.sh,node.Dockerfile,node-entrypoint}; } | sha256sum | cut -c1-12)
if docker image inspect "plait.test/node-made-from:$inputs" >/dev/null 2>&1; then exit; fi
work=$(mktemp -d "$PARTS/images.XXXXXX")
trap 'rm -rf "$work"' EXIT

echo "Assembling the node image."
node=$work/node
mkdir -p "$node"/{kind/images,kind/manifests,usr/bin,usr/local/bin}
cp -r --no-preserve=mode "$KIND_SOURCE/images/base/files/." "$node/"
cp -L "$(command -v kubeadm)" "$(command -v kubelet)" "$(command -v kubectl)" "$node/usr/bin/"
cp "$here/node-entrypoint" "$node/usr/local/bin/"
echo -n "${NODE_IMAGE##*:}" >"$node/kind/version"
printf '%s\n' 'apiVersion: storage.k8s.io/v1' 'kind: StorageClass' 'metadata: {name: standard}' 'provisioner: kubernetes.io/no-provisioner' \
	>"$node/kind/manifests/default-storage.yaml"

names=("$(sed -n 's/.*sandbox_image = "\(.*\)"/\1/p' "$node/etc/containerd/config.toml")")
docker tag "$PAUSE_IMAGE" "${names[0]}"
for name in $(kubeadm config images list --kubernetes-version "${NODE_IMAGE##*:}"); do
	case $name in
	*/kube-proxy:*) "$image" "$name" "$(command -v kube-proxy)" "$(command -v nft)" ;;
	*/kube-*) "$image" "$name" "$(command -v "$(basename "${name%:*}")")" ;;
	*/etcd:*) "$image" "$name" "$(command -v etcd)" ;;
	*) continue ;;
	esac
	names+=("$name")
done
docker save --output "$node/kind/images/control-plane.tar" $(printf '%s\n' "${names[@]}" | grep -v -e pause -e kube-proxy)
docker save --output "$node/kind/images/all-nodes.tar" $(printf '%s\n' "${names[@]}" | grep -e pause -e kube-proxy)
docker import "$NODE_ROOT" plait.test/node-base >/dev/null
docker build --quiet --build-arg BASE_IMAGE=plait.test/node-base --tag "$NODE_IMAGE" --file "$here/node.Dockerfile" "$node" >/dev/null
docker tag "$WORKLOAD_IMAGE" "plait.test/node-made-from:$inputs"
