package vswitchd

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
)

// maxPiece bounds one line of an output, and a reply that is a failure.
const maxPiece = 64 << 10

var errLongPiece = errors.New("a line of its reply is too long")

// runLines is Run for an output that may be too large to hold. It calls visit with each line as it arrives.
func (c Control) runLines(ctx context.Context, visit func(line string), command string, args ...string) error {
	return c.call(ctx, command, args, func(conn net.Conn) error { return readLines(bufio.NewReader(conn), visit) })
}

// readLines reads one reply. Its output is a single JSON string, which package json would read whole.
func readLines(r io.ByteReader, visit func(line string)) error {
	if err := skipToOutput(r); err != nil {
		return err
	}
	var line []byte
	escaped := false
	for len(line) < maxPiece {
		b, err := r.ReadByte()
		switch {
		case err != nil:
			return err
		case escaped && b == 'n':
			visit(string(line))
			line = line[:0]
		case escaped:
			line = append(line, '\\', b) // the outputs that are read this way have no other escape
		case b == '"':
			if len(line) > 0 {
				visit(string(line))
			}
			return nil
		case b != '\\':
			line = append(line, b)
		}
		escaped = b == '\\' && !escaped
	}
	return errLongPiece
}

// skipToOutput reads up to the quote that opens a reply's output. It returns the failure of a reply that has none.
func skipToOutput(r io.ByteReader) error {
	var head []byte
	for len(head) < maxPiece {
		b, err := r.ReadByte()
		if err != nil {
			return err
		}
		head = append(head, b)
		if bytes.HasSuffix(head, []byte(`"result":"`)) {
			return nil
		}
		var whole reply
		if b == '}' && json.Unmarshal(head, &whole) == nil {
			return cmp.Or(whole.failure(), errors.New("its reply has no output"))
		}
	}
	return errLongPiece
}
