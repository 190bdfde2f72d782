package ovs

import "maps"

// Interface is how a port is configured in the database.
type Interface struct {
	// Type is as in Port.
	Type    string
	Options map[string]string
}

// Interface returns the configuration of a port on any bridge, or false if there is none of that name.
func (d *Database) Interface(name string) (Interface, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, row := range d.interfaces {
		if row.Name == name {
			return Interface{Type: row.Type, Options: maps.Clone(row.Options)}, true
		}
	}
	return Interface{}, false
}
