//go:build race

package wire

import "sync/atomic"

var order atomic.Uint64

// showOrder tells the race detector, which sees nothing of shared mappings, that
// sending comes before receiving. Package syscall does the same for sockets.
func showOrder() { order.Add(1) }
