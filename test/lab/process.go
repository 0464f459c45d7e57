package lab

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A Process runs in the background until it ends or its lab is closed.
type Process struct {
	name    string
	cmd     *exec.Cmd
	logPath string
	done    chan struct{}
	err     error // of Wait, once done is closed
}

// Start starts cmd and logs its output. The name is for messages.
func (l *Lab) Start(name string, cmd *exec.Cmd) (*Process, error) {
	// A file and not a pipe, which would make the process wait for this one.
	log, err := os.CreateTemp(l.Dir, "log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start %s: %w", name, err)
	}
	p := &Process{name: name, cmd: cmd, logPath: log.Name(), done: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.processes = append(l.processes, p)
	l.teardown.Push(p.Kill)
	return p, nil
}

// PID returns the process's number in the lab's /proc.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal sends a signal and does not wait for its effect.
func (p *Process) Signal(signal os.Signal) error { return p.cmd.Process.Signal(signal) }

// Stop sends SIGTERM and waits. It fails unless the process exits with status 0.
func (p *Process) Stop() error {
	if err := p.Signal(unix.SIGTERM); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return p.Wait()
}

// Kill sends SIGKILL, unless the process has ended, and waits.
func (p *Process) Kill() error {
	if err := p.Signal(unix.SIGKILL); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	<-p.done
	return nil
}

// Wait waits for the process to end by itself. It fails unless the status is 0.
func (p *Process) Wait() error {
	select {
	case <-p.done:
		return p.explain(p.err)
	case <-time.After(Patience):
		return p.explain(errors.New("it is still running"))
	}
}

// Log returns all that the process has printed so far.
func (p *Process) Log() string {
	text, err := os.ReadFile(p.logPath)
	if err != nil {
		return fmt.Sprintf("(no log: %v)\n", err)
	}
	return string(text)
}

// Await is Eventually for something that the process must be alive to bring about.
func (p *Process) Await(try func() error) error { return p.explain(retry(p.done, try)) }

// AwaitLog waits until the process has printed text.
func (p *Process) AwaitLog(text string) error {
	return p.Await(func() error {
		if !strings.Contains(p.Log(), text) {
			return fmt.Errorf("it has not printed %q", text)
		}
		return nil
	})
}

func (p *Process) explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w\n%s", p.name, err, p.Log())
}

// Output runs cmd and returns its standard output. An error holds all that it printed.
func Output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w: %s", cmd, err, strings.TrimSpace(stdout.String()+stderr.String()))
	}
	return stdout.String(), nil
}
