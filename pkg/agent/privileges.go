package agent

import (
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// Privileges says what a process lacks of an agent's rights.
type Privileges struct {
	MissingCapabilities []string `json:"missingCapabilities,omitempty"`
	// Memlock is how many bytes it may pin, if there is a limit.
	Memlock *uint64 `json:"memlock,omitempty"`
}

// OwnPrivileges describes the calling process.
func OwnPrivileges() (p Privileges) {
	var held [2]unix.CapUserData
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &held[0]) // a failure leaves none held
	for _, capability := range []struct {
		bit  int
		name string
	}{{unix.CAP_NET_ADMIN, "CAP_NET_ADMIN"}, {unix.CAP_NET_RAW, "CAP_NET_RAW"}, {unix.CAP_SYS_ADMIN, "CAP_SYS_ADMIN"}} {
		if held[0].Effective&(1<<capability.bit) == 0 {
			p.MissingCapabilities = append(p.MissingCapabilities, capability.name)
		}
	}
	if limit, limited := hermon.MemlockLimit(); limited {
		p.Memlock = &limit
	}
	return p
}
