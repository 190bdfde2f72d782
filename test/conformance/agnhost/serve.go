package main

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
)

const maxPacket = 1500

// serveHostname answers on one TCP or UDP port.
func serveHostname(args []string) error {
	flags := flag.NewFlagSet("serve-hostname", flag.ExitOnError)
	tcp := flags.Bool("tcp", false, "serve TCP")
	udp := flags.Bool("udp", false, "serve UDP")
	http := flags.Bool("http", true, "must be false")
	port := flags.String("port", "", "the port")
	_ = flags.Parse(args) // it exits on an error
	if *http || *tcp == *udp {
		return errors.New("the stand-in needs --http=false, and either --tcp or --udp")
	}
	if *tcp {
		return serveTCP(":" + *port)
	}
	return serveUDP(":" + *port)
}

// netexec answers on a UDP port of one address.
func netexec(args []string) error {
	flags := flag.NewFlagSet("netexec", flag.ExitOnError)
	flags.String("http-port", "", "ignored, since the suite never calls it")
	port := flags.String("udp-port", "", "the port")
	address := flags.String("udp-listen-addresses", "", "one address")
	_ = flags.Parse(args) // it exits on an error
	return serveUDP(net.JoinHostPort(*address, *port))
}

// porter answers on the SCTP port n that a variable SERVE_SCTP_PORT_n names.
func porter() error {
	var ports []uint16
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		number, found := strings.CutPrefix(name, "SERVE_SCTP_PORT_")
		if !found {
			continue
		}
		port, err := strconv.ParseUint(number, 10, 16)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		ports = append(ports, uint16(port))
	}
	if len(ports) != 1 {
		return errors.New("the stand-in needs exactly one variable SERVE_SCTP_PORT_n")
	}
	return serveSCTP(ports[0])
}

func serveTCP(address string) error {
	hostname, err := os.Hostname()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		_, _ = conn.Write([]byte(hostname)) // the client may have left
		_ = conn.Close()
	}
}

func serveUDP(address string) error {
	hostname, err := os.Hostname()
	if err != nil {
		return err
	}
	socket, err := net.ListenPacket("udp", address)
	if err != nil {
		return err
	}
	request := make([]byte, maxPacket)
	for {
		_, client, err := socket.ReadFrom(request)
		if err != nil {
			return err
		}
		if _, err := socket.WriteTo([]byte(hostname), client); err != nil {
			return err
		}
	}
}
