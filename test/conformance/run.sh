#!/usr/bin/env bash
# Runs the conformance suite of ClusterNetworkPolicy on kind. TESTS, a regular expression, picks tests by name.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ ${1:-} != --prepared ]]; then
	# An engine of our own has no way out, so the modules must be here before it starts.
	go -C test/conformance mod download
	exec test/kind/run.sh test/conformance/run.sh --prepared
fi

module=$(go -C test/conformance list -m -f '{{.Dir}}' sigs.k8s.io/network-policy-api)
export POLICY_CRD=$module/config/crd/experimental/policy.networking.k8s.io_clusternetworkpolicies.yaml
SUITE_IMAGE=$(sed -n 's/^ *image: //p' "$module/conformance/base/manifests.yaml" | sort -u)
export SUITE_IMAGE AGNHOST_IMAGE=$SUITE_IMAGE
if ! docker pull "$SUITE_IMAGE"; then
	echo "$SUITE_IMAGE cannot be pulled, so the test builds a stand-in."
	AGNHOST_IMAGE=plait.test/agnhost:1
	test/conformance/agnhost/image.sh "$AGNHOST_IMAGE"
fi
go test -tags kind -count=1 -timeout 55m -v -run '^TestConformance$' ./test/kind
