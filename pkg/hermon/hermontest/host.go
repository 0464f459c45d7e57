package hermontest

import (
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	patience = 30 * time.Second
	// quiet is how long we watch for what must not happen. A slow machine can
	// only make such a check pass.
	quiet      = 50 * time.Millisecond
	memorySize = 768 << 10
	depth      = 128
	qkey       = ib.IPoIBQKey
)

// A host is a port with a protection domain and memory. What it makes is closed
// when its test ends.
type host struct {
	t      *testing.T
	port   *hermon.Port
	device *hermon.Device
	pd     *hermon.PD
	mr     *hermon.MR
	unused []byte
}

func newHost(t *testing.T, port *hermon.Port) *host {
	h := &host{t: t, port: port, device: port.Device()}
	h.pd = keep(h.device.AllocPD())(t)
	h.mr = keep(h.pd.AllocMR(memorySize))(t)
	h.unused = h.mr.Bytes()
	return h
}

// keep takes a constructor's results, and closes the object with the test unless
// the test has done so.
func keep[T io.Closer](object T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		t.Cleanup(func() {
			if err := object.Close(); err != nil && !errors.Is(err, hermon.ErrClosed) {
				t.Errorf("close %T: %v", object, err)
			}
		})
		return object
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("%s: got error %v, want %v", what, err, want)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(200 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func (h *host) isSoftRoCE() bool { return strings.HasPrefix(string(h.device.Name()), "rxe") }

// buffer returns registered memory full of noise, so that no two are alike.
func (h *host) buffer(size int) []byte {
	b := h.unused[:size:size]
	h.unused = h.unused[size:]
	for i := range b {
		b[i] = byte(rand.Uint32())
	}
	return b
}

// addressOf returns the way to a port, with a global route header only if needed.
func (h *host) addressOf(peer *host) hermon.Address {
	info := peer.port.Info()
	if h.port.Info().NeedsGRH {
		return hermon.Address{DLID: info.LID, Global: true, DGID: info.GID, HopLimit: 1}
	}
	return hermon.Address{DLID: info.LID}
}

func (h *host) handle(to hermon.Address) *hermon.AH {
	h.t.Helper()
	return keep(h.pd.CreateAH(h.port.Route(to)))(h.t)
}

func (h *host) cq() *hermon.CQ {
	h.t.Helper()
	return keep(h.device.CreateCQ(hermon.CQConfig{Size: 8 * depth}))(h.t)
}

func (h *host) config(kind hermon.QPType) hermon.QPConfig {
	h.t.Helper()
	return hermon.QPConfig{Type: kind, Depths: hermon.Depths{Send: depth, Receive: depth}, SendCQ: h.cq(), ReceiveCQ: h.cq()}
}

func (h *host) sharedConfig(kind hermon.QPType, srq *hermon.SRQ) hermon.QPConfig {
	h.t.Helper()
	config := h.config(kind)
	config.SRQ, config.Depths.Receive = srq, 0
	return config
}
