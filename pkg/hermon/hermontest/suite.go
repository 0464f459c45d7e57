// Package hermontest is the conformance suite that every provider must pass.
//
// It expects what a ConnectX does. Where Soft-RoCE is known to do something
// else, a test says so and expects that of Soft-RoCE alone.
package hermontest

import (
	"testing"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// Run runs the suite. For each test, open returns active ports of two different
// cards that can reach each other as full members of the default partition, and
// closes them with t.Cleanup. InfiniBand ports need a subnet administrator.
func Run(t *testing.T, open func(t *testing.T) (a, b *hermon.Port)) {
	for _, test := range []struct {
		name string
		run  func(t *testing.T, a, b *host)
	}{
		{"Describe", testDescribe},
		{"Memory", testMemory},
		{"Sizes", testSizes},
		{"States", testStates},
		{"RequiredAttributes", testRequiredAttributes},
		{"Query", testQuery},
		{"NothingFreedInUse", testNothingFreedInUse},
		{"Rollback", testRollback},
		{"ResetKeepsNumber", testResetKeepsNumber},
		{"Batches", onBothTransports(testBatches)},
		{"Unsignaled", onBothTransports(testUnsignaled)},
		{"SharedReceiveQueue", onBothTransports(testSharedReceiveQueue)},
		{"OnePort", onBothTransports(testOnePort)},
		{"NoAllocation", onBothTransports(testNoAllocation)},
		{"LargeMessage", testLargeMessage},
		{"DatagramSource", testDatagramSource},
		{"WrongQKey", testWrongQKey},
		{"DatagramWithoutReceive", testDatagramWithoutReceive},
		{"ReceiverNotReady", testReceiverNotReady},
		{"ReceiverNeverReady", testReceiverNeverReady},
		{"DatagramBufferTooSmall", testDatagramBufferTooSmall},
		{"ConnectedBufferTooSmall", testConnectedBufferTooSmall},
		{"BadLKey", onBothTransports(testBadLKey)},
		{"ReceiveOverrun", testReceiveOverrun},
		{"SendOverrun", testSendOverrun},
		{"Flush", onBothTransports(testFlush)},
		{"DrainedEvent", testDrainedEvent},
		{"DeadPeer", testDeadPeer},
		{"Multicast", testMulticast},
		{"Channel", testChannel},
		{"Moderation", testModeration},
	} {
		t.Run(test.name, func(t *testing.T) {
			a, b := open(t)
			test.run(t, newHost(t, a), newHost(t, b))
		})
	}
}

func onBothTransports(run func(t *testing.T, kind hermon.QPType, a, b *host)) func(*testing.T, *host, *host) {
	return func(t *testing.T, a, b *host) {
		for _, kind := range []hermon.QPType{hermon.UD, hermon.RC} {
			t.Run(string(kind), func(t *testing.T) { run(t, kind, newHost(t, a.port), newHost(t, b.port)) })
		}
	}
}
