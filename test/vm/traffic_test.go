//go:build vm

package vm

import (
	"fmt"
	"regexp"
	"strconv"
	"time"
)

const pingInterval = 20 * time.Millisecond

// traffic is a stream of pings and one TCP connection, from one pod to another.
type traffic struct {
	from *pod
	// files is the start of the names of the logs, in the sender's guest.
	files string
}

// loss is what became of the pings.
type loss struct {
	sent, lost int
	// longestGap is on the sender's clock.
	longestGap time.Duration
}

func (l loss) String() string {
	return fmt.Sprintf("%d of %d pings were lost, and the longest gap between replies was %s", l.lost, l.sent, l.longestGap)
}

// startTraffic returns once replies arrive.
func startTraffic(from, to *pod) *traffic {
	tr := &traffic{from: from, files: "/run/traffic-" + to.name}
	to.run("setsid socat TCP-LISTEN:7 PIPE </dev/null >/dev/null 2>&1 &")
	to.wait("ss -Hltn sport = 7", "LISTEN")
	from.run(fmt.Sprintf(`ping -n -D -i %[1]g %[2]s </dev/null >%[3]s.ping 2>&1 &
		echo $! >%[3]s.pid
		(
			exec 3<>/dev/tcp/%[2]s/7
			while echo line >&3 && read -r reply <&3; do echo "$reply"; read -r -t 0.1 <&3 || true; done
		) </dev/null >%[3]s.tcp 2>&1 &`, pingInterval.Seconds(), to.addresses[0], tr.files))
	tr.waitFlowing()
	return tr
}

// waitFlowing waits for further replies, to the pings and on the connection.
func (tr *traffic) waitFlowing() {
	tr.from.t.Helper()
	for _, count := range []string{"grep -c 'bytes from' " + tr.files + ".ping", "grep -cx line " + tr.files + ".tcp"} {
		before := tr.from.node.wait(count)
		tr.from.node.wait(fmt.Sprintf("test $(%s) -gt $((%s + 10))", count, before))
	}
}

var pingReply = regexp.MustCompile(`\[([\d.]+)\] \d+ bytes from \S+ icmp_seq=(\d+)`)

// stopPings counts up to the last ping that was answered, since later ones may have been on their way.
func (tr *traffic) stopPings() loss {
	log := tr.from.node.run(fmt.Sprintf("kill $(cat %s.pid); cat %[1]s.ping", tr.files))
	var result loss
	var previous time.Duration
	answered := map[int]struct{}{}
	for _, reply := range pingReply.FindAllStringSubmatch(log, -1) {
		// The expression admits only numbers.
		arrival, _ := time.ParseDuration(reply[1] + "s")
		sequence, _ := strconv.Atoi(reply[2])
		if len(answered) > 0 {
			result.longestGap = max(result.longestGap, arrival-previous)
		}
		previous = arrival
		answered[sequence] = struct{}{}
		result.sent = max(result.sent, sequence)
	}
	result.lost = result.sent - len(answered)
	return result
}
