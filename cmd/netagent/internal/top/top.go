// Package top measures what routers, networks and guests do, by subtracting two readings of the kernel's counters. It
// runs in the command. The daemon only says where the devices are, so it pays nothing while nobody looks.
package top

import (
	"context"
	"time"

	"netagent/pkg/inspect"
)

// Session measures one set of routers and networks.
type Session struct {
	layouts []inspect.Layout
	// meter is nil if the kernel has refused it.
	meter    *meter
	meterErr error
	last     reading
	// began is when the work for the last reading did.
	began time.Time
}

type reading struct {
	routers []routerCounters
	guests  meterReading
}

// Begin takes the first reading.
func Begin(layouts []inspect.Layout) *Session {
	s := &Session{layouts: layouts, began: time.Now()}
	routers := make(chan []routerCounters, 1)
	go func() { routers <- readRouters(layouts) }()
	s.meter, s.meterErr = newMeter(layouts)
	s.last.guests = s.readGuests()
	s.last.routers = <-routers
	return s
}

func (s *Session) readGuests() (now meterReading) {
	now.at = time.Now()
	if s.meter != nil {
		now, s.meterErr = s.meter.read()
	}
	return now
}

// Next waits until the interval has passed since the last reading, and says what happened in it. It names guests after ports.
func (s *Session) Next(ctx context.Context, interval time.Duration, ports []inspect.Target) (Result, error) {
	// On a large host, attaching the meter has used up a part of the first interval.
	left := max(interval-time.Since(s.began), interval/2-time.Since(s.last.guests.at))
	waiting, cancel := context.WithTimeout(ctx, left)
	defer cancel()
	tracked := countConnections(waiting, s.layouts, s.last.routers)
	<-waiting.Done()
	if err := ctx.Err(); err != nil {
		return Result{}, err
	}
	before := s.last
	s.began = time.Now()
	s.last.guests = s.readGuests()
	s.last.routers = readRouters(s.layouts)
	result := compare(s.layouts, before, s.last, tracked, ports)
	if s.meterErr != nil {
		result.Notes = append(result.Notes, "guests' traffic and requests are not counted: "+s.meterErr.Error())
	}
	return result, nil
}

// Close ends the counting. A nil session has none.
func (s *Session) Close() {
	if s != nil && s.meter != nil {
		s.meter.close()
	}
}
