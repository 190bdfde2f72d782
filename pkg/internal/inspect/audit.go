package inspect

import (
	"fmt"
	"strings"

	"github.com/plait-net/plait/pkg/api"
)

// maxNamespacesListed bounds the audited namespaces that are shown by name.
const maxNamespacesListed = 10

// DescribeAudit says which policies an agent only audits, or returns "" if there are none.
func DescribeAudit(status api.Status) string {
	names := status.AuditNamespaces
	var scope string
	switch {
	case status.AuditAll:
		scope = "all namespaces"
	case len(names) == 0:
		return ""
	case len(names) > maxNamespacesListed:
		scope = fmt.Sprintf("%s and %d more", strings.Join(names[:maxNamespacesListed], ", "), len(names)-maxNamespacesListed)
	default:
		scope = strings.Join(names, ", ")
	}
	return "audit mode: policies drop nothing, and only count, in " + scope
}
