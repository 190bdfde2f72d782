package yamlfile

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Fault is one thing that is wrong with a file.
type Fault struct {
	// Line is 0 if the fault is in the file as a whole.
	Line    int
	Problem string
	// Hint says how to put it right.
	Hint string
}

func (f Fault) Error() string {
	if f.Line == 0 {
		return fmt.Sprintf("%s; %s", f.Problem, f.Hint)
	}
	return fmt.Sprintf("line %d: %s; %s", f.Line, f.Problem, f.Hint)
}

// Faults is a list of faults.
type Faults []Fault

// Sorted returns the faults by line, and each once: aliases can lead to one value many times.
func (faults Faults) Sorted() Faults {
	byLine := func(a, b Fault) int {
		return cmp.Or(cmp.Compare(a.Line, b.Line), cmp.Compare(a.Problem, b.Problem))
	}
	return slices.Compact(slices.SortedFunc(slices.Values(faults), byLine))
}

// Err returns the first few faults as one error that is short enough for a log or an Event, or nil if there are none.
func (faults Faults) Err() error {
	const most = 3
	if len(faults) == 0 {
		return nil
	}
	var texts []string
	for _, fault := range faults[:min(len(faults), most)] {
		texts = append(texts, fault.Error())
	}
	if len(faults) > most {
		texts = append(texts, fmt.Sprintf("plaitd check lists all %d faults", len(faults)))
	}
	return errors.New(strings.Join(texts, ". "))
}

// FaultsOf returns an error from Read as a list of one fault.
func FaultsOf(err error) Faults {
	if fault, ok := errors.AsType[Fault](err); ok {
		return Faults{fault}
	}
	return Faults{{Problem: err.Error(), Hint: "give the path of a file that this user may read"}}
}
