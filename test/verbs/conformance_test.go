//go:build verbs

package verbs

import (
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/hermontest"
)

// checkLeaks fails a test that ends with more descriptors or goroutines than it
// began with.
func checkLeaks(t *testing.T) {
	descriptors := func() int {
		open, err := os.ReadDir("/proc/self/fd")
		check(t, err)
		return len(open)
	}
	before, running := descriptors(), goleak.IgnoreCurrent()
	t.Cleanup(func() {
		goleak.VerifyNone(t, running)
		if after := descriptors(); after > before {
			t.Errorf("%d descriptors leaked", after-before)
		}
	})
}

func TestConformance(t *testing.T) {
	hermontest.Run(t, func(t *testing.T) (a, b *hermon.Port) {
		checkLeaks(t)
		return openPort(t, "rxe0"), openPort(t, "rxe1")
	})
}
