package keep

import "fmt"

// Outcome is what it took to make something as it is wanted.
type Outcome struct {
	// Changes describes what was changed.
	Changes []string
	// Warnings describes what is amiss, but is not ours to change.
	Warnings []string
	// Expected says that the changes are no repair, although the wanted value is the same as before.
	Expected bool
}

// Changed adds to Changes.
func (o *Outcome) Changed(format string, args ...any) {
	o.Changes = append(o.Changes, fmt.Sprintf(format, args...))
}

// Warn adds to Warnings.
func (o *Outcome) Warn(format string, args ...any) {
	o.Warnings = append(o.Warnings, fmt.Sprintf(format, args...))
}

// Abridge shortens a list to what a log line can hold.
func Abridge(items []string) []string {
	const most = 8
	if len(items) <= most {
		return items
	}
	return append(items[:most:most], fmt.Sprintf("and %d more", len(items)-most))
}
