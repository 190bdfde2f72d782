package netpol

import (
	"net/netip"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
)

// auditScope says whose policies only count what they would drop. The zero value enforces all.
type auditScope struct {
	all bool
	// pods has addresses with commas between them, so that scopes can be compared.
	pods string
	// version rises with each change.
	version int
}

// follow brings the scope up to date. It goes by the names that the node has stored with its pods, so it needs
// no API server, and an address leaves the scope in the step in which its pod goes. A pod without a name is enforced.
func (s *auditScope) follow(in *engine.Inputs) {
	next := auditScope{all: in.Settings.NetworkPolicy == config.PolicyAudit, version: s.version}
	var audited []netip.Addr
	for _, pod := range in.Pods {
		namespace, _, _ := strings.Cut(pod.Name, "/")
		if !next.all && in.Settings.Audits(namespace) {
			audited = append(audited, pod.Addresses...)
		}
	}
	next.pods = joinAddresses(audited)
	if next != *s {
		next.version++
		*s = next
	}
}

// applyTo returns policies that audit the scope.
func (s auditScope) applyTo(p flows.Policies) flows.Policies {
	p.Audit = s.all
	p.Audited = splitAddresses(s.pods)
	return p
}

// reportAudit shows audit mode in the status and the gauge. It is no warning, since the operator has asked for it.
func (n *netpol) reportAudit(settings config.Settings, report *engine.Report) {
	all := settings.NetworkPolicy == config.PolicyAudit
	var namespaces []string
	if settings.NetworkPolicy == config.PolicyEnforce {
		namespaces = settings.AuditNamespaces
	}
	report.Describe = func(status *api.Status) {
		status.AuditAll = all
		status.AuditNamespaces = namespaces
	}
	if all || len(namespaces) > 0 {
		n.auditing.Set(1)
	} else {
		n.auditing.Set(0)
	}
}
