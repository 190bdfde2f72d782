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
			b = b[tagLen:]
			value, length := consumeValue(number, kind, b)
			if length < 0 {
				d.err = errMalformed
				return
			}
			b = b[length:]
			if !yield(number, value) {
				return
			}
		}
	}
}

// consumeValue returns a negative length for a value that is malformed.
func consumeValue(number protowire.Number, kind protowire.Type, b []byte) (value []byte, length int) {
	if kind == protowire.BytesType {
		return protowire.ConsumeBytes(b)
	}
	length = protowire.ConsumeFieldValue(number, kind, b)
	return b[:max(length, 0)], length
}

func varint(b []byte) uint64 {
	value, _ := protowire.ConsumeVarint(b)
	return value
}

// seconds reads a timestamp.
func (d *decoder) seconds(b []byte) int64 {
	seconds, _ := d.pair(b)
	return int64(varint(seconds))
}

// parts returns the first three fields of a message, such as an object's metadata, spec and status.
func (d *decoder) parts(b []byte) (first, second, third []byte) {
	for number, value := range d.fields(b) {
		switch number {
		case objectMetadata:
			first = value
		case objectSpec:
			second = value
		case objectStatus:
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
	const bufferSize = 64 << 10
	r := bufio.NewReaderSize(stream, bufferSize)
	left, err := openEnvelope(r)
	if err != nil {
		return err
	}
	var buffer []byte
	for left > 0 {
		number, size, headerLen, err := readHeader(r)
		if err != nil {
			return err
		}
		if size > left || size+headerLen > left {
			return errMalformed
		}
		left -= size + headerLen
		buffer, err = readExactly(r, buffer, size)
		if err != nil {
			return err
		}
		if err := visit(number, buffer); err != nil {
			return err
		}
	}
	return nil
}

// openEnvelope reads up to the object inside an envelope, and returns that object's size.
func openEnvelope(r *bufio.Reader) (uint64, error) {
	const envelopeRaw = 2
	prefix, err := readExactly(r, nil, uint64(len(magic)))
	if err != nil {
		return 0, err
	}
	if string(prefix) != magic {
		return 0, fmt.Errorf("%w: it begins with %q", errMalformed, prefix)
	}
	for {
		number, size, _, err := readHeader(r)
		if err != nil || number == envelopeRaw {
			return size, err
		}
		if _, err := readExactly(r, nil, size); err != nil {
			return 0, err
		}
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
	headerLen = uint64(protowire.SizeVarint(tag) + protowire.SizeVarint(size))
	return number, size, headerLen, unexpected(err)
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
