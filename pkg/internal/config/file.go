package config

import (
	"fmt"
	"strings"

	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// fileLimits has the size of the largest ConfigMap, and room for a profile for each of 5,000 nodes.
var fileLimits = yamlfile.Limits{Size: 1 << 20, Values: 100_000}

// file is a settings file.
type file struct {
	settings layer
	profiles []profile
	// confirmed has "key=value" for each change that may be made under existing pods.
	confirmed []string
}

// profile overrides settings on the nodes that have all of its labels.
type profile struct {
	name     string
	labels   map[string]string
	settings layer
}

func (p profile) matches(nodeLabels map[string]string) bool {
	for key, want := range p.labels {
		have, ok := nodeLabels[key]
		if !ok || have != want {
			return false
		}
	}
	return true
}

// matchingProfiles returns the profiles that apply to a node, in the file's order.
func (f file) matchingProfiles(nodeLabels map[string]string) []profile {
	var matching []profile
	for _, p := range f.profiles {
		if p.matches(nodeLabels) {
			matching = append(matching, p)
		}
	}
	return matching
}

// withOptionKeys returns the given keys, followed by those of all options.
func withOptionKeys(keys ...string) []string {
	for _, o := range options {
		keys = append(keys, o.key)
	}
	return keys
}

func parseFile(data []byte) (file, error) {
	root, err := yamlfile.Parse(data, fileLimits)
	if err != nil {
		return file{}, err
	}
	fields, err := root.Fields("the file", withOptionKeys("profiles", "confirm")...)
	if err != nil {
		return file{}, err
	}
	f := file{settings: layer{}}
	for _, field := range fields {
		switch field.Key {
		case "profiles":
			f.profiles, err = parseProfiles(field.Value)
		case "confirm":
			f.confirmed, err = parseConfirmed(field.Value)
		default:
			err = f.settings.addField(field)
		}
		if err != nil {
			return file{}, err
		}
	}
	return f, nil
}

// addField checks a setting of the file, and adds it to the layer.
func (l layer) addField(field yamlfile.Field) error {
	if field.Absent() {
		return nil
	}
	o := optionFor(field.Key)
	text, err := fieldText(field, o)
	if err != nil {
		return err
	}
	if err := o.check(text); err != nil {
		return field.Errorf("%s cannot be %.80q: %w", field.Key, text, err)
	}
	l[field.Key] = text
	return nil
}

// fieldText returns a setting of the file as its flag would take it.
func fieldText(field yamlfile.Field, o option) (string, error) {
	if o.kind() != kindList {
		return field.Text(field.Key)
	}
	items, err := field.Texts(field.Key)
	return strings.Join(items, ","), err
}

// parseConfirmed returns "key=value" entries, with each value spelled as Settings.Values spells it.
func parseConfirmed(v yamlfile.Value) ([]string, error) {
	entries, err := v.Texts("confirm")
	if err != nil {
		return nil, err
	}
	var confirmed []string
	for _, entry := range entries {
		key, text, hasValue := strings.Cut(entry, "=")
		o := optionFor(key)
		if !hasValue || !o.disruptive {
			return nil, v.Errorf(
				"confirm takes entries such as tunnel=gre, for settings that can split the cluster; %.80q is not one", entry)
		}
		value := o.value(new(Settings))
		if err := value.set(text); err != nil {
			return nil, v.Errorf("confirm cannot hold %.80q: %w", entry, err)
		}
		confirmed = append(confirmed, key+"="+value.get())
	}
	return confirmed, nil
}

func parseProfiles(v yamlfile.Value) ([]profile, error) {
	items, err := v.List("profiles")
	if err != nil {
		return nil, err
	}
	var profiles []profile
	seen := map[string]bool{}
	for _, item := range items {
		p, err := parseProfile(item)
		switch {
		case err != nil:
			return nil, err
		case p.name == "":
			return nil, item.Errorf("a profile needs a name")
		case seen[p.name]:
			return nil, item.Errorf("there are two profiles named %.80q", p.name)
		case len(p.labels) == 0:
			return nil, item.Errorf("profile %.80q needs a nodeSelector with at least one label", p.name)
		}
		seen[p.name] = true
		profiles = append(profiles, p)
	}
	return profiles, nil
}

func parseProfile(item yamlfile.Value) (profile, error) {
	fields, err := item.Fields("a profile", withOptionKeys("name", "nodeSelector")...)
	if err != nil {
		return profile{}, err
	}
	p := profile{settings: layer{}}
	for _, field := range fields {
		switch {
		case field.Key == "name":
			p.name, err = field.Text("name")
		case field.Key == "nodeSelector":
			p.labels, err = parseLabels(field.Value)
		case optionFor(field.Key).clusterWide:
			err = field.Errorf("%s must be the same on all nodes, so a profile cannot set it", field.Key)
		default:
			err = p.settings.addField(field)
		}
		if err != nil {
			return profile{}, err
		}
	}
	return p, nil
}

func parseLabels(v yamlfile.Value) (map[string]string, error) {
	fields, err := v.Fields("nodeSelector")
	if err != nil {
		return nil, err
	}
	labels := map[string]string{}
	for _, field := range fields {
		text, err := field.Text(fmt.Sprintf("label %.80q", field.Key))
		if err != nil {
			return nil, err
		}
		labels[field.Key] = text
	}
	return labels, nil
}
