// Package yamlfile reads the YAML or JSON files that users write, finds their
// faults with line numbers, and follows them as they change.
package yamlfile

import (
	"errors"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// maxManifestDepth allows for a ConfigMap that was pasted into a ConfigMap.
const maxManifestDepth = 2

// Format describes a kind of file.
type Format struct {
	Limits
	// ConfigMapKey is the file's name in a ConfigMap. A manifest that has such a ConfigMap stands for that file.
	ConfigMapKey string
}

// Document is a file's content. Its values record their faults in it as they are read, so that one fault hides no other.
type Document struct {
	// Root is absent if the file is empty or cannot be parsed.
	Root Value
	// entries has the entries of the ConfigMaps that the content was found in, the outermost first.
	entries []*yaml.Node
	faults  Faults
	broken  bool
}

// Faults returns the faults so far, by line.
func (d *Document) Faults() Faults { return d.faults.Sorted() }

// Add records a fault whose line is a line of the file, as Value.Line gives it.
func (d *Document) Add(fault Fault) { d.faults = append(d.faults, fault) }

// Whole reports whether the file could be parsed.
func (d *Document) Whole() bool { return !d.broken }

// fileLine turns the number of a line of the content into that of a line of the file.
func (d *Document) fileLine(line int) int {
	for _, entry := range slices.Backward(d.entries) {
		line = outerLine(entry, line)
	}
	return line
}

// Parse reads a file that has one document.
func Parse(data []byte, format Format) *Document {
	d := &Document{}
	d.parse(data, format)
	return d
}

func (d *Document) parse(data []byte, format Format) {
	for _, fault := range d.load(data, format) {
		fault.Line = d.fileLine(fault.Line)
		d.Add(fault)
		d.broken = d.Root.node == nil
	}
}

// load sets the root. The lines of its faults are those of the innermost content.
func (d *Document) load(data []byte, format Format) Faults {
	text, err := format.checkedText(data)
	if err != nil {
		return FaultsOf(err)
	}
	roots, err := decode(text)
	if err != nil {
		return syntaxFaults(text, err)
	}
	if len(roots) == 0 {
		return nil
	}
	if isManifest(roots[0]) && len(d.entries) < maxManifestDepth {
		entry, faults := configMapEntry(roots, format.ConfigMapKey)
		if entry == nil {
			return faults
		}
		d.entries = append(d.entries, entry)
		return d.load([]byte(entry.Value), format)
	}
	if err := format.checkAliases(roots[0]); err != nil {
		return FaultsOf(err)
	}
	d.Root = d.valueOf(roots[0])

	var faults Faults
	for _, extra := range roots[1:] {
		faults = append(faults, Fault{
			Line:    extra.Line,
			Problem: "a second document begins here",
			Hint:    "the file must hold one, so remove the --- above",
		})
	}
	return faults
}

// decode returns the root of each document that is not empty, as the one after a final "---" is.
func decode(text string) ([]*yaml.Node, error) {
	// With an empty line in front, the parser's errors for the first line have the same form as all others.
	decoder := yaml.NewDecoder(io.MultiReader(strings.NewReader("\n"), strings.NewReader(text)))
	var roots []*yaml.Node
	for {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return roots, nil
		}
		if err != nil {
			return nil, err
		}
		root := document.Content[0]
		if root.Tag != nullTag {
			moveDown(root, -1)
			roots = append(roots, root)
		}
	}
}

func moveDown(node *yaml.Node, lines int) {
	node.Line += lines
	for _, inner := range node.Content {
		moveDown(inner, lines)
	}
}
