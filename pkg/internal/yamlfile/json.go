package yamlfile

import (
	"encoding/json"
	"strconv"
)

// fromJSON rewrites what valid JSON allows and the YAML parser does not: tabs
// between values, and some characters and escapes within strings. Lines stay as they are.
func fromJSON(data []byte) []byte {
	out := make([]byte, 0, len(data))
	for len(data) > 0 {
		consumed := 1
		switch data[0] {
		case '\t':
			out = append(out, ' ')
		case '"':
			consumed = jsonStringLength(data)
			var text string
			_ = json.Unmarshal(data[:consumed], &text) // the JSON is valid
			out = strconv.AppendQuoteToASCII(out, text)
		default:
			out = append(out, data[0])
		}
		data = data[consumed:]
	}
	return out
}

// jsonStringLength returns the length, with both quotes, of the valid JSON string that data begins with.
func jsonStringLength(data []byte) int {
	i := 1
	for data[i] != '"' {
		if data[i] == '\\' {
			i++ // the next character is escaped
		}
		i++
	}
	return i + 1
}
