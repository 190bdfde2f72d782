package config

import (
	"fmt"
	"slices"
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

func (f file) matching(labels map[string]string) (matching []profile) {
	for _, p := range f.profiles {
		matches := true
		for key, want := range p.labels {
			have, ok := labels[key]
			matches = matches && ok && have == want
		}
		if matches {
			matching = append(matching, p)
		}
	}
	return matching
}

func keys(more ...string) []string {
	for _, o := range options {
		more = append(more, o.key)
	}
	return more
}

func optionFor(key string) (option, bool) {
	i := slices.IndexFunc(options, func(o option) bool { return o.key == key })
	if i < 0 {
		return option{}, false
	}
	return options[i], true
}

func parseFile(data []byte) (file, error) {
	root, err := yamlfile.Parse(data, fileLimits)
	if err != nil {
		return file{}, err
	}
	fields, err := root.Fields("the file", keys("profiles", "confirm")...)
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
			err = f.settings.parse(field)
		}
		if err != nil {
			return file{}, err
		}
	}
	return f, nil
}

func (l layer) parse(field yamlfile.Field) error {
	if field.Absent() {
		return nil
	}
	o, _ := optionFor(field.Key)
	v := o.value(new(Settings))
	text, err := field.Text(field.Key)
	if v.kind == kindList {
		var texts []string
		texts, err = field.Texts(field.Key)
		text = strings.Join(texts, ",")
	}
	if err != nil {
		return err
	}
	if err := v.set(text); err != nil {
		return field.Errorf("%s cannot be %.80q: %w", field.Key, text, err)
	}
	l[field.Key] = text
	return nil
}

func parseConfirmed(v yamlfile.Value) ([]string, error) {
	entries, err := v.Texts("confirm")
	for i, entry := range entries {
		key, text, ok := strings.Cut(entry, "=")
		o, _ := optionFor(key)
		if !ok || !o.splits {
			return nil, v.Errorf("confirm takes entries such as tunnel=gre, for settings that can split the cluster; %.80q is not one", entry)
		}
		value := o.value(new(Settings))
		if err := value.set(text); err != nil {
			return nil, v.Errorf("confirm cannot hold %.80q: %w", entry, err)
		}
		entries[i] = key + "=" + value.String()
	}
	return entries, err
}

func parseProfiles(v yamlfile.Value) (profiles []profile, err error) {
	items, err := v.List("profiles")
	if err != nil {
		return nil, err
	}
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
		profiles, seen[p.name] = append(profiles, p), true
	}
	return profiles, nil
}

func parseProfile(item yamlfile.Value) (profile, error) {
	p := profile{settings: layer{}}
	fields, err := item.Fields("a profile", keys("name", "nodeSelector")...)
	if err != nil {
		return p, err
	}
	for _, field := range fields {
		switch o, _ := optionFor(field.Key); {
		case field.Key == "name":
			p.name, err = field.Text("name")
		case field.Key == "nodeSelector":
			p.labels, err = parseLabels(field.Value)
		case o.clusterWide:
			err = field.Errorf("%s must be the same on all nodes, so a profile cannot set it", field.Key)
		default:
			err = p.settings.parse(field)
		}
		if err != nil {
			return p, err
		}
	}
	return p, nil
}

func parseLabels(v yamlfile.Value) (map[string]string, error) {
	fields, err := v.Fields("nodeSelector")
	labels := map[string]string{}
	for _, field := range fields {
		if labels[field.Key], err = field.Text(fmt.Sprintf("label %.80q", field.Key)); err != nil {
			break
		}
	}
	return labels, err
}
