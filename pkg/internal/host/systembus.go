package host

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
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

// busCall is a call of a D-Bus method.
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
	return systemBus{conn: conn}, err
}

// call invokes a method of a running daemon. It never starts one.
func (b systemBus) call(ctx context.Context, busName string, call busCall) *dbus.Call {
	object := b.conn.Object(busName, call.object)
	return object.CallWithContext(ctx, call.method, dbus.FlagNoAutoStart, call.arguments...)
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
	listUnitFiles := busCall{
		object:    "/org/freedesktop/systemd1",
		method:    "org.freedesktop.systemd1.Manager.ListUnitFilesByPatterns",
		arguments: []any{anyState, []string{name + ".service"}},
	}
	err := b.call(ctx, systemdBusName, listUnitFiles).Store(&files)
	return len(files) > 0, err
}
