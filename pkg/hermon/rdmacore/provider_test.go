package rdmacore

import (
	"errors"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestAnAbsentCard(t *testing.T) {
	if _, err := New().Devices(); err != nil {
		t.Errorf("listing must work with or without RDMA in the kernel: %v", err)
	}
	if _, err := New().Open("absent"); !errors.Is(err, unix.ENODEV) {
		t.Errorf("got %v, want ENODEV", err)
	}
}
