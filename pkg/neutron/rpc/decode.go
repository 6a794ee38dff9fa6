package rpc

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"

	"netagent/pkg/neutron"
)

var errNoID = errors.New("an id is missing")

// decoder turns the server's JSON into checked values, and logs what it has to skip.
type decoder struct {
	log *slog.Logger

	mu     sync.Mutex
	logged map[string]bool
}

func newDecoder(log *slog.Logger) *decoder {
	return &decoder{log: orDiscard(log), logged: make(map[string]bool)}
}

const maxRememberedFaults = 1024

// skip logs a fault once, though it comes again with each fetch.
func (d *decoder) skip(fault error) {
	text := fmt.Sprintf("%.300s", fault)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.logged[text] {
		return
	}
	if len(d.logged) >= maxRememberedFaults {
		clear(d.logged)
	}
	d.logged[text] = true
	d.log.Warn("skipped bad data from the server", "error", text)
}

// decodeList refuses null, which must never pass for an empty list.
func decodeList[T any](text json.RawMessage) ([]T, error) {
	var items []T
	if err := json.Unmarshal(text, &items); err != nil {
		return nil, err
	}
	if items == nil {
		return nil, errors.New("null in place of a list")
	}
	return items, nil
}

// lenient is a list whose bad items are set aside, so that they spoil nothing around them.
type lenient[T any] struct {
	items  []T
	faults []error
}

func (l *lenient[T]) UnmarshalJSON(text []byte) error {
	if string(text) == "[]" {
		return nil
	}
	var items []json.RawMessage
	if err := json.Unmarshal(text, &items); err != nil {
		l.faults = append(l.faults, err)
	}
	for _, text := range items {
		var item T
		if err := json.Unmarshal(text, &item); err != nil {
			l.faults = append(l.faults, err)
		} else {
			l.items = append(l.items, item)
		}
	}
	return nil
}

// keep returns the good items, and logs the others as the field of a resource.
func (l *lenient[T]) keep(d *decoder, resource string, id neutron.ID, field string, check func(T) error) []T {
	good := slices.DeleteFunc(l.items, func(item T) bool {
		err := check(item)
		if err != nil {
			l.faults = append(l.faults, err)
		}
		return err != nil
	})
	for _, fault := range l.faults {
		d.skip(fmt.Errorf("%s %s: %s: %w", resource, id, field, fault))
	}
	if len(good) == 0 {
		return nil
	}
	return good
}

// stream walks through a large answer without copying it. A value that fails to decode is still consumed, so the
// walk goes on behind it.
type stream struct{ *json.Decoder }

func newStream(text json.RawMessage) stream { return stream{json.NewDecoder(bytes.NewReader(text))} }

// each calls visit for each item of the array, or each member of the object, that comes next.
func (s stream) each(opening json.Delim, visit func() error) error {
	token, err := s.Token()
	if err != nil {
		return err
	}
	if token != opening {
		s.skipRest(token)
		return fmt.Errorf("something else in place of %s", map[json.Delim]string{'[': "a list", '{': "an object"}[opening])
	}
	for s.More() {
		before := s.InputOffset()
		if err := visit(); err != nil {
			return err
		}
		if s.InputOffset() == before {
			return errors.New("malformed JSON")
		}
	}
	_, err = s.Token()
	return err
}

// skipRest consumes the value that began with first.
func (s stream) skipRest(first json.Token) {
	for depth, token := 0, first; ; {
		switch token {
		case json.Delim('['), json.Delim('{'):
			depth++
		case json.Delim(']'), json.Delim('}'):
			depth--
		}
		if depth <= 0 {
			return
		}
		var err error
		token, err = s.Token()
		if err != nil {
			return
		}
	}
}

// checkAddress refuses the forms that the kernel, or package net, would take for some other address.
func checkAddress(address netip.Addr) error {
	switch {
	case !address.IsValid():
		return errors.New("an address is missing")
	case address.Zone() != "":
		return fmt.Errorf("the address %s has a zone", address.WithZone(""))
	case address.Is4In6():
		return fmt.Errorf("the address %s is IPv4-mapped", address)
	}
	return nil
}

func checkIPv4(address netip.Addr) error {
	if err := checkAddress(address); err != nil || address.Is4() {
		return err
	}
	return fmt.Errorf("%s is no IPv4 address", address)
}

func checkFamily(address netip.Addr, prefix netip.Prefix) error {
	if err := checkAddress(address); err != nil || address.Is4() == prefix.Addr().Is4() {
		return err
	}
	return fmt.Errorf("%s and %s are of different families", address, prefix)
}

// checkMTU lets zero pass, which means that the MTU is unknown.
func checkMTU(mtu int) error {
	if mtu != 0 && (mtu < 68 || mtu > 65535) {
		return fmt.Errorf("the MTU %d is not from 68 to 65535", mtu)
	}
	return nil
}

func checkIDs(ids ...neutron.ID) error {
	if slices.Contains(ids, "") {
		return errNoID
	}
	return nil
}

// within says where a fault lies. It passes nil through.
func within(place string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", place, err)
}

// idOf reads only the id of a resource that is otherwise unreadable.
func idOf(text json.RawMessage) neutron.ID {
	var named struct {
		ID neutron.ID `json:"id"`
	}
	_ = json.Unmarshal(text, &named)
	return named.ID
}

func reject[T any](b *neutron.Batch[T], id neutron.ID, fault error) {
	if b.Invalid == nil {
		b.Invalid = make(map[neutron.ID]error)
	}
	b.Invalid[id] = fault
}
