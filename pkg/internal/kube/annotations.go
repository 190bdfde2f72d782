package kube

import (
	"bytes"
	"encoding/json"
	"strconv"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
)

const (
	flannelPrefix = "flannel.alpha.coreos.com/"
	// longestName bounds the text that another node can have us keep.
	longestName = 20
)

// annotations reads those of one Node. Its slices point into the Node's encoding.
type annotations struct {
	settingsHash, paths []byte
}

func (a *annotations) read(n *cluster.Node, key, value []byte) {
	switch string(key) {
	case api.AnnotationUnderlay:
		n.Underlay = parseAddress(value)
	case api.AnnotationTunnel:
		n.Tunnel = shortName(value)
	case api.AnnotationMTU:
		n.MTU, _ = strconv.Atoi(string(value))
	case api.AnnotationSettings:
		a.settingsHash = value
	case api.AnnotationPaths:
		a.paths = value
	}
	if name, isFlannels := bytes.CutPrefix(key, []byte(flannelPrefix)); isFlannels {
		readFlannel(n, string(name), value)
	}
}

// finish adds what takes more than one annotation.
func (a *annotations) finish(n *cluster.Node) {
	if len(a.paths) > 0 {
		n.Offer = cluster.ParseOffer(string(a.paths), string(a.settingsHash))
	}
	// Operators set some of flannel's annotations before it runs.
	if n.Flannel != nil && n.Flannel.Backend == "" {
		n.Flannel = nil
	}
}

func readFlannel(n *cluster.Node, name string, value []byte) {
	if n.Flannel == nil {
		n.Flannel = &cluster.Flannel{}
	}
	switch name {
	case "backend-type":
		n.Flannel.Backend = shortName(value)
	case "public-ip":
		n.Flannel.IPv4.Address = parseAddress(value)
	case "public-ipv6":
		n.Flannel.IPv6.Address = parseAddress(value)
	case "backend-data":
		readFlannelDevice(&n.Flannel.IPv4, value)
	case "backend-v6-data":
		readFlannelDevice(&n.Flannel.IPv6, value)
	}
}

// readFlannelDevice leaves the fields zero for another backend's data.
func readFlannelDevice(end *cluster.FlannelEnd, value []byte) {
	var data struct {
		VNI     int
		VtepMAC string
	}
	if json.Unmarshal(value, &data) == nil {
		end.VNI = data.VNI
		end.MAC, _ = cluster.ParseMAC(data.VtepMAC)
	}
}

func shortName(text []byte) string { return string(text[:min(len(text), longestName)]) }
