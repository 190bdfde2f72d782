package yamlfile

import (
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"
)

// isManifest reports whether a document is a Kubernetes object.
func isManifest(root *yaml.Node) bool {
	return child(root, "apiVersion") != nil && child(root, "kind") != nil
}

// child returns the value of a mapping's key, or nil.
func child(mapping *yaml.Node, key string) *yaml.Node {
	if mapping == nil || mapping.Kind != yaml.MappingNode {
		return nil
	}
	for pair := range slices.Chunk(mapping.Content, 2) {
		if pair[0].Value == key {
			return pair[1]
		}
	}
	return nil
}

// configMapEntry returns the text that one ConfigMap among some Kubernetes objects has under a key.
func configMapEntry(objects []*yaml.Node, key string) (*yaml.Node, Faults) {
	var found *yaml.Node
	for _, object := range objects {
		kind := child(object, "kind")
		entry := child(child(object, "data"), key)
		switch {
		case kind == nil || kind.Value != "ConfigMap" || entry == nil:
			continue
		case entry.Kind != yaml.ScalarNode:
			return nil, Faults{{Line: entry.Line, Problem: key + " is not a text", Hint: fmt.Sprintf("write %s: |", key)}}
		case found != nil:
			return nil, Faults{{Line: entry.Line, Problem: "a second ConfigMap has " + key, Hint: "keep one of them"}}
		}
		found = entry
	}
	if found == nil {
		return nil, Faults{{
			Line:    objects[0].Line,
			Problem: "this is a Kubernetes manifest, and no ConfigMap in it has " + key,
			Hint:    "give the entry under data that name, or keep only its content",
		}}
	}
	return found, nil
}

// outerLine turns the number of a line within an entry's text into that of a line in the manifest.
func outerLine(entry *yaml.Node, line int) int {
	if entry.Style == yaml.LiteralStyle {
		return entry.Line + line
	}
	return entry.Line // in other styles, the text's lines are not the manifest's
}
