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
	// compactTimeout bounds what Compact adds to an exit.
	compactTimeout = 2 * time.Second
)

// Saver writes one kind of saved state in the background, and only where it has changed.
type Saver[Record any] struct {
	store  *state.Store
	kind   string
	record func(neutron.ID) (*Record, bool)
	// appended reports whether the file is up to date, once it has been given the latest changes.
	appended func(neutron.ID) bool
	fault    retry.Fault

	wake    chan struct{}
	mu      sync.Mutex
	touched map[neutron.ID]bool

	// Only Loaded, Run, Flush and Compact use these, and never at the same time.
	seed maphash.Seed
	// sums has an entry for each file that is up to date. It is zero once changes have been appended.
	sums map[neutron.ID]uint64
}

// NewSaver returns a saver that writes nothing until Run. record returns what to save, or nil to delete the file. It
// reports false to leave the file as it is.
func NewSaver[Record any](store *state.Store, kind string, log *slog.Logger, record func(neutron.ID) (*Record, bool)) *Saver[Record] {
	return &Saver[Record]{
		store: store, kind: kind, record: record, appended: func(neutron.ID) bool { return false },
		fault: retry.Fault{
			Log: log, Level: slog.LevelError,
			Begins: "saved state cannot be written, and will be retried; only a restart would suffer",
			Ends:   "saved state is written again",
		},
		wake: make(chan struct{}, 1), touched: map[neutron.ID]bool{},
		seed: maphash.MakeSeed(), sums: map[neutron.ID]uint64{},
	}
}

// NewJournalSaver is NewSaver for a large record that is a state.Replayer. changes returns what has happened to it
// since the last call of either function. It reports false if only the whole record can tell.
func NewJournalSaver[Record, Change any](
	store *state.Store, kind string, log *slog.Logger, record func(neutron.ID) (*Record, bool), changes func(neutron.ID) ([]Change, bool),
) *Saver[Record] {
	s := NewSaver(store, kind, log, record)
	s.appended = func(id neutron.ID) bool {
		latest, complete := changes(id)
		if _, exists := s.sums[id]; !exists || !complete {
			return false
		} else if len(latest) == 0 {
			return true
		}
		s.sums[id] = 0
		// After an error the whole record is written, which tells of a fault that lasts.
		return state.Append(store, kind, id, latest) == nil
	}
	return s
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

// Compact writes anew the files that have changes appended, so that an older release can read them. Call it after Flush.
func (s *Saver[Record]) Compact() {
	began := time.Now()
	for _, id := range s.store.Journaled(s.kind) {
		if time.Since(began) > compactTimeout {
			return
		}
		delete(s.sums, id)
		_ = panics.Catch(func() error { return s.save(id) }) // the file is good as it is
	}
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
	if s.appended(id) {
		return nil
	}
	// Nothing may be appended to a file that has missed a change.
	written := s.sums[id]
	delete(s.sums, id)
	value, decided := s.record(id)
	if !decided {
		return nil
	}
	if value == nil {
		return s.store.Delete(s.kind, id)
	}
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	sum := maphash.Bytes(s.seed, text)
	if sum != written {
		if err := state.Save(s.store, s.kind, id, json.RawMessage(text)); err != nil {
			return err
		}
	}
	s.sums[id] = sum
	return nil
}
