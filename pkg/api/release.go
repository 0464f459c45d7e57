package api

import "runtime/debug"

// Release returns the version that the Go toolchain stamped into the program.
func Release() string {
	if info, found := debug.ReadBuildInfo(); found && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
