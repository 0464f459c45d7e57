package hermon

import (
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// An Address is the way to a port or a group, as a path or group record gives it.
type Address struct {
	DLID ib.LID
	SL   ib.SL
	Rate ib.Rate

	// Global adds a global route header made of the fields below.
	Global       bool
	DGID         ib.GID
	FlowLabel    uint32
	HopLimit     uint8
	TrafficClass uint8
}

// A Route is an Address together with the local end.
type Route struct {
	Address
	Port     PortNumber
	GIDIndex uint8
}

// Route returns the way to an address from this port.
func (p *Port) Route(to Address) Route {
	return Route{Address: to, Port: p.number, GIDIndex: p.Info().GIDIndex}
}

func (d *Device) checkRoute(route Route) error {
	port, err := d.Port(route.Port)
	if err != nil {
		return err
	}
	switch info := port.Info(); {
	case route.SL > 15 || route.FlowLabel >= 1<<20:
		return fmt.Errorf("%w: service level %d, flow label %#x", ErrInvalid, route.SL, route.FlowLabel)
	case !route.Global && (info.NeedsGRH || route.DLID.IsMulticast()):
		return fmt.Errorf("%w: from %s, the address of LID %#x needs a global route header", ErrInvalid, port, route.DLID)
	case route.DLID == 0 && !info.RoCE:
		return fmt.Errorf("%w: an InfiniBand address needs a LID", ErrInvalid)
	}
	return nil
}

// An AH is a route made ready for datagram sends.
type AH struct {
	object
	driver AHDriver
}

// CreateAH makes an address handle. On RoCE it may block for a second.
func (pd *PD) CreateAH(route Route) (*AH, error) {
	if err := pd.device.checkRoute(route); err != nil {
		return nil, err
	}
	ah := &AH{}
	err := ah.create("address handle", func() (err error) {
		if ah.driver, err = pd.driver.CreateAH(route); err != nil {
			return fmt.Errorf("create an address handle for LID %#x, GID %s: %w", route.DLID, route.DGID, err)
		}
		return nil
	}, &pd.object)
	if err != nil {
		return nil, err
	}
	return ah, nil
}

// Driver returns the provider's own handle, for its PostSend.
func (ah *AH) Driver() AHDriver { return ah.driver }

// Close frees the handle. The sends that use it must have completed.
func (ah *AH) Close() error { return ah.destroy(ah.driver) }
