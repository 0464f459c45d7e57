//go:build system

// Package isolation checks what a pod with NET_ADMIN and NET_RAW can do to others.
package isolation

import (
	"testing"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const red, blue = scene.Red, scene.Blue

var must = scene.Must

func TestMain(m *testing.M) {
	lab.Isolate()
	m.Run()
}
