package openflow

import "fmt"

// Error is the switch's refusal of a request.
type Error struct {
	Type, Code uint16
}

var errorTypes = map[uint16]string{
	0: "hello failed", 1: "bad request", 2: "bad action", 3: "bad instruction", 4: "bad match", 5: "flow mod failed",
}

var errorCodes = map[Error]string{
	{1, 9}:         "no such table",
	{2, 4}:         "bad output port",
	{2, 10}:        "an action does not suit the match",
	{3, 2}:         "bad table to go to",
	{4, 6}:         "unknown field",
	{4, 9}:         "a field's prerequisite is missing",
	{4, 10}:        "a field is matched twice",
	{5, 1}:         "the table is full",
	{5, 2}:         "no such table",
	{0xffff, 2313}: "a message of the bundle failed",
	{0xffff, 2314}: "the bundle timed out",
}

func (e Error) Error() string {
	text := errorCodes[e]
	if text == "" {
		text = errorTypes[e.Type]
	}
	if text == "" {
		text = "refused"
	}
	return fmt.Sprintf("%s (OpenFlow error %d/%d)", text, e.Type, e.Code)
}

func parseError(body []byte) error {
	if len(body) < 4 {
		return fmt.Errorf("%w: error of %d bytes", errMalformed, len(body))
	}
	return Error{be.Uint16(body), be.Uint16(body[2:])}
}
