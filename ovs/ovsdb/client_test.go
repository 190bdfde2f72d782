package ovsdb

import (
	"bytes"
	"encoding/json"
	"io"
	"net"
	"reflect"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// scripted returns a client whose server answers the first request with reply, and hangs up.
func scripted(t *testing.T, reply io.Reader) *Client {
	ours, theirs := net.Pipe()
	go func() {
		defer theirs.Close()
		if json.NewDecoder(theirs).Decode(new(message)) == nil {
			go func() { _, _ = io.Copy(io.Discard, theirs) }()
			_, _ = io.Copy(theirs, reply)
		}
	}()
	c := open(buffered{ours})
	t.Cleanup(c.Close)
	return c
}

// buffered takes writes after the far end has hung up, so that all it has sent is still read.
type buffered struct {
	net.Conn
}

func (c buffered) Write(b []byte) (int, error) {
	_, _ = c.Conn.Write(b)
	return len(b), nil
}

func TestBadReplyFailsTheTransaction(t *testing.T) {
	for want, reply := range map[string]string{
		"unexpected EOF":                 `{"id":1,"result":[{"cou`,
		"closed the connection":          `{"id":2,"result":[{}]}`,
		"exceeds 32 MiB":                 `{"id":1,"result":"` + strings.Repeat("x", maxMessage),
		"update in Port: constraint":     `{"id":1,"error":null,"result":[{"error":"constraint violation","details":"no"}]}`,
		"commit: referential":            `{"id":1,"error":null,"result":[{"count":1},{"error":"referential integrity"}]}`,
		"0 results for 1":                `{"id":1,"error":null,"result":[]}`,
		`refused: "unknown database"`:    `{"id":1,"error":"unknown database"}`,
		"invalid character":              `<html>`,
		"cannot unmarshal array into Go": `[]`,
	} {
		err := scripted(t, strings.NewReader(reply)).Transact(t.Context(), "db", Update("Port", "id", Row{}))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the reply %.60s gives %v, which lacks %q", reply, err, want)
		}
	}
}

type row struct {
	Ports  Set[UUID]        `json:"ports"`
	Number Set[int]         `json:"number"`
	Labels Map[string, int] `json:"labels"`
}

const initial = `{"id":1,"result":{"T":{` +
	`"a":{"new":{"ports":["uuid","p"],"number":["set",[]],"labels":["map",[["k",1]]]}},` +
	`"b":{"new":{"number":4}}}}}`

func follow(t *testing.T, stream []byte) map[UUID]row {
	rows := map[UUID]row{}
	c := scripted(t, bytes.NewReader(stream))
	_ = c.Monitor(t.Context(), "db", nil, func(changes Changes) error { return Apply(changes, "T", rows) })
	<-c.Done()
	c.Close()
	return rows
}

func TestMonitorAppliesUpdatesInOrderAndPastAnEcho(t *testing.T) {
	const echo = `{"id":"e","method":"echo","params":[]}`
	const deletion = `{"id":null,"method":"update","params":["monitor",{"T":{"b":{"old":{}}}}]}`
	rows := follow(t, []byte(initial+echo+deletion))
	if want := (map[UUID]row{"a": {Set[UUID]{"p"}, Set[int]{}, Map[string, int]{"k": 1}}}); !reflect.DeepEqual(rows, want) {
		t.Errorf("the rows are %v", rows)
	}
}

func FuzzMonitor(f *testing.F) {
	f.Add([]byte(initial + `{"method":"update","params":[0,{"T":{"a":{"new":{"ports":["set",[["uuid","q"]]]}}}}]}`))
	f.Fuzz(func(t *testing.T, stream []byte) {
		for _, r := range follow(t, stream) {
			text, err := json.Marshal(r)
			if err != nil || json.Unmarshal(text, new(row)) != nil {
				t.Fatalf("%v is written as %s, which does not read back: %v", r, text, err)
			}
		}
	})
}
