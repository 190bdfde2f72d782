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

const shortenHint = "make sure that it is the right file, or shorten it"

func tooLarge(limit int) error {
	return Fault{Problem: fmt.Sprintf("it is larger than the limit of %d MiB", limit>>20), Hint: shortenHint}
}

// checkedText must come before the parser, which builds the whole document at once.
func (l Limits) checkedText(data []byte) (string, error) {
	if len(data) > l.Size {
		return "", tooLarge(l.Size)
	}
	text, err := plainText(data, l.Size)
	if err != nil {
		return "", err
	}
	if estimateValues(text) > l.Values {
		return "", Fault{Problem: fmt.Sprintf("it holds too many values, over about %d", l.Values), Hint: shortenHint}
	}
	return text, nil
}

// estimateValues counts the characters that can begin a list item, a mapping's entry or a comment.
// The parser makes at most three values for each of them.
func estimateValues(text string) int {
	count := 0
	for i := range len(text) {
		switch text[i] {
		case ',', '[', '{', '?', '#':
			count++
		case '-', ':':
			// These two also stand within names and IPv6 addresses.
			if i+1 == len(text) || !continuesWord(text[i+1]) {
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
		return Fault{
			Problem: fmt.Sprintf("its aliases expand to more than %d values", l.Values),
			Hint:    "use fewer aliases, and none within the value that it stands for",
		}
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
