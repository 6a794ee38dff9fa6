package dhcp

import (
	"context"
	"encoding/json"
	"hash/maphash"
	"log/slog"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const (
	// saveDelay gathers a burst of changes into one write.
	saveDelay = 100 * time.Millisecond
	// restFactor holds saving to a share of one processor, however large and busy the networks are.
	restFactor = 10
	saveRetry  = 5 * time.Second
)

// saver writes saved state in the background, and only where it has changed.
type saver[Record any] struct {
	store *state.Store
	log   *slog.Logger
	kind  string
	// record returns what to save, or nil to delete the file. It reports false to leave the file as it is.
	record func(neutron.ID) (*Record, bool)

	wake    chan struct{}
	mutex   sync.Mutex
	touched map[neutron.ID]bool

	// Only run, and flush after it, use the rest.
	seed    maphash.Seed
	sums    map[neutron.ID]uint64
	failing bool
}

func newSaver[Record any](options Options, kind string, record func(neutron.ID) (*Record, bool)) *saver[Record] {
	return &saver[Record]{
		store: options.Store, log: options.Logger, kind: kind, record: record, wake: make(chan struct{}, 1),
		touched: map[neutron.ID]bool{}, seed: maphash.MakeSeed(), sums: map[neutron.ID]uint64{},
	}
}

func (s *saver[Record]) touch(id neutron.ID) {
	s.mutex.Lock()
	s.touched[id] = true
	s.mutex.Unlock()
	signal(s.wake)
}

// loaded notes what a file holds, so that a restart rewrites nothing. Call it before run.
func (s *saver[Record]) loaded(id neutron.ID, value *Record) {
	if text, err := json.Marshal(value); err == nil {
		s.sums[id] = maphash.Bytes(s.seed, text)
	}
}

// run flushes as soon as ctx ends, since the changes that are still being finished may take all of an exit's time.
func (s *saver[Record]) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			s.flush()
			return
		case <-s.wake:
		}
		wait.For(ctx, saveDelay)
		began := time.Now()
		if s.flush(); s.failing {
			wait.For(ctx, saveRetry)
		} else {
			wait.For(ctx, min(restFactor*time.Since(began), saveRetry))
		}
	}
}

func (s *saver[Record]) flush() {
	s.mutex.Lock()
	touched := s.touched
	s.touched = map[neutron.ID]bool{}
	s.mutex.Unlock()
	var failure error
	for id := range touched {
		if err := panics.Catch(func() error { return s.save(id) }); err != nil {
			failure = err
			s.touch(id)
		}
	}
	if failure != nil && !s.failing {
		s.log.Error("saved state cannot be written, and will be retried; only a restart would suffer", "error", failure)
	}
	s.failing = failure != nil
}

func (s *saver[Record]) save(id neutron.ID) error {
	value, decided := s.record(id)
	if !decided {
		return nil
	} else if value == nil {
		delete(s.sums, id)
		return s.store.Delete(s.kind, id)
	}
	text, err := json.Marshal(value)
	sum := maphash.Bytes(s.seed, text)
	if err != nil || sum == s.sums[id] {
		return err
	}
	if err := state.Save(s.store, s.kind, id, json.RawMessage(text)); err != nil {
		return err
	}
	s.sums[id] = sum
	return nil
}
