package main

import (
	"errors"
	"net"
	"syscall"
	"testing"
)

// If a refusal were reported as a timeout, the suite would take a dead server for a policy that works.
func TestOnlySilenceIsATimeout(t *testing.T) {
	expect := func(protocol string, server net.Addr, want error) {
		t.Helper()
		err := connect([]string{"--timeout=1s", "--protocol=" + protocol, server.String()})
		if !errors.Is(err, want) {
			t.Errorf("a call over %s ended with %v, want %v", protocol, err, want)
		}
	}

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	expect("tcp", listener.Addr(), nil)
	_ = listener.Close()
	expect("tcp", listener.Addr(), syscall.ECONNREFUSED)

	silent, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	expect("udp", silent.LocalAddr(), errTimeout)
	_ = silent.Close()
	expect("udp", silent.LocalAddr(), syscall.ECONNREFUSED)
}
