package openflow

import (
	"cmp"
	"fmt"
)

// Error is the switch's refusal of a request.
type Error struct {
	Type, Code uint16
}

// The types of error.
const (
	helloFailed    = 0
	badRequest     = 1
	badAction      = 2
	badInstruction = 3
	badMatch       = 4
	flowModFailed  = 5
	vendorError    = 0xffff
)

// codeBadSubtype is a code of badRequest.
const codeBadSubtype = 4

var errorTypes = map[uint16]string{
	helloFailed:    "hello failed",
	badRequest:     "bad request",
	badAction:      "bad action",
	badInstruction: "bad instruction",
	badMatch:       "bad match",
	flowModFailed:  "flow mod failed",
}

var errorCodes = map[Error]string{
	{badRequest, 9}:     "no such table",
	{badAction, 4}:      "bad output port",
	{badAction, 10}:     "an action does not suit the match",
	{badInstruction, 2}: "bad table to go to",
	{badMatch, 6}:       "unknown field",
	{badMatch, 9}:       "a field's prerequisite is missing",
	{badMatch, 10}:      "a field is matched twice",
	{flowModFailed, 1}:  "the table is full",
	{flowModFailed, 2}:  "no such table",
	{vendorError, 2313}: "a message of the bundle failed",
	{vendorError, 2314}: "the bundle timed out",
}

func (e Error) Error() string {
	text := cmp.Or(errorCodes[e], errorTypes[e.Type], "refused")
	return fmt.Sprintf("%s (OpenFlow error %d/%d)", text, e.Type, e.Code)
}

func parseError(body []byte) error {
	if len(body) < 4 {
		return fmt.Errorf("%w: error of %d bytes", errMalformed, len(body))
	}
	return Error{Type: be.Uint16(body), Code: be.Uint16(body[2:])}
}
