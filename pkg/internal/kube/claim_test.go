package kube

import (
	"encoding/json"
	"slices"
	"testing"
)

// Without the version, a write that was held up on its way could take subnets whose claim has been withdrawn since.
func TestSubnetPatchAppliesOnlyToTheVersionThatWasRead(t *testing.T) {
	const want = `{"metadata":{"resourceVersion":"7","annotations":{"plait-net.github.io/subnet-claim":null}}}`
	if body, err := json.Marshal(patchWithoutClaim(Holder{Version: "7"})); string(body) != want {
		t.Errorf("the patch is %s: %v", body, err)
	}
}

func FuzzClaim(f *testing.F) {
	f.Add("10.244.1.0/24,fd00:244:0:1::/64")
	f.Add("10.244.1.7/24")
	f.Add("10.0.0.0/24,10.0.1.0/24,10.0.2.0/24")
	f.Fuzz(func(t *testing.T, text string) {
		claim := parseClaim(text)
		if len(claim) > 2 || !slices.Equal(claim, parseClaim(formatClaim(claim))) {
			t.Errorf("%q reads as %v", text, claim)
		}
		for _, subnet := range claim {
			if subnet != subnet.Masked() {
				t.Errorf("%q reads as %v, which has host bits", text, claim)
			}
		}
	})
}
