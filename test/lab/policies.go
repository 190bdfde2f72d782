package lab

import (
	"fmt"
	"net/netip"
	"strings"
)

// EmptyRules returns the spec of a policy with so many rules that each allow all ingress.
func EmptyRules(count int) string {
	return `{podSelector: {}, ingress: [` + strings.Repeat("{},", count) + `]}`
}

// AllExcept returns the peer that is all of IPv6, but for so many addresses that lie far apart and some more.
func AllExcept(count int, more ...netip.Addr) string {
	var except []string
	for i := range count {
		except = append(except, fmt.Sprintf(`"3fff:%x:%x::1/128"`, i%4096, i/4096))
	}
	for _, addr := range more {
		except = append(except, fmt.Sprintf(`"%s/128"`, addr))
	}
	return `{ipBlock: {cidr: "::/0", except: [` + strings.Join(except, ",") + `]}}`
}

// HugeUnusedPolicy returns the spec of a policy that is stored in over 460 kB, and selects no pod.
func HugeUnusedPolicy() string {
	return `{podSelector: {matchLabels: {app: none}}, ingress: [{from: [` + AllExcept(24_000) + `]}]}`
}
