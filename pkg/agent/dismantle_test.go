package agent

import (
	"errors"
	"os"
	"testing"
)

func TestAnUninstallSparesTheNextAgent(t *testing.T) {
	h := newHarness(t)
	h.add("a", smallRange)
	old := h.agent
	h.upgrade()
	if err := old.Dismantle(); !errors.Is(err, ErrSuperseded) {
		t.Errorf("dismantling after a handover gave %v", err)
	}
	h.must(Erase(h.runDir, func() error { return errors.New("the plugin was removed") }))
	h.restart()
	h.want(h.podNames(), "[a]")
}

func TestAnAgentThatWaitedOutAnUninstallHoldsTheLock(t *testing.T) {
	h := newHarness(t)
	h.add("a", smallRange)
	waiting, err := openRunLock(h.runDir)
	h.must(err)
	defer func() { waiting.Close() }()
	h.must(errors.Join(h.agent.Dismantle(), h.agent.Close(), Erase(h.runDir, func() error { return nil })))
	left, err := os.ReadDir(h.runDir)
	h.must(err)
	h.want(left, "[]")

	later, err := openRunLock(h.runDir)
	h.must(err)
	defer later.Close()
	first, firstErr := waiting.takeIfFree()
	second, secondErr := later.takeIfFree()
	h.must(errors.Join(firstErr, secondErr))
	h.want([]bool{first, second}, "[true false]")
}
