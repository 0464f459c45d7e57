package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxInterruptions lets a successor outlast the slowest call.
	maxInterruptions = 8
	// An agent that stands by steps in after finding nobody this many times in a row,
	// which leaves a supervisor the time to restart the one that served.
	vacantLooks = 4
	lookEvery   = 500 * time.Millisecond
)

// outranks reports whether to take over from an agent of some generation. Among
// equals the later start wins, once: or two would take turns for ever.
func (c Config) outranks(generation uint64) bool {
	return c.Generation > generation || c.Generation == generation && !c.stoodBy
}

var errOutranked = errors.New("a newer agent serves the run directory")

func outranked(own, serving uint64) error {
	return fmt.Errorf("%w: its generation is %d, and this one's %d: if this one should serve, stop the other; "+
		"a DaemonSet that was deleted and made again counts from 1, so delete the node's older pod", errOutranked, serving, own)
}

// WhyStandBy returns why an agent of some generation must leave a run directory to
// another. It returns nil if none of a higher generation answers.
func WhyStandBy(runDir string, generation uint64) error {
	if serving, err := servingGeneration(runDir); err == nil && serving > generation {
		return outranked(generation, serving)
	}
	return nil
}

// TakeTurns calls term whenever it is this process's turn to serve, and stands by
// otherwise, until ctx ends. term calls Start with the config that it is given,
// and Close once ctx has ended or the agent is Done.
func TakeTurns(ctx context.Context, config Config, term func(Config) error) error {
	for interruptions := 0; ctx.Err() == nil; {
		switch err := term(config); {
		case errors.Is(err, errInterrupted) && interruptions < maxInterruptions:
			interruptions++
			config.Log.WithError(err).Warn("Starting again")
			continue
		case errors.Is(err, errOutranked):
			config.Log.WithField("reason", err.Error()).Info("Standing by")
		case err != nil || ctx.Err() != nil:
			return err
		default:
			config.Log.Info("Standing by")
		}
		interruptions, config.stoodBy = 0, true
		standBy(ctx, config)
	}
	return nil
}

// standBy returns when no agent serves, or an older one does.
func standBy(ctx context.Context, config Config) {
	for vacant := 0; vacant < vacantLooks; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(lookEvery):
		}
		switch serving, err := servingGeneration(config.RunDir); {
		case err == nil:
			if vacant = 0; config.outranks(serving) {
				return
			}
		case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, fs.ErrNotExist):
			vacant++
		default:
			vacant = 0
		}
	}
}

// servingGeneration asks the agent that serves a run directory for its generation.
func servingGeneration(runDir string) (uint64, error) {
	other, greeting, err := greet(runDir, time.Second)
	if err != nil {
		return 0, err
	}
	return greeting.Generation, other.Close()
}
