package socket

import (
	"errors"
	"os"
	"slices"
	"sync"
)

// Set is the sockets of one server. Their handlers must not call it. The zero Set is ready for use.
type Set struct {
	mu     sync.Mutex
	open   []member
	closed bool
}

type member struct {
	binding Binding
	socket  Closer
}

// Listen keeps a socket open for each wanted binding, and only for those. It passes each new one to serve. What could
// be opened stays open when it returns an error.
func (s *Set) Listen(ns Namespace, wanted []Binding, serve func(Binding, int) (Closer, error)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return os.ErrClosed
	}
	s.retain(wanted)
	var errs []error
	for _, binding := range wanted {
		if !s.has(binding) {
			errs = append(errs, s.add(ns, binding, serve))
		}
	}
	return errors.Join(errs...)
}

func (s *Set) add(ns Namespace, binding Binding, serve func(Binding, int) (Closer, error)) error {
	fd, err := ns.Listen(binding)
	if err != nil {
		return err
	}
	socket, err := serve(binding, fd)
	if err != nil {
		return err
	}
	s.open = append(s.open, member{binding, socket})
	return nil
}

func (s *Set) retain(wanted []Binding) {
	s.open = slices.DeleteFunc(s.open, func(m member) bool {
		if slices.Contains(wanted, m.binding) {
			return false
		}
		m.socket.Close()
		return true
	})
}

// Has reports whether a binding's socket is open.
func (s *Set) Has(binding Binding) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.has(binding)
}

func (s *Set) has(binding Binding) bool {
	return slices.ContainsFunc(s.open, func(m member) bool { return m.binding == binding })
}

// Close closes every socket, for good.
func (s *Set) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.retain(nil)
}
