// Package soft models a ConnectX card between processes on one machine, plugged
// into the switch of package fabric.
//
// A packet is a header in a shared ring that points into the sender's registered
// memory. The receiving card makes every check and the one copy, and the send
// completes when it has. There is no thread for the card: its logic runs, under
// one mutex, inside the calls of whoever polls, posts or wakes, and a background
// goroutine steps in only for timers and when nobody does.
//
// In the order a packet travels: send.go, link.go, receive.go, cq.go, channel.go.
package soft

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

type provider struct {
	dir   string
	guids []ib.GUID
}

// New returns a provider with one single-port card for each GUID, named soft0,
// soft1 and so on. Their ports are up whenever a switch runs in dir.
func New(dir string, guids ...ib.GUID) hermon.Provider {
	return &provider{dir: dir, guids: guids}
}

// Fabric returns what New was given.
func (p *provider) Fabric() (dir string, guids []ib.GUID) { return p.dir, p.guids }

func deviceName(index int) hermon.DeviceName { return hermon.DeviceName(fmt.Sprint("soft", index)) }

func (p *provider) isPresent(guid ib.GUID) bool {
	_, err := os.Lstat(wire.UnpluggedPath(p.dir, guid))
	return err != nil
}

func (p *provider) Devices() (names []hermon.DeviceName, _ error) {
	for i, guid := range p.guids {
		if p.isPresent(guid) {
			names = append(names, deviceName(i))
		}
	}
	return names, nil
}

func (p *provider) Open(name hermon.DeviceName) (hermon.DeviceDriver, error) {
	for i, guid := range p.guids {
		if deviceName(i) == name && p.isPresent(guid) {
			return open(p.dir, guid)
		}
	}
	return nil, unix.ENODEV
}
