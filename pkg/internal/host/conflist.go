package host

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"reflect"
	"slices"

	"github.com/plait-net/plait/pkg/api"
)

const (
	networkName = "plait"
	portmapName = "portmap"
)

// retiredBandwidthEntry is how earlier releases chained the stock bandwidth plugin.
// An entry of that type with other fields is someone else's.
var retiredBandwidthEntry = object{"type": "bandwidth", "capabilities": object{"bandwidth": true}}

// object is a JSON object. Its numbers keep their text.
type object = map[string]any

// ownEntries says what Plait's entries in the conflist should be.
type ownEntries struct {
	socket  string
	portmap bool
}

func (own ownEntries) plaitEntry() object {
	entry := object{"type": PluginName, "capabilities": object{"bandwidth": true}}
	if own.socket != api.DefaultSocket {
		entry["socket"] = own.socket
	}
	return entry
}

func portmapEntry() object {
	return object{"type": portmapName, "capabilities": object{"portMappings": true}}
}

// parseObject reads a file that holds one JSON object.
func parseObject(text []byte) (object, error) {
	if !json.Valid(text) {
		return nil, errors.New("it is not JSON")
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	var parsed object
	if err := decoder.Decode(&parsed); err != nil || parsed == nil {
		return nil, errors.New("it is not a JSON object")
	}
	return parsed, nil
}

// typeOf returns the plugin that an entry names, or "".
func typeOf(entry any) string {
	fields, _ := entry.(object)
	name, _ := fields["type"].(string)
	return name
}

// mergeInto returns a conflist with Plait's entries as they should be, and all else as it is.
func (own ownEntries) mergeInto(conflist object) object {
	plugins, _ := conflist["plugins"].([]any)
	merged := object{}
	maps.Copy(merged, conflist)
	merged["cniVersion"] = cniVersion
	merged["name"] = networkName
	merged["plugins"] = own.mergePlugins(plugins)
	return merged
}

// mergePlugins puts Plait's plugin first, since it makes the interface that the others work on.
// portmap keeps its place in the list, or else comes second.
func (own ownEntries) mergePlugins(have []any) []any {
	plugins := []any{own.plaitEntry()}
	needsPortmap := own.portmap
	for _, entry := range have {
		name := typeOf(entry)
		switch {
		case name == portmapName && needsPortmap:
			plugins = append(plugins, portmapEntry())
			needsPortmap = false
		case isOwnEntry(entry):
			// It is in the list already, or not wanted.
		case name == "":
			// No runtime would load the file with it.
		default:
			plugins = append(plugins, entry)
		}
	}
	if needsPortmap {
		plugins = slices.Insert(plugins, 1, any(portmapEntry()))
	}
	return plugins
}

// isOwnEntry reports whether an entry is one that this or an earlier release writes.
func isOwnEntry(entry any) bool {
	name := typeOf(entry)
	return name == PluginName || name == portmapName || reflect.DeepEqual(entry, retiredBandwidthEntry)
}
