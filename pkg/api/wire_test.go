package api

import (
	"bytes"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func socketPair(t *testing.T) (ends [2]*net.UnixConn) {
	t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socket")
		conn, err := net.FileConn(file)
		file.Close()
		if err != nil {
			t.Fatal(err)
		}
		ends[i] = conn.(*net.UnixConn)
		t.Cleanup(func() { conn.Close() })
	}
	return ends
}

func TestALongRequestArrivesWithItsFile(t *testing.T) {
	ends := socketPair(t)
	sent, err := os.Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	defer sent.Close()
	name, written := strings.Repeat("x", maxRequest/2), make(chan error)
	go func() { written <- writeRequest(ends[0], Request{Pod: Pod{Name: name}}, sent) }()
	request, received, err := ReadRequest(ends[1])
	if writeErr := <-written; err != nil || writeErr != nil {
		t.Fatal(err, writeErr)
	}
	defer received.Close()
	sentInfo, _ := sent.Stat()
	receivedInfo, _ := received.Stat()
	if request.Pod.Name != name || !os.SameFile(sentInfo, receivedInfo) {
		t.Fatal("the request or its file changed on the way")
	}
}

func TestAnOversizedRequestIsRefusedUnread(t *testing.T) {
	ends := socketPair(t)
	wantError(t, writeRequest(ends[0], Request{MAC: strings.Repeat("x", maxRequest)}, nil), CodeProtocol, "over the limit")
	if _, err := ends[0].Write([]byte{0xff, 0xff, 0xff, 0xff}); err != nil {
		t.Fatal(err)
	}
	_, _, err := ReadRequest(ends[1])
	wantError(t, err, CodeProtocol, "over the limit")
}

func TestUsersTextFormsNoPath(t *testing.T) {
	if path := (Key{"../..", "/etc", "a/b"}).ID().File("/run/x", RecordSuffix); filepath.Dir(path) != RecordDir("/run/x") {
		t.Fatalf("got %s", path)
	}
}

func FuzzRequest(f *testing.F) {
	f.Add([]byte(`{"version":1,"verb":"ADD","network":{"pkey":"0x8010","ranges":["10.0.0.0/8"]},"ofALaterRelease":1}`))
	f.Add([]byte(`{"addresses":[{"address":"x"}]}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		var request Request
		if readBody(bytes.NewReader(body), [headerLen]byte{2: byte(len(body) >> 8), 3: byte(len(body))}, maxRequest, &request) != nil {
			return
		}
		if _, err := encode(request, maxRequest); err != nil {
			t.Fatalf("what was read cannot be written: %v", err)
		}
	})
}
