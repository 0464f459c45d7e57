//go:build system

// Package traffic sends pods' traffic through the real binaries and the software fabric.
package traffic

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

// pair starts two nodes with a pod each, on a network with those keys.
func pair(t *testing.T, keys ...string) (client, server *lab.Pod) {
	left, right := scene.TwoNodes(t, scene.Partitions)
	return scene.Pod(t, left, "client", red, keys...), scene.Pod(t, right, "server", red, keys...)
}
