package main

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"
)

// errTimeout is the word by which the suite recognises a denied call. No other failure may print it.
var errTimeout = errors.New("TIMEOUT")

// connect makes one call, and prints nothing if that is answered.
func connect(args []string) error {
	flags := flag.NewFlagSet("connect", flag.ExitOnError)
	timeout := flags.Duration("timeout", 3*time.Second, "how long to wait for an answer")
	protocol := flags.String("protocol", "tcp", "tcp, udp or sctp")
	_ = flags.Parse(args) // it exits on an error
	server, err := netip.ParseAddrPort(flags.Arg(0))
	if err != nil {
		return fmt.Errorf("the server's address %q: %w", flags.Arg(0), err)
	}

	deadline := time.Now().Add(*timeout)
	switch *protocol {
	case "tcp":
		err = callTCP(server, deadline)
	case "udp":
		err = callUDP(server, deadline)
	case "sctp":
		err = callSCTP(server, deadline)
	default:
		err = fmt.Errorf("unknown protocol %q", *protocol)
	}
	if os.IsTimeout(err) {
		return errTimeout
	}
	return err
}

func callTCP(server netip.AddrPort, deadline time.Time) error {
	dialer := net.Dialer{Deadline: deadline}
	conn, err := dialer.Dial("tcp", server.String())
	if err != nil {
		return err
	}
	return conn.Close()
}

func callUDP(server netip.AddrPort, deadline time.Time) error {
	conn, err := net.Dial("udp", server.String())
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(deadline); err != nil {
		return err
	}
	if _, err := conn.Write([]byte("hostname")); err != nil {
		return err
	}
	_, err = conn.Read(make([]byte, maxPacket))
	return err
}
