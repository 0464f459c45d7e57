package datapath

import (
	"sync"
	"sync/atomic"
	"time"
)

// maxMail bounds the work that packets can cause ahead of a worker.
const maxMail = 8192

type mailbox struct {
	stopped <-chan struct{}
	waiting atomic.Bool
	running []func()

	mu      sync.Mutex
	mail    []func()
	resting bool
	closed  bool
}

// Do has the worker run task between two batches, after the tasks before it. It
// may be called from anywhere, the worker included, and never blocks.
func (w *Worker) Do(task func()) { w.post(task, false) }

// TryDo is Do for tasks that packets cause. It refuses when the worker is behind.
func (w *Worker) TryDo(task func()) bool { return w.post(task, true) }

// Call is Do, and waits for the task. The worker itself must not use it.
func (w *Worker) Call(task func()) {
	done := make(chan struct{})
	w.Do(func() {
		defer close(done)
		task()
	})
	select {
	case <-done:
	case <-w.mailbox.stopped:
	}
}

// After runs task on the worker when the delay is over.
func (w *Worker) After(delay time.Duration, task func()) *time.Timer {
	return time.AfterFunc(delay, func() { w.Do(task) })
}

func (w *Worker) post(task func(), optional bool) bool {
	m := &w.mailbox
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed || optional && len(m.mail) >= maxMail {
		return false
	}
	m.mail = append(m.mail, task)
	m.waiting.Store(true)
	if m.resting {
		m.resting = false
		w.waker.wake()
	}
	return true
}

func (m *mailbox) run() {
	if !m.waiting.Load() {
		return
	}
	m.mu.Lock()
	m.running, m.mail = m.mail, m.running[:0]
	m.waiting.Store(false)
	m.mu.Unlock()
	for _, task := range m.running {
		task()
	}
	clear(m.running)
}

// mayRest reports that there is no mail, and has the next task wake the worker.
func (m *mailbox) mayRest() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.resting = len(m.mail) == 0
	return m.resting
}

func (m *mailbox) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed, m.mail = true, nil
}
