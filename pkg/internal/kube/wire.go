package kube

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// The field numbers in this package are those of generated.proto in k8s.io/api
// and k8s.io/apimachinery, which never change.

var errMalformed = errors.New("malformed protobuf from the API server")

// maxObject is well above what etcd stores.
const maxObject = 16 << 20

const magic = "k8s\x00"

// decoder walks protobuf messages, and remembers whether any was malformed.
type decoder struct {
	err error
}

// fields yields each field of a message: its content if it has a length, or its varint.
func (d *decoder) fields(b []byte) func(func(protowire.Number, []byte) bool) {
	return func(yield func(protowire.Number, []byte) bool) {
		for len(b) > 0 {
			number, kind, tagLen := protowire.ConsumeTag(b)
			if tagLen < 0 {
				d.err = errMalformed
				return
			}
			var value []byte
			var n int
			if b = b[tagLen:]; kind == protowire.BytesType {
				value, n = protowire.ConsumeBytes(b)
			} else if n = protowire.ConsumeFieldValue(number, kind, b); n >= 0 {
				value = b[:n]
			}
			if n < 0 {
				d.err = errMalformed
				return
			}
			if b = b[n:]; !yield(number, value) {
				return
			}
		}
	}
}

// parts returns the first three fields of a message, such as an object's metadata, spec and status.
func (d *decoder) parts(b []byte) (first, second, third []byte) {
	for number, value := range d.fields(b) {
		switch number {
		case 1:
			first = value
		case 2:
			second = value
		case 3:
			third = value
		}
	}
	return first, second, third
}

// pair returns the first two, such as the key and value of a map's entry.
func (d *decoder) pair(b []byte) (first, second []byte) {
	first, second, _ = d.parts(b)
	return first, second
}

// unwrap returns the object inside the envelope that the API puts around it.
func (d *decoder) unwrap(b []byte) []byte {
	b, ok := bytes.CutPrefix(b, []byte(magic))
	if !ok {
		d.err = errMalformed
		return nil
	}
	_, raw := d.pair(b)
	return raw
}

// readList passes the metadata (field 1) and each item (field 2) of a list to
// visit, holding one at a time.
func readList(stream io.Reader, visit func(protowire.Number, []byte) error) error {
	r := bufio.NewReaderSize(stream, 64<<10)
	if prefix, err := r.Peek(len(magic)); err != nil {
		return unexpected(err)
	} else if string(prefix) != magic {
		return fmt.Errorf("%w: it begins with %q", errMalformed, prefix)
	}
	_, _ = r.Discard(len(magic))
	var buffer []byte
	const envelopeRaw = 2
	for {
		number, size, _, err := readHeader(r)
		if err != nil {
			return err
		}
		if number != envelopeRaw {
			if buffer, err = readExactly(r, buffer, size); err != nil {
				return err
			}
			continue
		}
		for left := size; left > 0; {
			number, size, headerLen, err := readHeader(r)
			if err != nil {
				return err
			}
			if size > left || size+headerLen > left {
				return errMalformed
			}
			left -= size + headerLen
			if buffer, err = readExactly(r, buffer, size); err != nil {
				return err
			}
			if err := visit(number, buffer); err != nil {
				return err
			}
		}
		return nil
	}
}

// readHeader reads the tag and length of a field that has a length.
func readHeader(r *bufio.Reader) (_ protowire.Number, size, headerLen uint64, err error) {
	tag, err := binary.ReadUvarint(r)
	if err == nil {
		size, err = binary.ReadUvarint(r)
	}
	number, kind := protowire.DecodeTag(tag)
	if err == nil && kind != protowire.BytesType {
		err = errMalformed
	}
	return number, size, uint64(protowire.SizeVarint(tag) + protowire.SizeVarint(size)), unexpected(err)
}

func readExactly(r io.Reader, buffer []byte, size uint64) ([]byte, error) {
	if size > maxObject {
		return nil, fmt.Errorf("%w: an object of %d bytes", errMalformed, size)
	}
	buffer = slices.Grow(buffer[:0], int(size))[:size]
	_, err := io.ReadFull(r, buffer)
	return buffer, unexpected(err)
}

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// readFrame reads one event of a watch into buffer.
func readFrame(r io.Reader, buffer []byte) ([]byte, error) {
	var size [4]byte
	if _, err := io.ReadFull(r, size[:]); err != nil {
		return nil, err
	}
	return readExactly(r, buffer, uint64(binary.BigEndian.Uint32(size[:])))
}
