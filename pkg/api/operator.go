package api

import (
	"context"
	"net/netip"
	"os"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// The verbs of `ib-agent capture` and `ib-agent doctor`. Both come with a Target,
// and are answered in Response.Report.
const (
	// Capture comes with the descriptor to write to, and lasts until the client
	// closes its half of the connection.
	Capture Verb = "CAPTURE"
	Probe   Verb = "PROBE"
)

// A Target is the open partition that an operator's request is about.
type Target struct {
	GUID    ib.GUID    `json:"guid"`
	PKey    ib.PKey    `json:"pkey"`
	SnapLen int        `json:"snapLen,omitempty"` // CAPTURE
	Peer    netip.Addr `json:"peer,omitzero"`     // PROBE
}

// Hold is Call for a request that lasts until ctx ends.
func (c Client) Hold(ctx context.Context, request Request, file *os.File) (*Response, error) {
	conn, err := c.dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return c.exchange(conn, request, file, func() {
		_ = conn.SetDeadline(time.Time{}) // it worked a moment ago
		context.AfterFunc(ctx, func() {
			// If these fail, the exchange is over.
			_ = conn.SetDeadline(time.Now().Add(callTimeout))
			_ = conn.CloseWrite()
		})
	})
}
