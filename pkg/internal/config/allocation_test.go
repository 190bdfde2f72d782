package config

import (
	"strings"
	"testing"
)

func TestAllocationIsRefusedWhereItCouldNeverWork(t *testing.T) {
	for text, want := range map[string]string{
		`allocateSubnets: true`:                                                  "needs clusterCIDR",
		`{allocateSubnets: true, clusterCIDR: 10.244.0.0/25}`:                    "is 24, but clusterCIDR 10.244.0.0/25",
		`{allocateSubnets: true, clusterCIDR: [10.244.0.0/16, "fd00::/80"]}`:     "subnetLengthIPv6 is 64, but",
		`{allocateSubnets: true, clusterCIDR: 10.0.0.0/8, subnetLengthIPv4: 15}`: "widestSubnetIPv4 allows no",
	} {
		if err := new(Flags).Check([]byte(text)).Faults.Err(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v", text, err)
		}
	}

	const good = `{allocateSubnets: true, clusterCIDR: [10.244.0.0/24, 10.245.0.0/25, "fd00::/48"]}`
	if err := new(Flags).Check([]byte(good)).Faults.Err(); err != nil {
		t.Error(err)
	}
	withNodesFile := Flags{NodesFile: "nodes.yaml"}
	if err := withNodesFile.Check([]byte(good)).Faults.Err(); err == nil || !strings.Contains(err.Error(), "--nodes-file") {
		t.Errorf("with a nodes file it gives %v", err)
	}
}
