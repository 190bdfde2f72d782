package yamlfile

import (
	"strings"

	"go.yaml.in/yaml/v3"
)

// pieceSize is about how many bytes of a list the parser gets at once. Its tree takes twenty times the room of the text.
const pieceSize = 32 << 10

// ParseList reads a file that is one list, and calls visit with each item. The document has no Root.
// Unless the list has aliases or a syntax error, only a few of its items are in memory at a time.
func ParseList(data []byte, format Format, visit func(item Value)) *Document {
	return parseList(data, format, pieceSize, visit)
}

func parseList(data []byte, format Format, size int, visit func(item Value)) *Document {
	d := &Document{}
	visited, complete := 0, false
	if text, err := format.checkedText(data); err == nil {
		visited, complete = d.visitPieces(text, size, visit)
	}
	if complete {
		return d
	}
	d.parse(data, format)
	items := d.Root.List("the file")
	for _, item := range items[min(visited, len(items)):] {
		visit(item)
	}
	d.Root = Value{}
	return d
}

// listStyle says how to cut a list into shorter ones.
type listStyle struct {
	// separator is what usually comes before an item.
	separator string
	// opening begins a list, and closing ends one after a separator, with lastItem.
	opening, closing string
}

const lastItem = "the-next-piece"

var (
	blockStyle = listStyle{separator: "\n- ", opening: "- ", closing: lastItem}
	flowStyle  = listStyle{separator: "},", opening: "[", closing: " " + lastItem + "]"}
)

// visitPieces cuts a list at separators, and returns how many items it has visited. If a separator turns
// out to lie within a value or a comment, the piece before it is no list that ends in lastItem, and it gives up there.
func (d *Document) visitPieces(text string, size int, visit func(Value)) (visited int, complete bool) {
	style := blockStyle
	if strings.HasPrefix(text, flowStyle.opening) {
		style = flowStyle
	}
	opening, linesBefore := "", 0
	for !complete {
		piece, closing := text, ""
		if at := strings.Index(text[min(size, len(text)):], style.separator); at >= 0 {
			piece = text[:size+at+len(style.separator)]
			closing = style.closing
		}
		list := plainList(opening + piece + closing)
		if list == nil {
			return visited, false
		}
		moveDown(list, linesBefore)
		items := list.Content
		if closing != "" {
			last := len(items) - 1
			if last < 0 || items[last].Value != lastItem {
				return visited, false
			}
			linesBefore = items[last].Line - 1
			items = items[:last]
		}
		for _, item := range items {
			visit(d.valueOf(item))
		}
		visited += len(items)
		complete = closing == ""
		opening = style.opening
		text = text[len(piece):]
	}
	return visited, true
}

// plainList returns nil unless a text is one list without aliases.
func plainList(text string) *yaml.Node {
	roots, err := decode(text)
	if err != nil || len(roots) != 1 || roots[0].Kind != yaml.SequenceNode {
		return nil
	}
	if noAliases := (Limits{}); noAliases.checkAliases(roots[0]) != nil {
		return nil
	}
	return roots[0]
}
