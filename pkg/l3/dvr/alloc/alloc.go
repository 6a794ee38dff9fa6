// Package alloc hands out the numbers that distributed routers need, and keeps them in the stock agent's files.
package alloc

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/text/encoding/unicode"

	"netagent/internal/addr"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// Pool gives each key a value of its own. It may be used from any goroutine.
type Pool[K, V comparable] struct {
	store      *state.Store
	path       string
	size       int
	nth        func(int) V
	parseKey   func(string) (K, error)
	parseValue func(string) (V, error)

	mu      sync.Mutex
	values  map[K]V
	holders map[V]K
	// lines are the file's, in order.
	lines   []string
	next    int
	unsaved bool
}

// LinkSubnets is the pool of the /31 between each router and the namespace of its external network.
func LinkSubnets(store *state.Store) *Pool[neutron.ID, netip.Prefix] {
	return &Pool[neutron.ID, netip.Prefix]{
		store: store, path: store.Path("fip-linklocal-networks"), size: 1 << (31 - plan.FIPLinkRange.Bits()),
		nth:      func(n int) netip.Prefix { return netip.PrefixFrom(addr.After(plan.FIPLinkRange.Addr(), 2*n), 31) },
		parseKey: neutron.ParseID,
		parseValue: func(text string) (netip.Prefix, error) {
			subnet, err := netip.ParsePrefix(text)
			if err == nil && (subnet.Bits() != 31 || !plan.FIPLinkRange.Overlaps(subnet)) {
				err = fmt.Errorf("%s is not a /31 of %s", subnet, plan.FIPLinkRange)
			}
			return subnet.Masked(), err
		},
	}
}

// Priorities is the pool of the priorities of floating IPs' routing rules.
func Priorities(store *state.Store) *Pool[netip.Addr, uint32] {
	return &Pool[netip.Addr, uint32]{
		store: store, path: store.Path("fip-priorities"), size: plan.Priorities,
		nth:      func(n int) uint32 { return uint32(plan.FirstPriority + n) },
		parseKey: netip.ParseAddr,
		parseValue: func(text string) (uint32, error) {
			priority, err := strconv.ParseUint(text, 10, 32)
			return uint32(priority), err
		},
	}
}

// load skips lines that make no sense: the kernel holds what matters, and is asked first.
func (p *Pool[K, V]) load() error {
	if p.values != nil {
		return nil
	}
	text, err := os.ReadFile(p.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	text, _ = unicode.UTF8BOM.NewDecoder().Bytes(text) // it replaces what is invalid
	p.values, p.holders = map[K]V{}, map[V]K{}
	for line := range strings.Lines(string(text)) {
		keyText, valueText, _ := strings.Cut(line, ",")
		key, keyErr := p.parseKey(strings.TrimSpace(keyText))
		value, valueErr := p.parseValue(strings.TrimSpace(valueText))
		if keyErr == nil && valueErr == nil {
			p.set(key, value)
		}
	}
	p.unsaved = false
	return nil
}

func (p *Pool[K, V]) set(key K, value V) {
	if holder, taken := p.holders[value]; taken {
		if holder == key {
			return
		}
		p.drop(holder)
	}
	p.drop(key)
	p.values[key], p.holders[value] = value, key
	line, at := p.lineOf(key)
	p.lines = slices.Insert(p.lines, at, line)
	p.unsaved = true
}

// lineOf returns the line of a key that has a value, and its place in the file.
func (p *Pool[K, V]) lineOf(key K) (line string, at int) {
	line = fmt.Sprintf("%v,%v\n", key, p.values[key])
	at, _ = slices.BinarySearch(p.lines, line)
	return line, at
}

func (p *Pool[K, V]) drop(key K) {
	if value, ok := p.values[key]; ok {
		_, at := p.lineOf(key)
		p.lines = slices.Delete(p.lines, at, at+1)
		delete(p.holders, value)
		delete(p.values, key)
		p.unsaved = true
	}
}

// Get returns a key's value: the one in use in the kernel unless that is zero, else the file's, else a new one.
func (p *Pool[K, V]) Get(key K, inUse V) (value V, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.load(); err != nil {
		return value, err
	}
	if inUse != value {
		p.set(key, inUse)
	}
	if value, ok := p.values[key]; ok {
		return value, nil
	}
	for range p.size {
		candidate := p.nth(p.next)
		p.next = (p.next + 1) % p.size
		if _, taken := p.holders[candidate]; !taken {
			p.set(key, candidate)
			return candidate, nil
		}
	}
	return value, fmt.Errorf("all %d values of %s are in use", p.size, p.path)
}

// Len counts the keys that have a value.
func (p *Pool[K, V]) Len() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.values)
}

// Keep releases the keys that are not in use. If the file cannot be read, Save tells.
func (p *Pool[K, V]) Keep(inUse func(K) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.load() != nil {
		return
	}
	for key := range p.values {
		if !inUse(key) {
			p.drop(key)
		}
	}
}

// Save writes the file if anything has changed.
func (p *Pool[K, V]) Save() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.load(); err != nil {
		return err
	}
	if !p.unsaved {
		return nil
	}
	err := p.store.WriteFile(p.path, []byte(strings.Join(p.lines, "")), 0o644)
	p.unsaved = err != nil
	return err
}
