package reconcile

import (
	"context"
	"encoding/json"
	"hash/maphash"
	"log/slog"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const (
	// saveDelay gathers a burst of changes into one write.
	saveDelay = 100 * time.Millisecond
	// idleFactor holds saving to a share of one processor, however large and busy the resources are.
	idleFactor = 10
	saveRetry  = 5 * time.Second
)

// Saver writes one kind of saved state in the background, and only where it has changed.
type Saver[Record any] struct {
	store  *state.Store
	kind   string
	record func(neutron.ID) (*Record, bool)
	fault  retry.Fault

	wake    chan struct{}
	mu      sync.Mutex
	touched map[neutron.ID]bool

	// Only Loaded, Run and Flush use these, and never at the same time.
	seed maphash.Seed
	sums map[neutron.ID]uint64
}

// NewSaver returns a saver that writes nothing until Run. record returns what to save, or nil to delete the file. It
// reports false to leave the file as it is.
func NewSaver[Record any](store *state.Store, kind string, log *slog.Logger, record func(neutron.ID) (*Record, bool)) *Saver[Record] {
	return &Saver[Record]{
		store: store, kind: kind, record: record,
		fault: retry.Fault{
			Log: log, Level: slog.LevelError,
			Begins: "saved state cannot be written, and will be retried; only a restart would suffer",
			Ends:   "saved state is written again",
		},
		wake: make(chan struct{}, 1), touched: map[neutron.ID]bool{},
		seed: maphash.MakeSeed(), sums: map[neutron.ID]uint64{},
	}
}

// Touch says that a resource's record may have changed. It may be called from any goroutine.
func (s *Saver[Record]) Touch(id neutron.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.touched[id] = true
	wait.Signal(s.wake)
}

// Loaded notes what a file holds, so that a restart rewrites nothing. Call it before Run.
func (s *Saver[Record]) Loaded(id neutron.ID, value *Record) {
	if text, err := json.Marshal(value); err == nil {
		s.sums[id] = maphash.Bytes(s.seed, text)
	}
}

// Run flushes as soon as ctx ends, since the changes that are still being finished may take all of an exit's time.
func (s *Saver[Record]) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			s.Flush()
			return
		case <-s.wake:
		}
		wait.For(ctx, saveDelay)
		began := time.Now()
		if err := s.flush(); err != nil {
			wait.For(ctx, saveRetry)
		} else {
			wait.For(ctx, min(idleFactor*time.Since(began), saveRetry))
		}
	}
}

// Flush saves what the last changes of an exit have touched. Call it after Run has returned.
func (s *Saver[Record]) Flush() {
	_ = s.flush() // it is logged, and there is no later try
}

func (s *Saver[Record]) flush() (failure error) {
	s.mu.Lock()
	touched := s.touched
	s.touched = map[neutron.ID]bool{}
	s.mu.Unlock()
	for id := range touched {
		if err := panics.Catch(func() error { return s.save(id) }); err != nil {
			failure = err
			s.Touch(id)
		}
	}
	s.fault.Note(failure)
	return failure
}

func (s *Saver[Record]) save(id neutron.ID) error {
	value, decided := s.record(id)
	if !decided {
		return nil
	}
	if value == nil {
		delete(s.sums, id)
		return s.store.Delete(s.kind, id)
	}
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	sum := maphash.Bytes(s.seed, text)
	if sum == s.sums[id] {
		return nil
	}
	if err := state.Save(s.store, s.kind, id, json.RawMessage(text)); err != nil {
		return err
	}
	s.sums[id] = sum
	return nil
}
