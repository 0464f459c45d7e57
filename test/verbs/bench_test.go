//go:build verbs

package verbs

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// The benchmark for two hosts with cards, with loopback in the place of kernel IPoIB.
func TestBenchmarkOnCards(t *testing.T) {
	check(t, command("ip", "link", "set", "lo", "up"))
	bench := func(role, card string) *exec.Cmd {
		return exec.Command("../../.cache/bench", "-cards", role, "-ipoib", "127.0.0.1", "-runs", "1", "-duration", "1s",
			"-network", `"pkey": "0x8010", "device": "`+card+`"`)
	}
	server := bench("server", "rxe1")
	server.Stderr = os.Stderr
	said, err := server.StdoutPipe()
	check(t, err)
	check(t, server.Start())
	t.Cleanup(func() {
		check(t, server.Process.Kill())
		_ = server.Wait() // it was killed
	})
	_, err = bufio.NewReader(said).ReadString('\n')
	check(t, err)

	report, err := bench("client", "rxe0").CombinedOutput()
	if err != nil || strings.Count(string(report), "x kernel-ipoib") != 3 {
		t.Errorf("want three ratios, got %v:\n%s", err, report)
	}
}
