package yamlfile

import (
	"fmt"

	"go.yaml.in/yaml/v3"
)

// MaxSize is the size in bytes of the largest file that Read returns.
const MaxSize = 16 << 20

// Limits bounds the memory that a file can take. Its size alone cannot do that:
// the parser needs some 200 bytes for each value, and a value can be written in two.
type Limits struct {
	// Size is in bytes, and a whole number of MiB.
	Size int
	// Values bounds the values that are written out, and apart from those the ones that aliases add.
	Values int
}

func tooLarge(limit int) error {
	return fmt.Errorf("it is larger than the limit of %d MiB", limit>>20)
}

// checkText must come before the parser, which builds the whole document at once.
func (l Limits) checkText(data []byte) error {
	if len(data) > l.Size {
		return tooLarge(l.Size)
	}
	if estimateValues(data) > l.Values {
		return fmt.Errorf("it holds too many values; the limit is about %d", l.Values)
	}
	return nil
}

// estimateValues counts the characters that can begin a list item, a mapping's entry or a comment.
// The parser makes at most three values for each of them.
func estimateValues(data []byte) int {
	count := 0
	for i, char := range data {
		switch char {
		case ',', '[', '{', '?', '#':
			count++
		case '-', ':':
			// These two also stand within names and IPv6 addresses.
			if i+1 == len(data) || !continuesWord(data[i+1]) {
				count++
			}
		}
	}
	return count
}

func continuesWord(char byte) bool {
	isLetter := 'a' <= char && char <= 'z' || 'A' <= char && char <= 'Z'
	isDigit := '0' <= char && char <= '9'
	return isLetter || isDigit || char == ':' || char == '/'
}

// checkAliases refuses a small document that stands for a huge one.
func (l Limits) checkAliases(document *yaml.Node) error {
	budget := aliasBudget{left: l.Values}
	if !budget.spend(document, false, 0) {
		return fmt.Errorf("its aliases expand to more than %d values", l.Values)
	}
	return nil
}

const (
	// maxAliasDepth stops an alias that contains itself.
	maxAliasDepth = 1000
	// bytesPerValue makes a long text count as several values, since it may be a list with commas.
	bytesPerValue = 16
)

// aliasBudget is how many more values aliases may add to a document.
type aliasBudget struct {
	left int
}

// spend walks a node, pays for each value that is reached through an alias, and reports whether the budget lasted.
func (b *aliasBudget) spend(node *yaml.Node, throughAlias bool, depth int) bool {
	if throughAlias {
		b.left -= 1 + len(node.Value)/bytesPerValue
		if b.left < 0 || depth > maxAliasDepth {
			return false
		}
	}
	if node.Alias != nil {
		return b.spend(node.Alias, true, depth+1)
	}
	for _, child := range node.Content {
		if !b.spend(child, throughAlias, depth+1) {
			return false
		}
	}
	return true
}
