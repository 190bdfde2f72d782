package config

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// fileFormat has the size of the largest ConfigMap, and room for a profile for each of 5,000 nodes.
var fileFormat = yamlfile.Format{
	Limits:       yamlfile.Limits{Size: 1 << 20, Values: 100_000},
	ConfigMapKey: "settings.yaml",
}

// file is a settings file.
type file struct {
	section
	profiles []profile
	// confirmed has "key=value" for each change that may be made under existing pods.
	confirmed []string
	// tolerated has the faults for which the agent does not refuse the file, since nodes may be running with them.
	tolerated yamlfile.Faults
}

// section is the settings at the top of the file, or those of a profile.
type section struct {
	settings layer
	// lines has the line of each key. A key that is only here has a value that was refused.
	lines map[string]int
}

func newSection() section {
	return section{settings: layer{}, lines: map[string]int{}}
}

// profile overrides settings on the nodes that have all of its labels.
type profile struct {
	section
	name   string
	line   int
	labels map[string]string
}

func (p profile) matches(nodeLabels map[string]string) bool {
	for key, want := range p.labels {
		have, ok := nodeLabels[key]
		if !ok || have != want {
			return false
		}
	}
	return len(p.labels) > 0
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

// parseFile checks each key alone. The file has what is good, whatever the faults.
func parseFile(data []byte) (file, yamlfile.Faults) {
	document := yamlfile.Parse(data, fileFormat)
	f := file{section: newSection()}
	fields, _ := document.Root.Fields("the file", withOptionKeys("profiles", "confirm")...)
	for _, field := range fields {
		switch field.Key {
		case "profiles":
			f.addProfiles(field.Value)
		case "confirm":
			f.confirmed = parseConfirmed(field.Value)
		default:
			f.addField(field)
		}
	}
	return f, document.Faults()
}

// addField checks a setting of the file, and adds it if it is good.
func (s section) addField(field yamlfile.Field) {
	if field.Absent() {
		return
	}
	s.lines[field.Key] = field.Line()
	o := optionFor(field.Key)
	words, ok := fieldWords(field, o)
	var texts []string
	for _, word := range words {
		if err := o.check(word.Text); err != nil {
			word.Refuse(fmt.Sprintf("%s cannot be %.80q", field.Key, word.Text), err.Error())
			ok = false
		}
		texts = append(texts, word.Text)
	}
	if ok {
		s.settings[field.Key] = strings.Join(texts, ",")
	}
}

// fieldWords returns the items of a setting that is a list, and else its one value.
func fieldWords(field yamlfile.Field, o option) ([]yamlfile.Word, bool) {
	if o.kind() == kindList {
		return field.Words(field.Key)
	}
	text, ok := field.Text(field.Key)
	if !ok {
		return nil, false
	}
	return []yamlfile.Word{{Text: text, Value: field.Value}}, true
}

// parseConfirmed returns "key=value" entries, with each value spelled as Settings.Values spells it.
func parseConfirmed(v yamlfile.Value) []string {
	entries, _ := v.Words("confirm")
	var confirmed []string
	for _, entry := range entries {
		problem := fmt.Sprintf("confirm cannot hold %.80q", entry.Text)
		key, text, hasValue := strings.Cut(entry.Text, "=")
		o := optionFor(key)
		if !hasValue || !o.disruptive {
			entry.Refuse(problem, "confirm takes entries such as tunnel=gre, for settings that can split the cluster")
			continue
		}
		value := o.value(new(Settings))
		if err := value.set(text); err != nil {
			entry.Refuse(problem, err.Error())
			continue
		}
		confirmed = append(confirmed, key+"="+value.get())
	}
	return confirmed
}

func (f *file) addProfiles(v yamlfile.Value) {
	lineOfName := map[string]int{}
	for _, item := range v.List("profiles") {
		fields, ok := item.Fields("a profile", withOptionKeys("name", "nodeSelector")...)
		if !ok {
			continue
		}
		p := f.parseProfile(item, fields)
		if line, seen := lineOfName[p.name]; seen && p.name != "" {
			item.Refuse(fmt.Sprintf("there are two profiles named %.80q", p.name),
				fmt.Sprintf("rename this one or that in line %d", line))
		} else {
			lineOfName[p.name] = p.line
		}
		f.profiles = append(f.profiles, p)
	}
}

func (f *file) parseProfile(item yamlfile.Value, fields []yamlfile.Field) profile {
	p := profile{section: newSection(), line: item.Line()}
	var name, selector yamlfile.Value
	for _, field := range fields {
		switch {
		case field.Key == "name":
			name = field.Value
		case field.Key == "nodeSelector":
			selector = field.Value
		case optionFor(field.Key).clusterWide:
			field.Refuse(field.Key+" must be the same on all nodes, so a profile cannot set it", "move it out of profiles")
		default:
			p.addField(field)
		}
	}

	var ok bool
	p.name, ok = name.Text("name")
	if ok && p.name == "" {
		item.Refuse("a profile needs a name", "add one, such as name: edge")
	}
	labels, ok := selector.Fields("nodeSelector")
	if ok && len(labels) == 0 {
		item.Refuse(fmt.Sprintf("profile %.80q needs a nodeSelector with at least one label", p.name),
			"add one such as nodeSelector: {site: edge}, or move its settings out of profiles")
	}
	p.labels = f.parseLabels(labels)
	return p
}

func (f *file) parseLabels(fields []yamlfile.Field) map[string]string {
	labels := map[string]string{}
	for _, field := range fields {
		text, _ := field.Text(fmt.Sprintf("label %.80q", field.Key))
		labels[field.Key] = text
		if len(slices.Concat(validation.IsQualifiedName(field.Key), validation.IsValidLabelValue(text))) > 0 {
			f.tolerated = append(f.tolerated, yamlfile.Fault{
				Line:    field.Line(),
				Problem: fmt.Sprintf("no Node can have the label %.80q with the value %.80q", field.Key, text),
				Hint:    "write key: value, as in site: edge, and with the spelling of kubectl get nodes --show-labels",
			})
		}
	}
	return labels
}
