package agent

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// Capture writes without end.
func (*fakePartition) Capture(_ context.Context, out io.Writer, _ int) (uint64, error) {
	for {
		if _, err := out.Write(make([]byte, 4096)); err != nil {
			return 0, err
		}
	}
}

func (*fakePartition) ProbePeer(context.Context, netip.Addr) (ipoib.LinkAddr, error) {
	return ipoib.LinkAddr{}, errors.ErrUnsupported
}

func TestCaptureEndsThoughNobodyReads(t *testing.T) {
	unread, out, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer unread.Close()
	defer out.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := capture(ctx, &fakePartition{}, out, 0); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the capture ended with %v", err)
	}
}

func TestRates(t *testing.T) {
	at := func(second int64, count uint64) *Report {
		return &Report{Time: time.Unix(second, 0), Partitions: []partition.Status{{Instance: &ipoib.Status{
			Traffic: ipoib.Traffic{FramesSent: ipoib.Count{Packets: count, Bytes: 1000 * count}},
			Drops:   map[string]uint64{"no_path": count},
		}}}}
	}
	for name, test := range map[string]struct {
		earlier       *Report
		traffic, drop string
	}{
		"growth":        {at(10, 1000), "5000 5000000 2.0k 16.0M", "5000 2.0k"},
		"restart":       {at(10, 9000), "5000 5000000 2.5k 20.0M", "5000 2.5k"},
		"new partition": {&Report{Time: time.Unix(10, 0)}, "5000 5000000 2.5k 20.0M", "5000 2.5k"},
		"clock set":     {at(20, 1000), "5000 5000000 - -", "5000 -"},
	} {
		var out strings.Builder
		if err := at(12, 5000).WriteTables(&out, test.earlier); err != nil {
			t.Fatal(err)
		}
		if text := strings.Join(strings.Fields(out.String()), " "); !strings.Contains(text, test.traffic) || !strings.HasSuffix(text, test.drop) {
			t.Errorf("%s: want %q and %q in\n%s", name, test.traffic, test.drop, &out)
		}
	}
}
