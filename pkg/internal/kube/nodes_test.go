package kube

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
)

// expected is what the agent should make of a Node that the official decoder has read.
func expected(o *corev1.Node) (n node) {
	n.Name = o.Name
	if !o.CreationTimestamp.IsZero() {
		n.Created = o.CreationTimestamp.Unix()
	}
	for _, text := range append([]string{o.Spec.PodCIDR}, o.Spec.PodCIDRs...) {
		if p, err := netip.ParsePrefix(text); err == nil {
			n.Subnets = append(n.Subnets, p.Masked())
		}
	}
	slices.SortFunc(n.Subnets, netip.Prefix.Compare)
	n.Subnets = slices.Compact(n.Subnets)
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, a := range o.Status.Addresses {
			if addr := parseAddress([]byte(a.Address)); a.Type == kind && addr.IsValid() && !slices.Contains(n.Addresses, addr) {
				n.Addresses = append(n.Addresses, addr)
			}
		}
	}
	if n.Underlay = parseAddress([]byte(o.Annotations[api.AnnotationUnderlay])); !n.Underlay.IsValid() && len(n.Addresses) > 0 {
		n.Underlay = n.Addresses[0]
	}
	system, labelled := o.Labels[corev1.LabelOSStable]
	n.otherOS = labelled && system != "linux"
	tunnel := o.Annotations[api.AnnotationTunnel]
	n.Tunnel = tunnel[:min(len(tunnel), 20)]
	n.MTU, _ = strconv.Atoi(o.Annotations[api.AnnotationMTU])
	n.Offer = cluster.ParseOffer(o.Annotations[api.AnnotationPaths], o.Annotations[api.AnnotationSettings])
	n.Flannel = expectedFlannel(o.Annotations)
	n.self = &Self{UID: string(o.UID), Labels: map[string]string{}, Annotations: map[string]string{}}
	n.self.HasSubnet = len(n.Subnets) > 0
	maps.Copy(n.self.Labels, o.Labels)
	maps.Copy(n.self.Annotations, o.Annotations)
	maps.DeleteFunc(n.self.Annotations, func(key, _ string) bool { return !strings.HasPrefix(key, api.AnnotationPrefix) })
	for _, c := range o.Status.Conditions {
		if c.Type == corev1.NodeNetworkUnavailable {
			n.self.NetworkAvailable = c.Status == corev1.ConditionFalse
		}
	}
	return n
}

func expectedFlannel(all map[string]string) *cluster.Flannel {
	get := func(name string) string { return all["flannel.alpha.coreos.com/"+name] }
	end := func(addressName, dataName string) cluster.FlannelEnd {
		end := cluster.FlannelEnd{Address: parseAddress([]byte(get(addressName)))}
		var data struct {
			VNI     int
			VtepMAC string
		}
		if json.Unmarshal([]byte(get(dataName)), &data) == nil {
			end.VNI = data.VNI
			end.MAC, _ = cluster.ParseMAC(data.VtepMAC)
		}
		return end
	}
	backend := get("backend-type")
	if backend == "" {
		return nil
	}
	return &cluster.Flannel{
		Backend: backend[:min(len(backend), 20)],
		IPv4:    end("public-ip", "backend-data"),
		IPv6:    end("public-ipv6", "backend-v6-data"),
	}
}

func mustAgree(t *testing.T, o *corev1.Node) {
	t.Helper()
	raw, err := o.Marshal()
	var d decoder
	if got, want := decodeNode(&d, raw, o.Name), expected(o); err != nil || d.err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("read %+v %+v in place of %+v %+v: %v", got, got.self, want, want.self, errors.Join(err, d.err))
	}
}

