package partition

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// PortStatus describes one port of a card.
type PortStatus struct {
	Name     string    `json:"name"` // mlx5_2:1
	GUID     ib.GUID   `json:"guid"`
	Firmware string    `json:"firmware"`
	State    string    `json:"state"`
	Active   bool      `json:"active"`
	RoCE     bool      `json:"roce"`
	LID      ib.LID    `json:"lid"`
	SMLID    ib.LID    `json:"smLid"`
	MTU      int       `json:"mtu"`
	Mbps     int       `json:"mbps"`
	PKeys    []ib.PKey `json:"pkeys"`
	// Drops are the card's own, which only PortsWithDrops asks for.
	Drops map[hermon.DropReason]uint64 `json:"drops,omitempty"`
}

// Ports lists the usable cards' ports. The error tells of cards left out, or that
// there are none.
func (m *Manager) Ports() ([]PortStatus, error) { return m.ports(false) }

// PortsWithDrops is Ports, and waits for the cards' firmware.
func (m *Manager) PortsWithDrops() ([]PortStatus, error) { return m.ports(true) }

func (m *Manager) ports(withDrops bool) ([]PortStatus, error) {
	ports, release, err := scan(m.config.Registry)
	defer release()
	var statuses []PortStatus
	for _, port := range ports {
		info := port.Info()
		status := PortStatus{
			Name: port.String(), GUID: guidOf(port), Firmware: port.Device().Info().Firmware,
			State: info.State.String(), Active: info.State == hermon.PortActive, RoCE: info.RoCE,
			LID: info.LID, SMLID: info.SMLID, MTU: info.MTU.Bytes(), Mbps: info.Mbps, PKeys: info.Memberships(),
		}
		if withDrops {
			status.Drops = port.Drops()
		}
		statuses = append(statuses, status)
	}
	return statuses, err
}

// scan returns the ports of the usable cards, which are held until release.
func scan(registry *hermon.Registry) (ports []*hermon.Port, release func(), err error) {
	devices, err := registry.Scan()
	for _, device := range devices {
		ports = append(ports, device.Ports()...)
	}
	// Only a card that has gone closes here, and it cannot be expected to close well.
	return ports, func() { _ = registry.Release(devices...) }, err
}

func guidOf(port *hermon.Port) ib.GUID { return port.Info().GID.GUID() }

// usable says why a partition cannot run on a port now. The P_Key table of a port
// that is not active says nothing of what the subnet manager will give it.
func usable(port *hermon.Port, pkey ib.PKey) error {
	if state := port.Info().State; state != hermon.PortActive {
		return fmt.Errorf("%w: port %s is %s: check its cable, and that a subnet manager runs", ErrTryLater, port, state)
	}
	_, _, err := port.PKeyFor(pkey)
	return err
}

// A Selector holds the keys of a network config that choose a port.
type Selector struct {
	PKey   ib.PKey // zero if Master gives it
	Device string  // mlx5_2 or mlx5_2:1
	Master string  // a kernel IPoIB interface
}

// Choose finds the port and partition that a network means: the first active port
// that fits. It is for the caller to keep to a choice once made. Errors wrap
// ErrInvalid, ErrTryLater, hermon.ErrNoDevice or hermon.ErrNoPKey.
func (m *Manager) Choose(selector Selector) (Key, error) {
	ports, release, leftOut := scan(m.config.Registry)
	defer release()
	if len(ports) == 0 {
		return Key{}, cmp.Or(leftOut, hermon.ErrNoDevice)
	}
	ports, pkey, err := selector.Narrow(ports)
	if err != nil {
		return Key{}, errors.Join(err, leftOut)
	}
	var faults []error
	for _, port := range ports {
		err := usable(port, pkey)
		if err == nil {
			return Key{GUID: guidOf(port), PKey: pkey}, nil
		}
		faults = append(faults, err)
	}
	// Unplugged ports are common, and must not turn a wrong P_Key into a wait.
	if slices.ContainsFunc(faults, func(err error) bool { return errors.Is(err, hermon.ErrNoPKey) }) {
		for i, fault := range faults {
			if errors.Is(fault, ErrTryLater) {
				faults[i] = fmt.Errorf("port %s is %s", ports[i], ports[i].Info().State)
			}
		}
	}
	return Key{}, errors.Join(append(faults, leftOut)...)
}

// Narrow returns the ports that the selector allows, and its P_Key.
func (s Selector) Narrow(all []*hermon.Port) (ports []*hermon.Port, pkey ib.PKey, err error) {
	for _, port := range all {
		if s.Device == "" || s.Device == port.String() || s.Device == string(port.Device().Name()) {
			ports = append(ports, port)
		}
	}
	switch {
	case len(ports) == 0:
		return nil, 0, fmt.Errorf("%w: device %q is not here; the ports are %v", ErrInvalid, s.Device, all)
	case s.Master != "":
		return s.followMaster(ports)
	case !s.PKey.IsValid():
		return nil, 0, fmt.Errorf("%w: pkey or master is required", ErrInvalid)
	}
	// A RoCE port fits every P_Key, so a host's Ethernet card would take its pods off
	// the partition whenever it came first, or the InfiniBand port was down.
	if infiniBand := slices.DeleteFunc(slices.Clone(ports), func(p *hermon.Port) bool { return p.Info().RoCE }); len(infiniBand) > 0 {
		ports = infiniBand
	}
	return ports, s.PKey.Full(), nil
}

func (s Selector) followMaster(ports []*hermon.Port) ([]*hermon.Port, ib.PKey, error) {
	var names []string
	var faults []error
	for _, port := range ports {
		interfaces, err := kernelInterfaces(port)
		faults = append(faults, err)
		for _, found := range interfaces {
			switch {
			case found.Name != s.Master:
				names = append(names, found.Name)
			case s.PKey.IsValid() && !s.PKey.SamePartition(found.PKey):
				return nil, 0, fmt.Errorf("%w: master %q is on partition %s, but pkey is %s: leave one out, or name the port with device", ErrInvalid, s.Master, found.PKey.Full(), s.PKey.Full())
			default:
				return []*hermon.Port{port}, found.PKey.Full(), nil
			}
		}
	}
	missing := fmt.Errorf("%w: master %q is not an IPoIB interface of ports %v, which have %q: name one of those, or use pkey", ErrInvalid, s.Master, ports, names)
	return nil, 0, errors.Join(missing, errors.Join(faults...))
}

func kernelInterfaces(port *hermon.Port) ([]hermon.KernelInterface, error) {
	groups, err := port.OpenKernelGroups()
	if err != nil {
		return nil, err
	}
	interfaces, err := groups.Interfaces()
	return interfaces, errors.Join(err, groups.Close())
}
