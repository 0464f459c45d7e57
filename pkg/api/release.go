package api

import "runtime/debug"

// release is set by the Makefile, through the linker.
var release string

// Release returns the version that the Makefile, or else the Go toolchain, stamped
// into the program.
func Release() string {
	if release != "" {
		return release
	}
	if info, found := debug.ReadBuildInfo(); found && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
