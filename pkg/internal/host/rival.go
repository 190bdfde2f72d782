package host

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Rival is a CNI configuration that gives pods another network than Plait's.
type Rival struct {
	Problem string
	Remedy  string
}

// FindRival looks at the configuration that a runtime would choose over conf. One
// that leads to Plait is no rival: Multus's, or a copy of conf that a mesh has extended.
func FindRival(conf string) (Rival, bool) {
	path := firstAhead(conf)
	if path == "" {
		return Rival{}, false
	}
	plugin := firstPlugin(readObject(path))
	if leadsToPlait(plugin, conf) {
		return Rival{}, false
	}
	own := filepath.Base(conf)
	if isMultus(plugin) {
		return Rival{
			Problem: fmt.Sprintf("%s sorts ahead of %s, and Multus's default network there is not Plait", path, own),
			Remedy:  fmt.Sprintf("make %s Multus's default network", own),
		}, true
	}
	remedy := "remove it"
	if typeOf(plugin) == "flannel" {
		remedy = "remove it, or have the agent clean the node with the setting migrateFrom: flannel"
	}
	return Rival{
		Problem: fmt.Sprintf("%s sorts ahead of %s, so the container runtime uses that network", path, own),
		Remedy:  remedy,
	}, true
}

// ConfsOf returns the paths of the configurations in a directory whose first plugin is of a type.
func ConfsOf(dir, pluginType string) []string {
	return slices.DeleteFunc(confsIn(dir), func(path string) bool {
		return typeOf(firstPlugin(readObject(path))) != pluginType
	})
}

// CheckConfName returns an error unless runtimes read a file of this name as a list of plugins, which is what Plait writes.
func CheckConfName(path string) error {
	if filepath.Ext(path) == ".conflist" {
		return nil
	}
	return fmt.Errorf("--cni-conf %q must end in .conflist: Plait writes a list of plugins, "+
		"and container runtimes read no other file as such a list", path)
}

// IsOwnConf reports whether a file exists and gives pods Plait's network.
func IsOwnConf(path string) bool { return startsWithPlait(readObject(path)) }

// confExtensions are those of the files that a runtime loads.
var confExtensions = []string{".conf", ".conflist", ".json"}

// confsIn returns the paths of a directory's configuration files, in order.
func confsIn(dir string) []string {
	var paths []string
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains(confExtensions, filepath.Ext(entry.Name())) {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

// firstAhead returns the first configuration file that sorts ahead of conf, or "".
func firstAhead(conf string) string {
	paths := confsIn(filepath.Dir(conf))
	if len(paths) > 0 && filepath.Base(paths[0]) < filepath.Base(conf) {
		return paths[0]
	}
	return ""
}

// readObject returns nil for a file that cannot be read or parsed.
func readObject(path string) object {
	text, _ := os.ReadFile(path)
	parsed, _ := parseObject(text)
	return parsed
}

// firstPlugin returns the entry that makes a network's interface: the first of a list, or the only one.
func firstPlugin(network any) object {
	fields, _ := network.(object)
	plugins, _ := fields["plugins"].([]any)
	if len(plugins) == 0 {
		return fields
	}
	first, _ := plugins[0].(object)
	return first
}

func isMultus(plugin object) bool {
	name := typeOf(plugin)
	return name == "multus" || name == "multus-shim"
}

// leadsToPlait reports whether a plugin is Plait's, or is Multus with Plait as its default network.
func leadsToPlait(plugin object, conf string) bool {
	if !isMultus(plugin) {
		return typeOf(plugin) == PluginName
	}
	clusterNetwork, _ := plugin["clusterNetwork"].(string)
	if strings.Contains(clusterNetwork, "/") {
		// The path is as Multus's own container sees it, so only the file's name means anything here.
		name := filepath.Base(clusterNetwork)
		if name == filepath.Base(conf) {
			return true
		}
		return startsWithPlait(readObject(filepath.Join(filepath.Dir(conf), name)))
	}
	if clusterNetwork != "" {
		return clusterNetwork == networkName
	}
	delegates, _ := plugin["delegates"].([]any)
	return len(delegates) > 0 && startsWithPlait(delegates[0])
}

func startsWithPlait(network any) bool {
	return typeOf(firstPlugin(network)) == PluginName
}
