//go:build kind

package kind

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"time"

	"github.com/plait-net/plait/test/lab"
)

// startPing has a pod ping an address a hundred times a second. The returned function fails the test if one was lost.
func (c *cluster) startPing(pod, to string) (stop func()) {
	ping := c.command(fmt.Sprintf("kubectl exec %s -- sh -c 'echo $$ >/tmp/ping.pid; exec ping -i 0.01 -w 900 %s'", pod, to))
	pipe, output, err := os.Pipe()
	lab.Must(c.t, err)
	c.t.Cleanup(func() { _ = pipe.Close() })
	ping.Stdout = output
	lab.Must(c.t, errors.Join(ping.Start(), output.Close(), pipe.SetDeadline(time.Now().Add(patience))))
	replies, log := bufio.NewReader(pipe), make(chan []byte, 1)
	_, err = replies.Peek(200) // the first replies
	lab.Must(c.t, err)
	go func() {
		text, _ := io.ReadAll(replies)
		log <- text
	}()
	return func() {
		c.run("kubectl exec %s -- sh -c 'ping -c 1 %s && kill -INT $(cat /tmp/ping.pid)'", pod, to)
		text := string(lab.Receive(c.t, "the ping ends", log))
		lab.Must(c.t, ping.Wait())
		c.mustHaveLostNone(text)
	}
}

// mustHaveLostNone reads the output of ping.
func (c *cluster) mustHaveLostNone(text string) {
	// The last request may have been on its way when the ping was stopped.
	sent, _ := strconv.Atoi(regexp.MustCompile(`(\d+) packets transmitted`).FindStringSubmatch(text)[1])
	answered := map[string]bool{}
	for _, match := range regexp.MustCompile(`seq=(\d+) `).FindAllStringSubmatch(text, -1) {
		answered[match[1]] = true
	}
	c.t.Logf("%d pings were sent, and %d answered", sent, len(answered))
	for i := range sent - 1 {
		if !answered[strconv.Itoa(i)] {
			c.t.Fatalf("ping %d of %d was lost", i, sent)
		}
	}
	if sent < 100 {
		c.t.Error("that is too few to span the upgrade")
	}
}
