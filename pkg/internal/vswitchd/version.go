package vswitchd

import (
	"cmp"
	"fmt"
	"strings"
)

// Version is a release of Open vSwitch. The zero value is the unknown version, which has every fault.
type Version struct {
	Major, Minor, Patch uint
}

// ParseVersion reads what ovs-vswitchd says of itself, such as "ovs-vswitchd (Open vSwitch) 3.1.0".
// It ignores a distribution's suffix, and returns the unknown version for any other text.
func ParseVersion(text string) Version {
	_, number, _ := strings.Cut(text, "(Open vSwitch) ")
	var v Version
	if _, err := fmt.Sscanf(number, "%d.%d.%d", &v.Major, &v.Minor, &v.Patch); err != nil {
		return Version{}
	}
	return v
}

func (v Version) String() string {
	if v == (Version{}) {
		return "of unknown version"
	}
	return fmt.Sprintf("%d.%d.%d", v.Major, v.Minor, v.Patch)
}

// compareSeries compares all but the patch numbers.
func (v Version) compareSeries(other Version) int {
	return cmp.Or(cmp.Compare(v.Major, other.Major), cmp.Compare(v.Minor, other.Minor))
}
