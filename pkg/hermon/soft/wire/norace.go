//go:build !race

package wire

func showOrder() {}
