//go:build !amd64

package offload

func sumLittleEndian(b []byte, sum uint64) uint64 { return sumWords(b, sum) }
