package config

import (
	"fmt"
	"slices"

	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// Checked is a settings file as the agent reads it, without the values that are refused.
type Checked struct {
	// Settings are those of a node that no profile selects.
	Settings Settings
	// Keys counts the settings at the top of the file.
	Keys     int
	Profiles []CheckedProfile
	// Faults has all for which an agent refuses the file, or warns of it.
	Faults yamlfile.Faults
}

// CheckedProfile is a profile as the agent reads it.
type CheckedProfile struct {
	Name   string
	Labels map[string]string
	// Values has the text of each setting that the profile has, by key.
	Values map[string]string
}

// Check judges a settings file under the flags.
func (f *Flags) Check(data []byte) Checked {
	parsed, faults := f.parse(data)
	checked := Checked{
		Settings: f.layOver(parsed),
		Keys:     len(parsed.settings),
		Faults:   slices.Concat(faults, parsed.tolerated, f.profilesThatClash(parsed)).Sorted(),
	}
	for _, p := range parsed.profiles {
		inForce := f.layOver(parsed, p).Values()
		values := map[string]string{}
		for key := range p.settings {
			values[key] = inForce[key]
		}
		checked.Profiles = append(checked.Profiles, CheckedProfile{Name: p.name, Labels: p.labels, Values: values})
	}
	return checked
}

// profilesThatClash finds the profiles whose nodes also get others, with which they do not fit.
// The agents on those nodes refuse them. Labels that no one selector has together are unknown here.
func (f *Flags) profilesThatClash(parsed file) yamlfile.Faults {
	var faults yamlfile.Faults
	for _, p := range parsed.profiles {
		matching := parsed.matchingProfiles(p.labels)
		if len(matching) < 2 {
			continue
		}
		for _, c := range f.conflicts(f.layOver(parsed, matching...)) {
			if names := profilesWithAny(matching, c.keys); len(names) > 1 {
				problem := fmt.Sprintf("the nodes of this profile get the profiles %.80q together, and then %s", names, c.problem)
				faults = append(faults, yamlfile.Fault{Line: p.line, Problem: problem, Hint: c.hint})
			}
		}
	}
	return faults
}

// profilesWithAny returns the names of the first few profiles that have one of some keys.
func profilesWithAny(profiles []profile, keys []string) []string {
	const most = 5
	var names []string
	for _, p := range profiles {
		if p.lineOf(keys) != 0 && len(names) < most {
			names = append(names, p.name)
		}
	}
	return names
}
