package subnet

import (
	"errors"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

func TestNamedGroupsGoByMADBesideTheKernel(t *testing.T) {
	n, _ := startBesideKernel(t, quick, interfaceUp)
	want := Named{MGID: ib.GID{0xff, 0x12, 0xe0, 0x1b, 15: 1}, PKey: storage, QKey: 0x80020002}
	if _, err := n.JoinNamed(t.Context(), want, nil); !errors.Is(err, ErrNoGroup) {
		t.Fatalf("a missing group gave %v", err)
	}
	want.Create = true
	m := must(n.JoinNamed(t.Context(), want, nil))
	n.awaitHeld(m, ViaMAD)
	if got := groupOf(m).QKey; got != want.QKey {
		t.Errorf("created with Q_Key %s", got)
	}
	for _, other := range []Named{{MGID: want.MGID, PKey: storage, QKey: 1}, {MGID: want.MGID, PKey: storage, QKey: want.QKey, MinMTU: ib.MTU4096 + 1}} {
		if _, err := n.JoinNamed(t.Context(), other, nil); err == nil || !strings.Contains(err.Error(), "has Q_Key 0x80020002") {
			t.Errorf("%+v gave %v", other, err)
		}
	}
	m.Leave()
	n.awaitState(want.MGID, 0)
}
