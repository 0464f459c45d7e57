package soft_test

import (
	"testing"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/hermontest"
)

func TestConformance(t *testing.T) {
	hermontest.Run(t, func(t *testing.T) (a, b *hermon.Port) {
		f := fabrictest.Start(t, "")
		return f.Port(t, guidA), f.Port(t, guidB)
	})
}
