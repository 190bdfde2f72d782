package inspect

// checkAudit notes that policies are not enforced. The operator has asked for that, but may have forgotten it.
func (d *doctor) checkAudit() {
	const review = "see what they would drop with: plaitctl watch --dropped; to enforce them, "
	status := d.agentStatus()
	switch {
	case status.AuditAll:
		d.note(review+"set networkPolicy to enforce", "%s", DescribeAudit(status))
	case len(status.AuditNamespaces) > 0:
		d.note(review+"take their namespace out of auditNamespaces", "%s", DescribeAudit(status))
	default:
		d.pass("no policy is in audit mode")
	}
}