func randomNode(random *rand.Rand) *corev1.Node {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	address := func() string {
		return pick("192.0.2.1", "192.0.2.2", "2001:db8::1", "::ffff:192.0.2.3", "host.example", "")
	}
	o := &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: fmt.Sprint("n", random.Int()), UID: types.UID(pick("a", "")),
		CreationTimestamp: metav1.NewTime(time.Unix(random.Int64N(1<<32), 0)),
		Labels:            map[string]string{pick("a", corev1.LabelOSStable): pick("", "linux", "windows")},
		Annotations: map[string]string{
			pick(api.AnnotationUnderlay, api.AnnotationTunnel, "other"): address(),
			api.AnnotationMTU: pick("1450", ""),
		},
	}}
	device := func() string {
		return pick(`{"VNI":1,"VtepMAC":"02:00:00:00:00:01"}`, `{"VNI":4096,"VtepMAC":"junk"}`, `{"VNI":"1"}`, "null", "")
	}
	for _, optional := range []struct{ key, value string }{
		{api.AnnotationSettings, pick("abc", "abd")},
		{api.AnnotationPaths, pick("settings=abc receives=gre,vxlan sends=gre", "settings= mac=02:00:00:00:00:02", "junk")},
		{flannelPrefix + "backend-type", pick("vxlan", "host-gw", "", strings.Repeat("x", 30))},
		{flannelPrefix + "public-ip", address()},
		{flannelPrefix + "public-ipv6", address()},
		{flannelPrefix + "public-ip-overwrite", address()},
		{flannelPrefix + "backend-data", device()},
		{flannelPrefix + "backend-v6-data", device()},
	} {
		if random.IntN(3) > 0 {
			o.Annotations[optional.key] = optional.value
		}
	}
	for range random.IntN(3) {
		o.Spec.PodCIDRs = append(o.Spec.PodCIDRs, pick("10.1.0.0/24", "10.1.0.9/24", "fd00::/64", "junk"))
		o.Spec.PodCIDR = o.Spec.PodCIDRs[0]
	}
	for range random.IntN(6) {
		kind := corev1.NodeAddressType(pick("InternalIP", "ExternalIP", "Hostname"))
		o.Status.Addresses = append(o.Status.Addresses, corev1.NodeAddress{Type: kind, Address: address()})
		o.Status.Conditions = append(o.Status.Conditions, corev1.NodeCondition{
			Type:   corev1.NodeConditionType(pick("Ready", "NetworkUnavailable")),
			Status: corev1.ConditionStatus(pick("True", "False")),
		})
		image := corev1.ContainerImage{Names: []string{strings.Repeat("x", random.IntN(300))}, SizeBytes: random.Int64()}
		o.Status.Images = append(o.Status.Images, image)
	}
	return o
}

func TestNodeDecoderAgreesWithTheOfficialOne(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 5000 {
		mustAgree(t, randomNode(random))
	}
}

func FuzzDecodeNode(f *testing.F) {
	for seed := range uint64(4) {
		raw, _ := randomNode(rand.New(rand.NewPCG(seed, 0))).Marshal()
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		decodeHolder(new(decoder), raw)
		// A server sends only what the official encoder writes.
		if o := new(corev1.Node); o.Unmarshal(raw) == nil {
			mustAgree(t, o)
		}
	})
}

func encodedList(count int) []byte {
	random, nodes := rand.New(rand.NewPCG(1, 0)), corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}}
	for range count {
		nodes.Items = append(nodes.Items, *randomNode(random))
	}
	raw, _ := nodes.Marshal()
	envelope, _ := (&runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: "v1", Kind: "NodeList"}, Raw: raw}).Marshal()
	return append([]byte(magic), envelope...)
}

// A list that ends early and passed for whole would take peers out of the switch.
func TestListThatIsCutShortIsNeverTakenForWhole(t *testing.T) {
	whole := encodedList(3)
	for n := range len(whole) + 1 {
		items := 0
		err := readList(bytes.NewReader(whole[:n]), func(number protowire.Number, _ []byte) error {
			items += int(number) - 1
			return nil
		})
		if err == nil && items != 3 || errors.Is(err, io.EOF) || n == len(whole) && err != nil {
			t.Errorf("%d of %d bytes give %d items and %v", n, len(whole), items, err)
		}
	}
}

func FuzzReadList(f *testing.F) {
	f.Add(encodedList(2))
	f.Fuzz(func(t *testing.T, stream []byte) {
		read := 0
		_ = readList(bytes.NewReader(stream), func(_ protowire.Number, b []byte) error { read += len(b); return nil })
		if read > len(stream) {
			t.Fatalf("read %d bytes out of %d", read, len(stream))
		}
	})
}

func TestWhatTheDecoderSkipsCostsNoAllocation(t *testing.T) {
	o := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "east"}}
	o.Spec = corev1.NodeSpec{PodCIDR: "10.1.0.0/24", PodCIDRs: []string{"10.1.0.0/24"}}
	o.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.1"}}
	allocations := func() float64 {
		raw, _ := o.Marshal()
		return testing.AllocsPerRun(10, func() { decodeNode(new(decoder), raw, "west") })
	}
	bare := allocations()
	o.Labels, o.Annotations = map[string]string{"zone": "north"}, map[string]string{"other": "text"}
	o.Status.Images = slices.Repeat([]corev1.ContainerImage{{Names: []string{"one", "two"}}}, 50)
	if full := allocations(); full != bare || bare > 8 {
		t.Errorf("a bare Node takes %v allocations, and one with images and labels %v", bare, full)
	}
}
