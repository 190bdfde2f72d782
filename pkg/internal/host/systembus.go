package host

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/godbus/dbus/v5"
)

// The host's daemons are reached through D-Bus, which works from a container that sees no host process.

const (
	busSocket      = "run/dbus/system_bus_socket"
	busTimeout     = 5 * time.Second
	systemdBusName = "org.freedesktop.systemd1"
)

var errNoBus = errors.New("the host has no D-Bus")

type busCall struct {
	object    dbus.ObjectPath
	method    string
	arguments []any
}

// systemBus is a connection that lasts as long as its context.
type systemBus struct{ conn *dbus.Conn }

func connectBus(ctx context.Context, root string) (systemBus, error) {
	socket := filepath.Join(root, busSocket)
	if _, err := os.Stat(socket); errors.Is(err, fs.ErrNotExist) {
		return systemBus{}, errNoBus
	}
	conn, err := dbus.Connect("unix:path="+dbus.EscapeBusAddressValue(socket), dbus.WithContext(ctx))
	return systemBus{conn}, err
}

// call never starts a daemon.
func (b systemBus) call(ctx context.Context, busName string, call busCall) *dbus.Call {
	return b.conn.Object(busName, call.object).CallWithContext(ctx, call.method, dbus.FlagNoAutoStart, call.arguments...)
}

// names returns the bus names of the programs that are running.
func (b systemBus) names(ctx context.Context) (names []string, err error) {
	err = b.conn.BusObject().CallWithContext(ctx, "org.freedesktop.DBus.ListNames", 0).Store(&names)
	return names, err
}

// hasService reports whether a systemd service is installed, be it running or not.
func (b systemBus) hasService(ctx context.Context, name string) (bool, error) {
	var anyState []string
	var files []struct{ Path, State string }
	err := b.call(ctx, systemdBusName, busCall{
		object:    "/org/freedesktop/systemd1",
		method:    "org.freedesktop.systemd1.Manager.ListUnitFilesByPatterns",
		arguments: []any{anyState, []string{name + ".service"}},
	}).Store(&files)
	return len(files) > 0, err
}

// askToReload makes the daemon read its files again, if it is running.
func (d daemon) askToReload(ctx context.Context, root string) error {
	if d.busName == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	bus, err := connectBus(ctx, root)
	if errors.Is(err, errNoBus) {
		return nil
	}
	if err != nil {
		return err
	}
	running, err := bus.names(ctx)
	if err != nil || !slices.Contains(running, d.busName) {
		return err
	}
	return bus.call(ctx, d.busName, d.reload).Err
}

// absentDaemons returns the daemons that are not installed, though their folders may exist.
// The kubelet makes the folders that it mounts into the agent's pod, so there they prove nothing.
func absentDaemons(ctx context.Context, root string) (map[string]bool, error) {
	absent := map[string]bool{}
	if filepath.Clean(root) == "/" {
		return absent, nil
	}
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	bus, err := connectBus(ctx, root)
	if errors.Is(err, errNoBus) {
		for _, daemon := range daemons {
			absent[daemon.name] = daemon.needsBus
		}
		return absent, nil
	}
	if err != nil {
		return nil, err
	}
	running, err := bus.names(ctx)
	if err != nil {
		return nil, err
	}
	for _, daemon := range daemons {
		installed := slices.Contains(running, daemon.busName)
		switch {
		case installed:
		case slices.Contains(running, systemdBusName):
			installed, err = bus.hasService(ctx, daemon.name)
			if err != nil {
				return nil, err
			}
		default:
			// Without systemd, a daemon that is only stopped looks absent. Its drop-in stays.
			_, err := os.Lstat(filepath.Join(root, daemon.dropIn))
			installed = err == nil
		}
		absent[daemon.name] = !installed
	}
	return absent, nil
}
