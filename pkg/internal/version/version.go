// Package version holds the version that all of Plait's programs report.
package version

import (
	"runtime/debug"
	"strings"
)

// release is set by the linker, to what deploy/release/version.sh prints.
var release string

// String returns the version, such as 1.2.3. A program that was built without make has the one that Go gave its module.
func String() string {
	if release != "" {
		return release
	}
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return "unknown"
	}
	return strings.TrimPrefix(info.Main.Version, "v")
}
