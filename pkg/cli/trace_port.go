package cli

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/plait-net/plait/pkg/api"
)

// portFlag is the value of --port: a number, or the name of a Service's port.
type portFlag struct {
	number uint16
	name   string
	given  bool
}

func (p *portFlag) Type() string { return "port" }

func (p *portFlag) String() string {
	if p.name != "" {
		return p.name
	}
	return strconv.Itoa(int(p.number))
}

func (p *portFlag) Set(text string) error {
	number, err := strconv.ParseUint(text, 0, 16)
	switch {
	case err == nil:
		*p = portFlag{number: uint16(number), given: true}
	case errors.Is(err, strconv.ErrSyntax) && len(validation.IsDNS1123Label(text)) == 0:
		*p = portFlag{name: text, given: true}
	default:
		return errors.New("it must be a number up to 65535, or the name of a Service's port")
	}
	return nil
}

// hasPort reports whether a frontend has the port of --port, if that is given.
func (t *tracer) hasPort(frontend api.Frontend) bool {
	if t.port.name != "" {
		return frontend.PortName == t.port.name
	}
	return !t.port.given || frontend.Address.Port() == t.port.number
}

// hasProtocol reports whether a frontend has the protocol of --protocol. A port's name needs no such flag.
func (t *tracer) hasProtocol(frontend api.Frontend) bool {
	if t.port.name != "" && !t.protocolGiven {
		return true
	}
	return strings.EqualFold(frontend.Protocol, t.protocol)
}

// wantedPort puts the flags into words that follow "has no".
func (t *tracer) wantedPort() string {
	if t.port.name != "" && !t.protocolGiven {
		return "port " + t.port.name
	}
	return fmt.Sprintf("%s port %s", t.protocol, &t.port)
}

// choosePort sets the port and the protocol to those of the one frontend of a Service that the flags leave.
// Without --protocol, TCP goes before the others.
func (t *tracer) choosePort(serviceName string, frontends []api.Frontend) error {
	candidates := filter(frontends, t.hasPort)
	if ofProtocol := filter(candidates, t.hasProtocol); len(ofProtocol) > 0 || t.protocolGiven {
		candidates = ofProtocol
	}
	switch ports := describePorts(candidates); {
	case len(ports) == 0:
		return fmt.Errorf("the Service %s has no such port; it has %s", serviceName, abridge(describePorts(frontends)))
	case len(ports) > 1:
		return fmt.Errorf("say which port of Service %s with --port: %s", serviceName, abridge(ports))
	}
	t.port = portFlag{number: candidates[0].Address.Port(), given: true}
	t.protocol = strings.ToLower(candidates[0].Protocol)
	return nil
}

// describePorts names each port once, although it has a frontend in each family.
func describePorts(frontends []api.Frontend) []string {
	var ports []string
	for _, frontend := range frontends {
		port := strings.TrimSpace(fmt.Sprintf("%s %d/%s", frontend.PortName, frontend.Address.Port(), frontend.Protocol))
		if !slices.Contains(ports, port) {
			ports = append(ports, port)
		}
	}
	return ports
}
