package kube

import (
	"fmt"
	"unique"

	"github.com/plait-net/plait/pkg/internal/podname"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// annotationMirror has the id under which a static pod runs. That is not the id of its mirror in the API.
const annotationMirror = "kubernetes.io/config.mirror"

// metadata is the part of an object's that policies need.
type metadata struct {
	namespace, name, uid string
	generation           uint64
	labels               policy.Labels
	created              int64
	leaving              bool
	isMirror             bool
	mirrorUID            string
}

func decodeMetadata(d *decoder, b []byte) (m metadata) {
	var labels []string
	for number, value := range d.fields(b) {
		switch number {
		case metaName:
			m.name = string(value)
		case metaNamespace:
			m.namespace = shared(value)
		case metaUID:
			m.uid = string(value)
		case metaGeneration:
			m.generation = varint(value)
		case metaCreationTimestamp:
			m.created = d.seconds(value)
		case metaDeletionTimestamp:
			m.leaving = true
		case metaLabels:
			key, value := d.pair(value)
			labels = append(labels, string(key)+"="+string(value))
		case metaAnnotations:
			if key, value := d.pair(value); string(key) == annotationMirror {
				m.mirrorUID = string(value)
				m.isMirror = true
			}
		}
	}
	m.labels = policy.MakeLabels(labels)
	return m
}

// shared returns the one copy of a text that many objects have.
func shared(text []byte) string { return unique.Make(string(text)).Value() }

func decodePolicy(d *decoder, b []byte) *policy.Policy {
	meta, spec := d.pair(b)
	m := decodeMetadata(d, meta)
	return policy.Decode(m.namespace, m.name, fmt.Sprint(m.uid, "/", m.generation), spec)
}

func decodeNamespace(d *decoder, b []byte) policy.Namespace {
	meta, _ := d.pair(b)
	m := decodeMetadata(d, meta)
	return policy.Namespace{Name: m.name, Labels: m.labels}
}

func decodeLabelledNode(d *decoder, b []byte) policy.LabelledNode {
	meta, _, status := d.parts(b)
	m := decodeMetadata(d, meta)
	return policy.LabelledNode{Name: m.name, Labels: m.labels, Addresses: decodeAddresses(d, status)}
}

func decodePod(d *decoder, b []byte) *policy.Pod {
	meta, spec, status := d.parts(b)
	m := decodeMetadata(d, meta)
	pod := &policy.Pod{
		Namespace: m.namespace,
		Name:      podname.Of(m.namespace, m.name),
		UID:       m.uid,
		Labels:    m.labels,
		Created:   m.created,
		Leaving:   m.leaving,
	}
	if m.isMirror {
		pod.UID = m.mirrorUID
	}
	var hostNetwork, ended bool
	for number, value := range d.fields(spec) {
		switch number {
		case podSpecContainers:
			ports, _ := decodeContainer(d, value)
			pod.Ports = append(pod.Ports, ports...)
		case podSpecInitContainers:
			if ports, isSidecar := decodeContainer(d, value); isSidecar {
				pod.Ports = append(pod.Ports, ports...)
			}
		case podSpecHostNetwork:
			hostNetwork = varint(value) != 0
		}
	}
	for number, value := range d.fields(status) {
		switch number {
		case podStatusPhase:
			ended = string(value) == "Succeeded" || string(value) == "Failed"
		case podStatusPodIPs:
			text, _ := d.pair(value)
			if addr := parseAddress(text); addr.IsValid() {
				pod.Addresses = append(pod.Addresses, addr)
			}
		}
	}
	if hostNetwork || ended {
		pod.Addresses = nil
	}
	return pod
}

// decodeContainer returns its named ports, and whether it always restarts, which makes an init container a sidecar.
func decodeContainer(d *decoder, b []byte) (ports []policy.NamedPort, restarts bool) {
	for number, value := range d.fields(b) {
		switch number {
		case containerPorts:
			if port := decodePort(d, value); port.Name != "" && port.Number != 0 {
				ports = append(ports, port)
			}
		case containerRestartPolicy:
			restarts = string(value) == "Always"
		}
	}
	return ports, restarts
}

func decodePort(d *decoder, b []byte) (port policy.NamedPort) {
	port.Protocol = policy.ParseProtocol("")
	for number, value := range d.fields(b) {
		switch number {
		case portName:
			port.Name = shared(value)
		case portNumber:
			port.Number = uint16(varint(value))
		case portProtocol:
			port.Protocol = policy.ParseProtocol(string(value))
		}
	}
	return port
}
