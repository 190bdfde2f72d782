package config

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// conflict is a fault of settings that are each good alone.
type conflict struct {
	// keys has the settings that take part. The first is the likeliest to be wrong.
	keys    []string
	problem string
	hint    string
}

func (c conflict) Error() string { return c.problem + "; " + c.hint }

// conflicts returns all that is wrong with some settings as a whole.
func (f *Flags) conflicts(s Settings) []conflict {
	var all []conflict
	add := func(problem, hint string, keys ...string) {
		all = append(all, conflict{keys: keys, problem: problem, hint: hint})
	}
	if f.NodesFile != "" && s.Underlay != "" {
		add("underlay cannot go with --nodes-file", "put the address into that file, where peers can read it", "underlay")
	}
	if f.NodesFile != "" && s.MigrateFrom != NoNetwork {
		add("migrateFrom cannot go with --nodes-file", "remove it: flannel's nodes are known by their Node annotations",
			"migrateFrom")
	}
	if s.Tunnel == GRE && s.TunnelPort != 0 {
		add("tunnelPort is set, but GRE has no port", "remove tunnelPort, or use vxlan or geneve", "tunnelPort", "tunnel")
	}
	if s.Encryption == WireGuard && s.TunnelPort == api.WireGuardPort {
		add(fmt.Sprintf("tunnelPort is %d, which WireGuard needs", s.TunnelPort), "give the tunnel another port",
			"tunnelPort", "encryption")
	}
	if s.UserspaceUplink && s.Datapath == ovs.Kernel {
		add("userspaceUplink needs the netdev datapath, but datapath is system", "remove one of the two",
			"userspaceUplink", "datapath")
	}
	hasIPv6 := slices.ContainsFunc(s.ClusterCIDRs, func(cidr netip.Prefix) bool { return cidr.Addr().Is6() })
	if hasIPv6 && s.TooSmallForIPv6() {
		add(fmt.Sprintf("mtu is %d, but IPv6 needs at least %d", s.MTU, MinIPv6MTU),
			"raise mtu, or take the IPv6 range out of clusterCIDR", "mtu", "clusterCIDR")
	}
	if f.NodesFile != "" && s.AllocateSubnets {
		add("allocateSubnets cannot go with --nodes-file", "give each node its subnets in that file", "allocateSubnets")
		return all
	}
	return append(all, s.allocationConflicts()...)
}

// layOver lays the file's own settings, some of its profiles, and the flags over the defaults.
func (f *Flags) layOver(from file, profiles ...profile) Settings {
	s := defaults()
	from.settings.applyTo(&s)
	for _, p := range profiles {
		p.settings.applyTo(&s)
	}
	f.settings.applyTo(&s)
	return s
}

// resolve returns the settings of a node with some labels, and their first conflict.
func (f *Flags) resolve(from file, labels map[string]string) (Settings, error) {
	s := f.layOver(from, from.matchingProfiles(labels)...)
	if conflicts := f.conflicts(s); len(conflicts) > 0 {
		return s, conflicts[0]
	}
	return s, nil
}

// parse finds the faults of a file for any group of nodes, so that all agents agree on it.
func (f *Flags) parse(data []byte) (file, yamlfile.Faults) {
	parsed, faults := parseFile(data)
	general := f.conflicts(f.layOver(parsed))
	for _, c := range general {
		if !parsed.refusedAny(c.keys) {
			faults = append(faults, yamlfile.Fault{Line: parsed.lineOf(c.keys), Problem: c.problem, Hint: c.hint})
		}
	}
	for _, p := range parsed.profiles {
		for _, c := range f.conflicts(f.layOver(parsed, p)) {
			line := p.lineOf(c.keys)
			// If the profile has none of the keys, the conflict is a general one.
			if line == 0 || p.refusedAny(c.keys) || parsed.refusedAny(c.keys) {
				continue
			}
			problem := fmt.Sprintf("in profile %.80q, %s", p.name, c.problem)
			faults = append(faults, yamlfile.Fault{Line: line, Problem: problem, Hint: c.hint})
		}
	}
	faults = append(faults, f.portFaults(&parsed)...)
	return parsed, faults.Sorted()
}

// lineOf returns the line of the first of some keys that the section has, or 0.
func (s section) lineOf(keys []string) int {
	for _, key := range keys {
		if line, ok := s.lines[key]; ok {
			return line
		}
	}
	return 0
}

// refusedAny reports whether the value of one of some keys was refused. A conflict of its default would be no news.
func (s section) refusedAny(keys []string) bool {
	return slices.ContainsFunc(keys, func(key string) bool {
		_, written := s.lines[key]
		_, good := s.settings[key]
		return written && !good
	})
}
