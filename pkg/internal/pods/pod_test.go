package pods

import (
	"errors"
	"math"
	"net/netip"
	"strings"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/podname"
)

// Running pods carry these across an upgrade, so they can never change.
func TestStoredNamesAndAliasesKeepTheirForm(t *testing.T) {
	link := api.Attachment{ContainerID: "abc", IfName: "eth0"}.Link()
	const alias = "mtu=1450 addrs=10.244.1.2,fd00::2 pod=shop/web"
	pod, ok := FromAlias(link, alias+" later=field")
	if link != "plait538f587a23" || !ok || pod.alias() != alias || linkOf(pod.holder) != link {
		t.Errorf("link %s with the alias %q reads as %+v", link, alias, pod)
	}
}

func TestAliasHoldsBandwidthLimitsAndOutlivesDamageToThem(t *testing.T) {
	const plain = "mtu=1450 addrs=10.244.1.2 pod=shop/web"
	pod, ok := FromAlias("plait0123456789", plain+" kbps=2000,0")
	if !ok || pod.Bandwidth != (api.Bandwidth{IngressKbps: 2000}) || pod.alias() != plain+" kbps=2000,0" {
		t.Errorf("the alias reads as %+v", pod)
	}
	for _, damaged := range []string{"", "1", "1,x", "-1,1", "4294967296,1"} {
		pod, ok := FromAlias("plait0123456789", plain+" kbps="+damaged)
		if !ok || pod.alias() != plain {
			t.Errorf("kbps=%s reads as %+v", damaged, pod)
		}
	}
}

func TestLongestAliasFitsTheKernelsLimit(t *testing.T) {
	namespace, name := strings.Repeat("n", 63), strings.Repeat("p", 252)
	pod := Pod{MTU: 65000, Name: podname.Of(namespace, name+"a"), Addresses: []netip.Addr{
		netip.MustParseAddr("100.100.100.100"), netip.MustParseAddr("fd00:1111:2222:3333:4444:5555:6666:7777"),
	}}
	if len(pod.alias()) > 255 || pod.Name == podname.Of(namespace, name+"b") {
		t.Errorf("%q is too long, or stands for two pods", pod.alias())
	}
	pod.Bandwidth = api.Bandwidth{IngressKbps: math.MaxUint32, EgressKbps: math.MaxUint32}
	if err := pod.checkAlias(); !errors.Is(err, ErrNameTooLong) {
		t.Errorf("%q gives %v", pod.alias(), err)
	}
	pod.Name = pod.Name[:152]
	if err := pod.checkAlias(); err != nil {
		t.Error(err)
	}
}

func FuzzAlias(f *testing.F) {
	f.Add("mtu=1450 addrs=10.244.1.2,fd00::2 pod=shop/web")
	f.Add("mtu=1450 addrs=10.244.1.2 pod= kbps=2000,500")
	f.Fuzz(func(t *testing.T, alias string) {
		if pod, ok := FromAlias("plait0123456789", alias); ok {
			if again, ok := FromAlias(pod.Link, pod.alias()); !ok || again.alias() != pod.alias() {
				t.Fatalf("%q reads as %+v, and then as %+v", alias, pod, again)
			}
		}
	})
}
