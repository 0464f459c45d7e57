package hermon

import (
	"testing"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

func TestPKeyFor(t *testing.T) {
	card := newFakeCard()
	port := newRig(t, card).device.Ports()[0]
	wantEntry := func(pkey ib.PKey, wantIndex uint16, want ib.PKey) {
		t.Helper()
		if index, entry, err := port.PKeyFor(pkey); index != wantIndex || entry != want || err != nil {
			t.Errorf("%s: got %s at %d and error %v, want %s at %d", pkey, entry, index, err, want, wantIndex)
		}
	}
	wantEntry(0x0010, 3, 0x8010)
	wantEntry(0x8020, 4, 0x0020)
	for _, absent := range []ib.PKey{0x8030, 0x8000} {
		_, _, err := port.PKeyFor(absent)
		wantError(t, absent.String(), err, ErrNoPKey, "[0xffff 0x0010 0x8010 0x0020]", "0x0000000000100001")
	}

	card.locked(func() { card.port.RoCE = true })
	_, err := port.Refresh()
	wantError(t, "Refresh", err, nil)
	wantEntry(0x8030, 0, 0xffff)
	_, err = port.OpenSA()
	wantError(t, "OpenSA", err, ErrInvalid, "RoCE")
}

func TestBadRoutesAreRefused(t *testing.T) {
	r := newRig(t, newFakeCard())
	for name, route := range map[string]Route{
		"no such port":          {Address: Address{DLID: 1}, Port: 3},
		"no LID":                {Port: 1},
		"multicast with no GRH": {Address: Address{DLID: 0xc000}, Port: 1},
		"service level":         {Address: Address{DLID: 1, SL: 16}, Port: 1},
		"flow label":            {Address: Address{DLID: 1, FlowLabel: 1 << 20}, Port: 1},
	} {
		_, err := r.pd.CreateAH(route)
		wantError(t, name, err, ErrInvalid)
	}
}

func TestOneBadPortSpoilsNoOther(t *testing.T) {
	card := newFakeCard()
	card.fail("QueryPort 2", errInjected)
	ports := newRig(t, card).device.Ports()
	if ports[0].Info().State != PortActive || ports[1].Info().State != PortDown {
		t.Errorf("the ports are %s and %s", ports[0].Info().State, ports[1].Info().State)
	}
	card.fail("QueryPort 1", errInjected)
	_, err := Open(fakeProvider{"card": card}, "card")
	wantError(t, "a card without a good port", err, errInjected)
}
